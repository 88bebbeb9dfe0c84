"""Mixed requests against v41-tiny's goldens, for long enough to show a rare wrong reply or a leak.

python benchmark/soak.py [--requests N] [--concurrency N] [--dtype float32|bfloat16] [--output FILE]

float32 checks every reply against the exact tier. On a GPU, bfloat16 runs the kernels and graphs, and every reply
must have the bits of a lone, cold run.
"""

import asyncio
import random
import statistics
import subprocess
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from benchmark.load_client import random_prompts, run_load
from benchmark.record import parser, record
from benchmark.soak_requests import Requests
from testkit.fixtures import tolerances
from testkit.fleet import wait_until_idle
from testkit.processes import children
from testkit.replies import DEVICE, serve
from testkit.server import Server

DRAFTING = ("--speculative-algorithm", "DSPARK", "--speculative-verify", "static")
FLAGS = ("--page-size", 8, "--enable-return-routed-experts", *DRAFTING)
TOKENS_PER_SLOT = 64  # far fewer than a request needs, so that the pool evicts and retracts
PARTS = 10  # memory is read after each
FLAT = 1.01  # the most that memory may grow in the second half of a run
USUAL_PROMPT, USUAL_STREAMS, NEW_TOKENS = 700, 16, 8
RESOLUTION_MIB = 16  # allocators take memory in steps, so that a smaller rise says nothing


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def send(self, requests: Requests, number: int) -> None:
        """The number decides the request, so that a failure can be repeated."""
        draw = random.Random(number)
        (kind,) = draw.choices(list(requests.kinds), [share for _, share in requests.kinds.values()])
        try:
            meta = requests.kinds[kind][0](draw)
        except Exception:
            self.failures.append(f"request {number} ({kind}): {traceback.format_exc()}")
            return
        met = {"hits": "cached_tokens", "retracted": "num_retractions", "speculated": "spec_verify_ct"}
        with self._lock:
            self.counts.update([kind, *(event for event, name in met.items() if meta.get(name))])


def send_part(server: Server, requests: Requests, tally: Tally, numbers: range, concurrency: int) -> None:
    """Besides what the small pool retracts, everything that runs is retracted once. The pools end idle."""
    with ThreadPoolExecutor(concurrency) as pool:
        sent = [pool.submit(tally.send, requests, number) for number in numbers]
        sent[len(sent) // 2].result()
        server.post("/pause_generation", {"mode": "retract"})
        server.post("/continue_generation", {})
    wait_until_idle(server)


def process_ids(server: Server) -> list[int]:
    return [server.process.pid, *children(server.process.pid)]


def memory_mib(server: Server, measure: str = "VmRSS") -> float:
    """What the server's processes hold on the host and the GPU. `VmHWM` takes the host's peak instead."""
    pids = process_ids(server)
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    total = sum(int(line.split()[1]) for line in lines if line.startswith(measure)) / 1024
    if DEVICE == "cuda":  # torch keeps what it has once taken, so this is a peak too
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
        rows = [line.split(",") for line in subprocess.check_output(query, text=True).splitlines()]
        total += sum(int(used) for pid, used in rows if int(pid) in pids)
    return total


def cost(server: Server, streams: int, length: int) -> tuple[float, float]:
    """The seconds of one load, and the peak of memory during it."""
    for pid in process_ids(server):
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    seconds = []
    for _ in range(3):
        prompts = random_prompts(streams, length, 1000, seed=random.getrandbits(32))
        seconds.append(asyncio.run(run_load(server.url, prompts, NEW_TOKENS, streams)).seconds)
    return statistics.median(seconds), memory_mib(server, "VmHWM")


def growth(server: Server) -> dict[str, float]:
    """Ten times the work against the usual work, in time and in memory above the idle server's."""
    cost(server, 1, 16)
    idle, figures = memory_mib(server), {}
    loads = {
        "prompt": [(1, USUAL_PROMPT), (1, 10 * USUAL_PROMPT)],
        "streams": [(USUAL_STREAMS, 64), (10 * USUAL_STREAMS, 64)],
    }
    usual = {name: cost(server, *small) for name, (small, _) in loads.items()}
    for name, (_, large) in reversed(loads.items()):  # the lighter first, since memory is seldom given back
        seconds, peak = cost(server, *large)
        figures[f"{name}_10x_time_ratio"] = seconds / usual[name][0]
        figures[f"{name}_10x_memory_ratio"] = (peak - idle) / max(usual[name][1] - idle, RESOLUTION_MIB)
    return figures


def soak(server: Server, exact: bool, count: int, concurrency: int) -> dict[str, float]:
    requests = Requests(server, exact, same_bits=not exact and DEVICE == "cuda")
    tally, memory, began = Tally(), [], time.perf_counter()
    for part in range(PARTS):
        send_part(server, requests, tally, range(part * count // PARTS, (part + 1) * count // PARTS), concurrency)
        memory.append(memory_mib(server))
        done, seconds = (part + 1) * count // PARTS, time.perf_counter() - began
        print(f"{done} requests after {seconds:.0f} s: {len(tally.failures)} wrong or lost, {memory[-1]:.0f} MiB")
    for failure in tally.failures[:5]:
        print(failure)
    return {
        "requests": count,
        "concurrency": concurrency,
        "wrong_or_lost": len(tally.failures),
        **tally.counts,
        "seconds": seconds,
        "mean_logprob_error": statistics.fmean(requests.errors),
        "memory_halfway_mib": memory[PARTS // 2 - 1],
        "memory_end_mib": memory[-1],
    }


def complaints(figures: dict[str, float]) -> list[str]:
    checks = {
        "some replies were wrong or lost": figures["wrong_or_lost"] > 0,
        "logprobs are outside the released tier": figures["mean_logprob_error"] > tolerances("released")["long"],
        "memory grew": figures["memory_end_mib"] > FLAT * figures["memory_halfway_mib"],
        **{f"{name} is above 10": value > 10 for name, value in figures.items() if name.endswith("_ratio")},
    }
    return [complaint for complaint, failed in checks.items() if failed]


def main() -> None:
    command = parser(__doc__, "soak")
    command.add_argument("--requests", type=int, default=20_000)
    command.add_argument("--concurrency", type=int, default=512, help="the server gets as many slots")
    command.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = command.parse_args()
    slots = options.concurrency
    if options.requests < PARTS or slots < 10 * USUAL_STREAMS:
        command.error(f"--requests must be at least {PARTS}, and --concurrency at least {10 * USUAL_STREAMS}")
    with serve(*FLAGS, dtype=options.dtype, tokens=TOKENS_PER_SLOT * slots, slots=slots) as server:
        figures = growth(server)
        print(", ".join(f"{name} {ratio:.1f}" for name, ratio in figures.items()))
        figures |= soak(server, options.dtype == "float32", options.requests, slots)
    record(options.output, {options.dtype: {name: round(value, 7) for name, value in figures.items()}})
    if failed := complaints(figures):
        raise SystemExit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
