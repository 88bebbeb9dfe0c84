"""How much memory there is to plan with."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from sgl_engram.distributed.groups import HostGroup

# For each version of control groups: their usual mount, the limit, the usage, and the prefix of inclusive statistics.
_UNIFIED = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_LEGACY = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


@dataclass(frozen=True)
class AvailableMemory:
    free: int  # of a rank's device
    total: int
    host: int | None = None  # free on a machine, if that is known


def measure_available_memory(device: torch.device, ranks: HostGroup, sharers: int) -> AvailableMemory:
    """The least that any rank has, so that all make the same plan."""
    ranks.barrier()  # what the ranks on one device have taken so far is then counted by all of them
    free, total = host = host_memory()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
    return AvailableMemory(
        *map(min, zip(*ranks.all_gather_integers([free // sharers, total // sharers, host[0]]), strict=True))
    )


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
