"""What streams feel while prompts keep arriving: flash-slice under mixed traffic, over HTTP.

python benchmark/traffic.py [--url URL] [--seed N] [--only NAME ...] [--output FILE]

A server given by --url needs --incremental-streaming-output and --enable-return-routed-experts. A gap is the time
between two events of a stream.
"""

import contextlib
import functools
import itertools
import json
import random
import re
import statistics
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from benchmark.record import parser, record
from benchmark.slice_server import slice_server

T = TypeVar("T")
R = TypeVar("R")
Figures = dict[str, float]

ROLLOUT_RUNS = 3
TOKEN_COUNT = re.compile(rb'"completion_tokens": ?(\d+)')


def together(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(call, items))


class Traffic:
    def __init__(self, url: str, seed: int) -> None:
        self._url, self._random = url, random.Random(seed)

    def workloads(self) -> dict[str, Callable[[], Figures]]:
        return {
            "agents": functools.partial(self.conversations, 48, turns=5, length=32_000, added=(100, 900), reply=100),
            "documents": functools.partial(self.conversations, 32, turns=2, length=8192, added=None, reply=300),
            "chat": functools.partial(self.conversations, 64, turns=4, length=200, added=None, reply=100),
            "rollouts": self.rollouts,
            "behind_long": self.behind_a_long_prompt,
        }

    def conversations(
        self, streams: int, turns: int, length: int, added: tuple[int, int] | None, reply: int
    ) -> Figures:
        """Each stream is a cached conversation that grows by `added` tokens a turn or, without, sends fresh prompts."""
        draw = self._random.randint
        plans = [
            [self._ids(length), *(self._ids(draw(*added) if added else length) for _ in range(turns))]
            for _ in range(streams)
        ]
        replies = [[draw(reply // 2, reply * 3 // 2) for _ in range(turns)] for _ in range(streams)]
        if added:
            together(lambda plan: self._ask(plan[0], 1), plans)

        def talk(index: int) -> list[list[float]]:
            prompt, runs = plans[index][0], []
            time.sleep(index * 0.05)
            for more, tokens in zip(plans[index][1:], replies[index], strict=True):
                prompt = prompt + more if added else more
                runs.append(self._ask(prompt, tokens))
            return runs

        began = time.perf_counter()
        runs = [run for talked in together(talk, range(streams)) for run in talked]
        seconds = time.perf_counter() - began
        gaps = sorted(1e3 * (later - earlier) for run in runs for earlier, later in itertools.pairwise(run[1:]))
        return {
            "tokens_per_s": sum(map(sum, replies)) / seconds,
            "first_token_ms": statistics.median(1e3 * (run[1] - run[0]) for run in runs),
            "mean_gap_ms": statistics.mean(gaps),
            "p99_gap_ms": gaps[len(gaps) * 99 // 100],
        }

    def rollouts(self) -> Figures:
        """Milliseconds a token for 256 requests, without and with logprobs and routing."""

        def per_token_ms(**fields: bool) -> float:
            def seconds(tokens: int) -> float:
                prompts = [self._ids(8) for _ in range(256)]
                runs = together(lambda prompt: self._ask(prompt, tokens, stream=False, **fields), prompts)
                return max(run[-1] - run[0] for run in runs)

            seconds(2)
            return 1e3 * (seconds(110) - seconds(10)) / 100

        figures = {}
        for run in range(1, ROLLOUT_RUNS + 1):
            figures[f"plain_{run}_ms"] = per_token_ms()
            figures[f"scored_{run}_ms"] = per_token_ms(return_logprob=True, return_routed_experts=True)
        return figures

    def behind_a_long_prompt(self) -> Figures:
        with ThreadPoolExecutor(1) as thread:
            long = thread.submit(self._ask, self._ids(300_000), 1)
            time.sleep(1)
            short = self._ask(self._ids(20), 1)
        return {"short_ms": 1e3 * (short[1] - short[0]), "long_s": long.result()[1] - long.result()[0]}

    def _ids(self, count: int) -> list[int]:
        return [self._random.randrange(3, 100_000) for _ in range(count)]

    def _ask(self, prompt: list[int], tokens: int, stream: bool = True, **fields: bool) -> list[float]:
        """When it was sent, then when each event with new tokens, or the whole reply, came."""
        sampling = {"max_new_tokens": tokens, "ignore_eos": True}
        body = json.dumps({"input_ids": prompt, "stream": stream, "sampling_params": sampling} | fields).encode()
        request = urllib.request.Request(self._url + "/generate", body, {"Content-Type": "application/json"})
        sent = time.perf_counter()
        with urllib.request.urlopen(request, timeout=120) as response:
            times = {b"0": sent}  # by the count of tokens, which a keep-alive event repeats
            for line in response:
                if count := TOKEN_COUNT.search(line):
                    times.setdefault(count[1], time.perf_counter())
            return list(times.values())


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--url", help="a running server; by default one is started")
    command.add_argument("--seed", type=int, default=7)
    command.add_argument("--only", nargs="+", choices=Traffic("", 0).workloads())
    options = command.parse_args()
    with contextlib.ExitStack() as stack:
        url = options.url or stack.enter_context(slice_server("--enable-return-routed-experts"))
        for name, workload in Traffic(url, options.seed).workloads().items():
            if not options.only or name in options.only:
                record(options.output, {f"traffic_{name}_{key}": value for key, value in workload().items()})


if __name__ == "__main__":
    main()
