"""The published model on one GPU, over HTTP: all 15,360 experts, cached as the plan chooses.

python -m benchmark.cached_experts [--resident-ms X] [--routes FILE] [--profile DIR] [flags for the server]

Weights are random, experts share host buffers, routes are forced and synthetic, and the tables are flash-slice's.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmark import expert_routes
from benchmark.expert_routes import Routes
from benchmark.forced_routes import forced_server
from benchmark.load_client import random_prompts, time_request
from benchmark.record import parser, record, this_card
from benchmark.slice_config import SERVED, write_config
from benchmark.slice_server import slice_server
from sgl_engram.configs.expert_placement import ExpertPlacement
from testkit.server import Server

LRU_SLOTS = {"h100": 3400, "h200": 6800}  # the yardstick for misses. On other cards, it is the server's own number
LONG_PROMPT_TARGETS = {"h200": 1.9}  # in copy times, where not 1.5: with fewer copies, there is less to hide behind
FIXED_POSITIONS = 128  # the first ones all take the same routes, for a step that misses nothing
TIMED_TOKENS = 449  # two of the routes' requests. All but the last fill whole pages, so the next turn finds them cached
VOCABULARY = 1000


@dataclass(frozen=True)
class Stream:
    """One request, of which the tokens from `first` on were timed."""

    first_token_s: float
    output_ids: list[int]
    first: int
    token_ms: float
    misses: float  # a token


def run_stream(server: Server, prompt: Sequence[int], warm: int, timed: int) -> Stream:
    sampling = {"max_new_tokens": warm + timed, "temperature": 0, "ignore_eos": True}
    idle, ids, stamps, warmed = server.load(), list[int](), list[tuple[float, int]](), None
    start = time.perf_counter()
    for event in server.stream("/generate", {"input_ids": prompt, "sampling_params": sampling}):
        ids += event["output_ids"]
        stamps.append((time.perf_counter(), len(ids)))
        if len(ids) >= warm and not warmed:
            warmed = server.load()
    assert warmed
    first = warmed["num_generated_tokens"] - idle["num_generated_tokens"]
    # Events queue up while the load is read, so the clock starts at one that came after that.
    since, count = next(stamp for stamp in stamps if stamp[1] > first + 1)
    misses = (server.load()["num_expert_misses"] - warmed["num_expert_misses"]) / (len(ids) - first)
    return Stream(stamps[0][0] - start, ids, first, 1e3 * (stamps[-1][0] - since) / (len(ids) - count), misses)


def run_prompt(server: Server, prompt: Sequence[int], experts: ExpertPlacement) -> tuple[float, int, int]:
    """The seconds to its first token, how many experts were copied, and its cached tokens."""
    before, timing = server.load(), asyncio.run(time_request(server.url, prompt, 1))
    copied = (server.load()["expert_host_bytes"] - before["expert_host_bytes"]) // experts.sizes.slot_bytes
    return timing.first_token, copied, timing.cached_tokens


def judge(output: Path, key: str, value: float, target: float) -> None:
    record(output, {key: value, f"{key}_target": target})
    print(f"  {'met' if value <= target else 'MISSED'}: {value / max(target, 1e-9):.3f} of the target", flush=True)


def measure(server: Server, experts: ExpertPlacement, table: Routes, options: argparse.Namespace) -> None:
    output, (short, long, turn) = options.output, options.prompts
    lru_slots = experts.gpu_experts if options.model else LRU_SLOTS.get(this_card(), experts.gpu_experts)
    sweep = experts.sweep_seconds
    record(output, {"link_gb_s": experts.link_rate / 1e9, "slots": experts.gpu_experts, "absent_copy_s": sweep})
    unmissed = run_stream(server, [1] * 4, 4, min(options.tokens, FIXED_POSITIONS - 8))
    record(output, {"step_without_misses_ms": unmissed.token_ms})

    # LRU starts empty, so the timed tokens come after those that fill it. Token i + 1 is drawn at position short + i.
    routes = table[(short + np.arange(len(table))) % len(table)]
    slots = max(lru_slots, experts.gpu_experts)
    warm = options.warm_tokens or next(
        (count for count in range(128, 1024, 64) if expert_routes.distinct(routes[:count]) >= slots), 1024
    )
    (prompt,) = random_prompts(1, short, VOCABULARY, seed=1)
    stream = run_stream(server, prompt, warm, options.tokens)
    lru = expert_routes.lru_misses(routes[: len(stream.output_ids) - 1], lru_slots)
    judge(output, "misses_a_token", stream.misses, float(np.mean(lru[stream.first - 1 :])))
    judge(
        output, "token_ms", stream.token_ms, 1.05 * (options.resident_ms + 1e3 * stream.misses * experts.host_seconds)
    )
    record(output, {"tokens_per_s": 1e3 / stream.token_ms, "resident_ms": options.resident_ms})
    judge(output, f"prompt_{short}_s", stream.first_token_s, 1.15 * sweep)

    history = prompt + stream.output_ids[:-1]
    seconds, copied, cached = run_prompt(server, history + random_prompts(1, turn, VOCABULARY, seed=2)[0], experts)
    reached = expert_routes.distinct(table[np.arange(cached, len(history) + turn) % len(table)])
    judge(output, f"turn_{turn}_s", seconds, 1.15 * copied * experts.host_seconds)
    record(
        output, {"turn_copied": copied, "turn_reached": reached, "turn_uncached_tokens": len(history) + turn - cached}
    )

    seconds, copied, _ = run_prompt(server, random_prompts(1, long, VOCABULARY, seed=3)[0], experts)
    judge(output, f"prompt_{long}_s", seconds, LONG_PROMPT_TARGETS.get(this_card(), 1.5) * sweep)
    record(output, {"long_prompt_copied": copied})


def profile(server: Server, experts: ExpertPlacement, folder: Path, short: int, turn: int) -> None:
    """Last, since the profiler slows later launches."""
    (prompt,) = random_prompts(1, short + turn, VOCABULARY, seed=4)
    work: dict[str, Callable[[], object]] = {
        "prompt": lambda: run_prompt(server, prompt[:short], experts),
        "turn": lambda: run_prompt(server, prompt, experts),
        "stream": lambda: run_stream(server, prompt, 4, 12),
    }
    for name, run in work.items():
        server.post("/start_profile", {"output_dir": str(folder), "activities": ["GPU"], "profile_prefix": name})
        run()
        server.post("/stop_profile")


def resident_ms() -> float:
    with slice_server("--max-total-tokens=65536") as url:
        timing = asyncio.run(time_request(url, random_prompts(1, 4096, VOCABULARY)[0], 256))
    return 1e3 * (timing.last_token - timing.first_token) / timing.tokens_after_first_event


def load_routes(model: Path, file: Path | None) -> Routes:
    config = json.loads((model / "config.json").read_text())
    text = config.get("text_config", config)
    layers, experts, top_k = (text[key] for key in ("num_hidden_layers", "n_routed_experts", "num_experts_per_tok"))
    chosen: Routes = np.load(file) if file else expert_routes.routes(layers=layers, experts=experts, top_k=top_k)
    if chosen.shape[1:] != (layers, top_k) or chosen.max() >= experts:
        raise SystemExit(f"{file} does not hold routes for {layers} layers that each choose {top_k} of {experts}.")
    return chosen


def main() -> None:
    command = parser(__doc__, "cached-experts")
    command.allow_abbrev = False
    command.add_argument("--resident-ms", type=float, help="flash-slice's time a token. By default, measured first")
    command.add_argument("--routes", type=Path, help="a file from benchmark.expert_routes, to save making them")
    command.add_argument("--model", type=Path, help="a folder with another config.json")
    command.add_argument(
        "--prompts", type=int, nargs=3, default=[8192, 100_000, 256], metavar=("SHORT", "LONG", "TURN")
    )
    command.add_argument("--tokens", type=int, default=TIMED_TOKENS, help="of the timed stream")
    command.add_argument("--warm-tokens", type=int, help="before those. By default, enough to fill the cache")
    command.add_argument("--profile", type=Path, help="a folder for traces of a prompt, a turn and a stream")
    options, flags = command.parse_known_args()
    if options.resident_ms is None:
        options.resident_ms = resident_ms()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_config(Path(folder), n_routed_experts=384)
        table = load_routes(model, options.routes)
        table[:FIXED_POSITIONS] = table[0]
        start = time.perf_counter()
        with forced_server(
            model, table, f"--engram-config={SERVED['engram_config']}", *flags, in_prompts=True
        ) as served:
            record(options.output, {"startup_s": time.perf_counter() - start})
            measure(*served, table, options)
            if options.profile:
                profile(*served, options.profile.resolve(), options.prompts[0], options.prompts[2])


if __name__ == "__main__":
    main()
