"""Hits from the host cache against hits on the GPU: flash-slice with a pool that holds five of 40 long conversations.

python -m benchmark.host_cache [--url URL] [--conversations 40] [--tokens 100000] [--streams 32] [--output FILE]

Each turn adds 200 tokens and asks for one. Turns go round all conversations, so that each is a hit from the host, or
round two, so that each is a hit on the GPU. Both are timed on an idle server and beside running streams. A server given
by --url needs --incremental-streaming-output and --max-total-tokens 500000.
"""

import asyncio
import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import AsyncIterator
from pathlib import Path

import httpx2

from benchmark.load_client import random_prompts, time_request
from benchmark.record import parser, record
from benchmark.slice_server import slice_server

VOCABULARY, TURN_TOKENS, STREAM_TOKENS, PAUSE_S = 100_000, 200, 5000, 0.05


class Conversations:
    def __init__(self, url: str, client: httpx2.AsyncClient, count: int, tokens: int) -> None:
        self._url, self._client, self._seeds = url, client, itertools.count(1)
        self._prompts = random_prompts(count, tokens, VOCABULARY)
        self._gaps: list[float] = []

    async def begin(self) -> None:
        for prompt in self._prompts:
            await time_request(self._url, prompt, 1)

    async def compare(self, name: str) -> dict[str, float]:
        figures, count = {}, len(self._prompts)
        # The last two are left on the GPU, and are the last to be asked for again.
        for tier, order in (("host", range(count)), ("gpu", [count - 2, count - 1] * (count // 2))):
            self._gaps.clear()
            before, seconds = await self._host_hit_tokens(), [await self._turn(index) for index in order]
            figures[f"{name}_{tier}_first_token_ms"] = 1e3 * statistics.median(seconds)
            figures[f"{name}_{tier}_tokens_loaded_a_turn"] = (await self._host_hit_tokens() - before) / len(seconds)
            if gaps := sorted(self._gaps):
                figures[f"{name}_{tier}_p99_gap_ms"] = 1e3 * gaps[len(gaps) * 99 // 100]
        return figures

    @contextlib.asynccontextmanager
    async def streaming(self, count: int, tokens: int) -> AsyncIterator[None]:
        async def stream(prompt: list[int]) -> None:
            sampling = {"max_new_tokens": tokens, "ignore_eos": True}
            body, last = {"input_ids": prompt, "sampling_params": sampling, "stream": True}, None
            async with self._client.stream("POST", "/generate", json=body) as response:
                async for _ in response.raise_for_status().aiter_raw():
                    now = time.perf_counter()
                    self._gaps += [now - last] if last else []
                    last = now

        tasks = [asyncio.create_task(stream(prompt)) for prompt in random_prompts(count, 100, VOCABULARY, seed=-1)]
        await asyncio.sleep(1)
        yield
        assert not any(task.done() for task in tasks), "a stream has ended too soon"
        for task in tasks:
            task.cancel()

    async def _turn(self, index: int) -> float:
        await asyncio.sleep(PAUSE_S)
        prompt = self._prompts[index]
        prompt += random_prompts(1, TURN_TOKENS, VOCABULARY, seed=1 + next(self._seeds))[0]
        # On a thread, so that encoding the body does not add to the streams' gaps.
        timing = await asyncio.to_thread(asyncio.run, time_request(self._url, prompt, 1))
        assert timing.cached_tokens > len(prompt) - 2 * TURN_TOKENS, f"only {timing.cached_tokens} tokens were cached"
        return timing.first_token

    async def _host_hit_tokens(self) -> int:
        return int((await self._client.get("/server_info")).json()["internal_states"][0]["num_host_hit_tokens"])


async def measure(url: str, count: int, tokens: int, streams: int, output: Path) -> None:
    async with httpx2.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        conversations = Conversations(url, client, count, tokens)
        gc.freeze()  # walking the prompts would look like a gap
        await conversations.begin()
        record(output, await conversations.compare("host_cache_idle"))
        async with conversations.streaming(streams, STREAM_TOKENS):
            record(output, await conversations.compare("host_cache_streams"))


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--url")
    for name, default in (("conversations", 40), ("tokens", 100_000), ("streams", 32)):
        command.add_argument(f"--{name}", type=int, default=default)
    options = command.parse_args()
    pool = "--max-total-tokens", str(5 * options.tokens)
    with contextlib.nullcontext(options.url) if options.url else slice_server(*pool) as url:
        asyncio.run(measure(url, options.conversations, options.tokens, options.streams, options.output))


if __name__ == "__main__":
    main()
