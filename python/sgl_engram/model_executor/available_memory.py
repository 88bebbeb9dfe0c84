"""How much memory there is to plan with, and how fast the host's reaches the device."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from sgl_engram.configs.expert_placement import DISK_RATE, LINK_RATE
from sgl_engram.distributed.groups import HostGroup

# For each version of control groups: their usual mount, the limit, the usage, and the prefix of inclusive statistics.
_UNIFIED = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_LEGACY = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_LINK_PROBE_BYTES = 32 << 20


@dataclass(frozen=True)
class AvailableMemory:
    free: int  # of a rank's device
    total: int
    host: int | None = None  # free on a machine, if that is known
    link_rate: float = LINK_RATE  # bytes a second from the host to a rank's device
    disk_rate: float = DISK_RATE  # from the checkpoint to a machine


def measure_available_memory(device: torch.device, ranks: HostGroup, sharers: int) -> AvailableMemory:
    """The least that any rank has, so that all make the same plan."""
    ranks.barrier()  # what the ranks on one device have taken so far is then counted by all of them
    free, total = host = host_memory()
    link_rate = int(LINK_RATE)
    if device.type == "cuda":
        link_rate = int(measure_link_rate(device))
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
    own = [free // sharers, total // sharers, host[0], link_rate]
    return AvailableMemory(*map(min, zip(*ranks.all_gather_integers(own), strict=True)))


def measure_link_rate(device: torch.device, size: int = _LINK_PROBE_BYTES) -> float:
    """Bytes a second from pinned memory, in the best of a few copies."""
    source = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    target, times = torch.empty_like(source, device=device), []
    for _ in range(4):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - start)
    return size / min(times)


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Free and total bytes, within every enclosing container's limit. Cached files count as free, and swap does not."""
    machine = _counters(root / "proc/meminfo")
    bounds = [(machine["MemAvailable"] * 1024, machine["MemTotal"] * 1024), *_container_bounds(root)]
    return min(free for free, _ in bounds), min(total for _, total in bounds)


def _container_bounds(root: Path) -> Iterator[tuple[int, int]]:
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _LEGACY if controllers else _UNIFIED
        for ancestor in (Path(group), *Path(group).parents):  # a container may see only the last of these
            folder = root / mount / ancestor
            if (limit := _text(folder / limit_file).strip()).isdigit():
                statistics = _counters(folder / "memory.stat")
                cached = sum(statistics.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield max(int(limit) - int(_text(folder / usage_file) or 0) + cached, 0), int(limit)


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", _text(file), re.MULTILINE)}


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
