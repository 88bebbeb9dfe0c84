"""Whether seeded requests get the same tokens and logprobs, bit for bit, from servers that are set up differently.

python benchmark/same_bits.py [--family v4] [--seed N] [--experts N] [--jobs N] [--model DIR] [MODE ...]

Each mode changes several settings at once, to start few servers. If one differs, `verify` can tell which is at fault.
"""

import argparse
import contextlib
import itertools
import json
import random
import tempfile
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmark.slice_config import WRITERS
from testkit.fleet import Pair, start_together
from testkit.server import Server, launch_server

Reply = list[Any]  # the logprob and id of each token, and then the top logprobs

LENGTHS = (5, 40, 130, 300, 520, 700, 1100, 1500, 2100, 3000, 4200, 9000, 16370, 20000)
ON_HOST = ("--engram-config", '{"placement": "cpu"}')
DRAFTS = ("--speculative-algorithm", "DSPARK", "--speculative-verify", "static")
HALF = ("--disable-cuda-graph", "--page-size", "256", "--disaggregation-bootstrap-port", "0", "--disaggregation-mode")
Modes = dict[str, list[Sequence[str]]]  # the flags of each server
MODES: Modes = {
    "default": [ON_HOST],
    "drafts": [(*DRAFTS, "--page-size", "8", "--chunked-prefill-size", "1000")],  # with the tables on the GPU
    "pair": [(*HALF, "prefill", "--decoder-replay", "off"), (*HALF, "decode", "--disable-pdl")],
    "tp2": [("--tp-size", "2")],  # another layout rounds otherwise, so it is compared with itself
}
# V4 has no tables, and its pages hold whole groups of 128.
V4_MODES: Modes = MODES | {
    "default": [()],
    "drafts": [(*DRAFTS, "--page-size", "256", "--chunked-prefill-size", "1000")],
}


class Client:
    def __init__(self, servers: Sequence[Server], prompts: Sequence[list[int]], tokens: int) -> None:
        self._server, self._prompts, self._tokens = Pair(*servers) if len(servers) > 1 else servers[0], prompts, tokens

    def in_batches(self, size: int, salt: str = "") -> list[Reply]:
        bodies = [_body(prompt, self._tokens, salt) for prompt in self._prompts]
        batches = [bodies[start : start + size] for start in range(0, len(bodies), size)]
        return [_reply(answer) for batch in batches for answer in self._server.post_together("/generate", batch)]

    def retracted(self) -> list[Reply]:
        """The streams start again from an empty cache once the longest has a token."""
        begun, longest = threading.Event(), max(self._prompts, key=len)

        def stream(prompt: list[int]) -> Any:
            events = self._server.stream("/generate", _body(prompt, self._tokens))
            try:
                first = next(events)
            finally:
                if prompt is longest:
                    begun.set()
            return [first, *events][-1]

        with ThreadPoolExecutor(len(self._prompts)) as pool:
            streams = pool.map(stream, self._prompts)
            begun.wait()
            self._server.post("/pause_generation", {"mode": "retract"})
            self._server.post("/flush_cache")
            self._server.post("/continue_generation", {})
            answers = list(streams)
        if not any(answer["meta_info"]["num_retractions"] for answer in answers):
            raise SystemExit("No request was retracted.")
        return list(map(_reply, answers))

    def scored(self, replies: Sequence[Reply]) -> list[float]:
        """The logprobs that a prefill gives the tokens of these replies."""
        bodies = [
            _body(prompt + [token for _, token, _ in reply], 1) | {"logprob_start_len": len(prompt) - 1}
            for prompt, reply in zip(self._prompts, replies, strict=True)
        ]
        answers = self._server.post_together("/generate", bodies)
        return [entry[0] for answer in answers for entry in answer["meta_info"]["input_token_logprobs"][1:]]


def _body(prompt: list[int], new_tokens: int, salt: str = "") -> dict[str, Any]:
    sampling = {"sampling_seed": len(prompt), "max_new_tokens": new_tokens, "ignore_eos": True}
    fields = {"return_logprob": True, "top_logprobs_num": 2, "cache_salt": salt or uuid.uuid4().hex}
    return {"input_ids": prompt, "sampling_params": sampling} | fields


def _reply(answer: dict[str, Any]) -> Reply:
    meta = answer["meta_info"]
    return [
        (*own[:2], top) for own, top in zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
    ]


def run_mode(
    mode: str, servers: Sequence[Sequence[str]], model: Path, prompts: Sequence[list[int]], tokens: int
) -> dict[str, list[Any]]:
    """The replies under each condition, and their scores."""
    with contextlib.ExitStack() as stack:
        launches = [launch_server(*flags, model=model) for flags in servers]
        client, found = Client(start_together(stack.enter_context, *launches), prompts, tokens), dict[str, list[Any]]()
        if mode in ("default", "tp2"):
            found["expected"] = client.in_batches(1 if mode == "default" else len(prompts) // 3 + 1)
        found["batched"] = client.in_batches(len(prompts), "kept")
        found["after a hit"] = client.in_batches(len(prompts), "kept")
        if mode in ("default", "drafts"):
            found["retracted"] = client.retracted()
        return found | {"scored by a prefill": client.scored(found["batched"])}


def report(mode: str, found: dict[str, list[Any]], expected: list[Reply]) -> bool:
    scores, passed = [logprob for logprob, *_ in itertools.chain(*found["batched"])], True
    for name, values in found.items():
        same = sum(a == b for a, b in zip(values, scores if name.startswith("scored") else expected, strict=True))
        print(f"{mode}, {name}: {same} of {len(values)} have the same bits", flush=True)
        passed &= same == len(values)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", nargs="*", help=f"some of {', '.join(MODES)}; by default all")
    parser.add_argument("--family", choices=WRITERS, default="v41")
    parser.add_argument("--seed", type=int, default=7, help="of the prompts")
    parser.add_argument("--experts", type=int, default=24, help="flash-slice has 48, but a pair of it takes 100 GB")
    parser.add_argument("--jobs", type=int, default=1, help="how many modes share the GPU at a time")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--model", type=Path, help="a config to take in place of flash-slice's; weights are random")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, metavar="N", help="of the prompts")
    parser.add_argument("--tokens", type=int, default=48, help="of each reply; two ranks on one GPU are slow")
    options = parser.parse_args()
    if unknown := set(options.mode) - set(MODES):
        parser.error(f"there is no mode {min(unknown)}; choose from {', '.join(MODES)}")
    modes = ["tp2"] if options.mode == ["tp2"] else list(dict.fromkeys(["default", *(options.mode or MODES)]))
    common = ["--load-format", "dummy", "--language-only", "--kernels", options.kernels, "--max-running-requests", "16"]
    common += ["--max-total-tokens", str(4 * sum(options.lengths) + 16384), "--no-enable-hierarchical-cache"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        v4, sizes = options.family == "v4", {"n_routed_experts": options.experts}
        sizes |= {} if v4 else {"dspark_n_routed_experts": 16, "engram_vocab_size": 50_000}
        model, draw = options.model or WRITERS[options.family](Path(folder), **sizes), random.Random(options.seed)
        config = json.loads((model / "config.json").read_text())
        vocabulary = config.get("text_config", config)["vocab_size"]
        servers = {mode: [(*common, *flags) for flags in (V4_MODES if v4 else MODES)[mode]] for mode in modes}
        prompts = [draw.choices(range(3, vocabulary * 3 // 4), k=length) for length in options.lengths]
        expected, passed = dict[str, list[Reply]](), True
        runs = pool.map(lambda mode: run_mode(mode, servers[mode], model, prompts, options.tokens), modes)
        for mode, found in zip(modes, runs):
            expected[mode] = found.pop("expected", []) or expected["default"]
            passed &= report(mode, found, expected[mode])
    if not passed:
        raise SystemExit("Some differ.")


if __name__ == "__main__":
    main()
