"""Cached experts beside FreeToken, a third-party engine that also caches them, on one set-up and in one run.

python -m benchmark.against_freetoken [--routes FILE] [--cpu-threads N] [--output FILE]

Flash-slice with 128 experts a layer, of which 21% are cached. Decode routes are forced and synthetic, prompts keep
their random routers, and in both engines experts share host buffers. freetoken_setup.py says how to install it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmark import expert_routes
from benchmark.cached_experts import VOCABULARY, run_prompt, run_stream
from benchmark.forced_routes import forced_server
from benchmark.load_client import random_prompts
from benchmark.record import parser, record
from benchmark.slice_config import SERVED, write_config

EXPERTS, SLOTS = 128, 1075
ROUTE_ROWS, FOLDED_EXPERTS = 256, 48  # these routes miss about as often as the whole model's do on an H100
CONTEXT, WARM_STEPS, TIMED_STEPS, LONG_PROMPT = 4096, 50, 100, 32768
DECODE_TARGET, PREFILL_TARGET = 1.3, 3


def ours(model: Path, table: expert_routes.Routes) -> dict[str, float]:
    flags = ["--language-only", f"--engram-config={SERVED['engram_config']}", f"--max-total-tokens={1 << 19}"]
    flags.append(f"--expert-config={json.dumps({'gpu_experts': SLOTS})}")
    with forced_server(model, table, *flags, in_prompts=False) as (server, experts):
        stream = run_stream(server, random_prompts(1, CONTEXT, VOCABULARY)[0], WARM_STEPS, TIMED_STEPS)
        seconds, _, _ = run_prompt(server, random_prompts(1, LONG_PROMPT, VOCABULARY, seed=1)[0], experts)
    return {
        "link_gb_s": experts.link_rate / 1e9,
        "token_ms": stream.token_ms,
        "misses_a_token": stream.misses,
        "prompt_s": seconds,
    }


def main() -> None:
    command = parser(__doc__, "against-freetoken")
    command.add_argument("--routes", type=Path, help="a file from benchmark.expert_routes, to save making them")
    command.add_argument(
        "--cpu-threads", type=int, default=13, help="FreeToken's, which needs two or three cores spare"
    )
    options = command.parse_args()
    chosen = np.load(options.routes) if options.routes else expert_routes.routes()
    table = expert_routes.folded(chosen[:ROUTE_ROWS], FOLDED_EXPERTS)
    with tempfile.TemporaryDirectory() as name:
        model = write_config(Path(name), n_routed_experts=EXPERTS)
        record(options.output, own := ours(model, table))
        np.save(model / "routes.npy", table)
        sizes = [SLOTS, CONTEXT, WARM_STEPS, TIMED_STEPS, LONG_PROMPT, options.cpu_threads]
        subprocess.run([sys.executable, "-m", "benchmark.freetoken_engine", name, *map(str, sizes)], check=True)
        peer = json.loads((model / "figures.json").read_text())
    record(options.output, {f"freetoken_{key}": value for key, value in peer.items()})
    decode = min(peer["hybrid_token_ms"], peer["copying_token_ms"]) / own["token_ms"]
    record(options.output, {"decode_speed_up": decode, "decode_speed_up_target": DECODE_TARGET})
    prefill = peer["prompt_s"] / own["prompt_s"]
    record(options.output, {"prefill_speed_up": prefill, "prefill_speed_up_target": PREFILL_TARGET})


if __name__ == "__main__":
    main()
