"""What requests that wait for a busy prefill server cost a running stream. It needs no GPU.

python benchmark/waiting_handoffs.py [--model DIR --waiting N] [--output FILE]
"""

import asyncio
import contextlib
import ctypes
import itertools
import socket
import statistics
import time
from typing import Any

from msgspec.structs import replace

from benchmark.hand_off import HOST, Client
from benchmark.record import parser, record
from sgl_engram.configs.server_args import NANO_PATH, ServerArgs
from sgl_engram.entrypoints.rank_processes import all_ready, rank_processes
from sgl_engram.protocol.messages import BootstrapRoom, Cancel, Generate, SamplingParams
from sgl_engram.protocol.token_ids import TokenIds

ROUNDS, TOKENS, SETTLING_SECONDS, CONTEXT = 5, 60, 4.0, 4096


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


async def measure(model: str, waiting: int) -> dict[str, float]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    common: dict[str, Any] = {"model_path": model, "max_total_tokens": CONTEXT, "max_running_requests": 1}
    settings = [
        ServerArgs(disaggregation_mode="prefill", disaggregation_bootstrap_port=port, **common),
        ServerArgs(disaggregation_mode="decode", **common),
    ]
    ids = itertools.count()

    def request(tokens: int) -> Generate:
        number = next(ids)
        return Generate(number, TokenIds.of([5, 6, 7]), SamplingParams(tokens), room=BootstrapRoom(number, HOST, port))

    with contextlib.ExitStack() as stack:
        processes = [process for args in settings for process in stack.enter_context(rank_processes(args))]
        await all_ready(processes)
        prefill, decode = map(Client, processes)

        async def milliseconds_per_token(count: int) -> tuple[float, float]:
            """On the clock, and of the decode scheduler's CPU time. A request with no room keeps prefill's one slot."""
            hog, others = replace(request(CONTEXT - 8), room=None), [request(2) for _ in range(count)]
            prefill.send(hog)
            for other in others:
                prefill.send(other)
                decode.send(other)
            await asyncio.sleep(SETTLING_SECONDS)
            before = cpu_seconds(processes[1].pid)
            seconds = await decode.run(replace(request(TOKENS), room=None))
            used = cpu_seconds(processes[1].pid) - before
            if any(decode.times[other.id] for other in others):
                raise SystemExit("The prefill server did not stay busy.")
            for client in (prefill, decode):
                client.send(Cancel([each.id for each in (*others, hog)]))
            return 1e3 * seconds / TOKENS, 1e3 * used / TOKENS

        await milliseconds_per_token(1)
        rounds = [(await milliseconds_per_token(0), await milliseconds_per_token(waiting)) for _ in range(ROUNDS)]
    figures: dict[str, float] = {}
    for index, name in enumerate(("token", "token_cpu")):
        alone, beside = (statistics.median(each[index] for each in arm) for arm in zip(*rounds, strict=True))
        figures |= {f"{name}_alone_ms": alone, f"{name}_beside_ms": beside, f"{name}_ratio": beside / alone}
    return figures


def main() -> None:
    command = parser(__doc__, "waiting-handoffs", "cpu")
    command.add_argument("--model", default=NANO_PATH, help="a checkpoint")
    command.add_argument("--waiting", type=int, default=3000, help="how many requests wait")
    options = command.parse_args()
    figures = asyncio.run(measure(options.model, options.waiting))
    record(options.output, {f"waiting_handoffs_{name}": value for name, value in figures.items()})


if __name__ == "__main__":
    main()
