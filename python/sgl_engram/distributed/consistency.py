"""Checks that the ranks are alike. Each schedules and samples for itself, so any difference makes them diverge."""

import json
import platform
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from importlib import metadata
from typing import Any

import torch

from sgl_engram import __version__
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.server_args import ServerArgs, flag_name
from sgl_engram.distributed.groups import HostGroup

_MAY_DIFFER = {
    "model_path",
    "revision",
    "download_dir",
    "tokenizer_path",
    "chat_template",
    "allowed_local_media_path",
    "served_model_name",
    "base_gpu_id",
    "node_rank",
    "dist_init_addr",
    "host",
    "port",
    "nccl_port",
    "ssl_certfile",
    "ssl_keyfile",
    "allowed_hosts",
    "allowed_origins",
    "log_level",
    "log_level_http",
    "log_requests",
}
_PACKAGES = ("torch", "triton", "numpy", "llguidance", "flashinfer-python", "sgl-kernel")


def check_settings(args: ServerArgs, host: HostGroup) -> None:
    placements = {"engram_config": args.table_placement or "gpu", "expert_config": repr(args.experts)}
    settings = args.public() | placements  # each has several spellings
    first, *others = _gather(settings, host)
    differing = {name for other in others for name in first if other.get(name) != first[name]} - _MAY_DIFFER
    if differing:
        raise StartupError(f"The machines were given different {', '.join(map(flag_name, sorted(differing)))}.")
    if len(commits := {machine["revision"] for machine in (first, *others)} - {None}) > 1:
        raise StartupError(f"The machines have downloaded {' and '.join(sorted(commits))}. Name one with --revision.")


def check_platforms(device: torch.device, kernels: Mapping[str, str], host: HostGroup) -> None:
    """Another GPU, kernel or library version may round differently, and so draw another token."""
    if host.handle is None:
        return
    ranks = _gather(describe_platform(device) | {f"the kernel for {op}": kind for op, kind in kernels.items()}, host)
    for name in ranks[0]:
        if found := find_outlier([each.get(name) for each in ranks]):
            odd, usual = found
            raise StartupError(
                f"The ranks differ in {name}: rank {odd} has {ranks[odd].get(name)} and rank {usual} has "
                f"{ranks[usual].get(name)}. They must be alike to draw the same tokens."
            )


def describe_platform(device: torch.device) -> dict[str, str | None]:
    facts = {"sgl-engram": __version__, "Python": ".".join(platform.python_version_tuple()[:2])}
    versions = {name: _version(name) for name in _PACKAGES}
    if device.type != "cuda":
        return {"their device": f"a CPU with {torch.backends.cpu.get_cpu_capability()}", **facts, **versions}
    gpu = torch.cuda.get_device_properties(device)
    name = f"{gpu.name} with {gpu.multi_processor_count} multiprocessors"
    return {"their device": name, "CUDA": torch.version.cuda, **facts, **versions}


def find_outlier(values: Sequence[Hashable]) -> tuple[int, int] | None:
    """The index of a value that is not the commonest, and of one that is. In a tie the earliest counts as right."""
    ((usual, count),) = Counter(values).most_common(1)
    if count == len(values):
        return None
    return next(index for index, value in enumerate(values) if value != usual), values.index(usual)


def _version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def _gather(facts: Mapping[str, Any], host: HostGroup) -> list[dict[str, Any]]:
    return list(map(json.loads, host.all_gather(json.dumps(facts).encode())))
