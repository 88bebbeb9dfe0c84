"""Timing GPU work."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Measured ceilings of an H100 80GB HBM3.
READ_BYTES_PER_US = 3.14e6
BF16_FLOP_PER_US = 789e6
FP8_FLOP_PER_US = 1379e6


@dataclass(frozen=True)
class Timing:
    name: str
    rows: int
    us: float
    floor_us: float
    peer: str = ""  # the fastest third-party kernel for the same work
    peer_us: float | None = None  # its recorded time on the same model of GPU


def graph_us(call: Callable[[int], object], calls: int = 20, replays: int = 7) -> float:
    """The median microseconds per `call(i)`, for i in range(calls) captured in one CUDA graph.

    Callers use i to rotate their inputs past the L2 cache.
    """
    call(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(calls):
            call(i)
    graph.replay()
    samples: list[float] = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(500_000)  # keeps the host's launch latency out of the interval
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / calls)
    return statistics.median(samples)
