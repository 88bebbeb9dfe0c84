"""Where a step's time goes."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile


@dataclass(frozen=True)
class Launch:
    name: str
    start_us: float
    end_us: float


def trace(work: Callable[[], object]) -> list[Launch]:
    """The GPU's work during `work`, in the order in which it ended."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    launches = [Launch(_short(event.name), event.time_range.start, event.time_range.end) for event in events]
    return sorted(launches, key=lambda launch: launch.end_us)


def summary(launches: list[Launch], most: int = 24) -> str:
    """Kernels overlap, so each is charged the time by which it ends after the one before it."""
    charged: defaultdict[str, float] = defaultdict(float)
    clock = min(launch.start_us for launch in launches)
    for launch in launches:
        charged["(idle)"] += max(launch.start_us - clock, 0)
        charged[launch.name] += launch.end_us - max(clock, launch.start_us)
        clock = launch.end_us
    calls = Counter(launch.name for launch in launches)
    ranked = sorted(charged.items(), key=lambda item: -item[1])[:most]
    lines = [f"{us / 1e3:9.3f} ms {calls[name]:5} calls  {name}" for name, us in ranked]
    return "\n".join([*lines, f"{sum(charged.values()) / 1e3:9.3f} ms {len(launches):5} calls  in all"])


def timeline(launches: list[Launch], count: int = 48) -> str:
    """A stretch from the middle of the step: when each kernel began and ended, in microseconds."""
    stretch = launches[len(launches) * 2 // 5 :][:count]
    zero = stretch[0].end_us
    return "\n".join(f"{each.start_us - zero:9.1f} {each.end_us - zero:9.1f}  {each.name}" for each in stretch)


def _short(name: str) -> str:
    return name.removeprefix("void ").replace("(anonymous namespace)::", "").partition("(")[0][:70]
