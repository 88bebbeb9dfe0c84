"""Dividing the device's memory, before anything is loaded."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import StateSpec
from sgl_engram.distributed.groups import HostGroup
from sgl_engram.mem_cache.state_pools import PoolSizes
from sgl_engram.model_executor.image_encodings import CACHED_IMAGE_ROWS
from sgl_engram.models.registry import FAMILIES

SCORED_ROWS_AT_ONCE = 256  # prompt rows whose logits exist together
MOST_SPECULATING = 64  # a larger batch fills the device without drafts

_DEFAULT_SLOTS = {"cuda": 256, "cpu": 32}
_LOGIT_COPIES = 4  # that sampling or scoring holds at once
_FRAGMENTATION = 1.25  # what the allocator reserves, over what is in use
_RUNTIME_BYTES = {"cuda": 3 << 29, "cpu": 1 << 29}  # graphs, library workspaces, the reference ops' tiles
_WINDOW_SHARE = 0.1  # of the memory that is left for caches
_WINDOWS_PER_SLOT = 4


@dataclass(frozen=True)
class Supply:
    free: int
    total: int


@dataclass(frozen=True)
class MemoryPlan:
    sizes: PoolSizes
    chunk: int  # the most rows in one step
    device_bytes: dict[str, int]  # by use
    host_routing_bytes: int

    def __str__(self) -> str:
        uses = _listed(self.device_bytes)
        routing = f"; on the host, routing up to {_gib(self.host_routing_bytes)}" if self.host_routing_bytes else ""
        return f"{self.sizes.pages * self.sizes.page_size} tokens, {self.sizes.slots} requests: {uses}{routing}"


def measure_supply(device: torch.device, host: HostGroup, sharers: int) -> Supply:
    """The least that any rank has, so that all make the same plan."""
    host.barrier()  # what the ranks on one device have taken so far is then counted by all of them
    whole = _device_memory(device)
    return Supply(*map(min, zip(*host.gather_integers([whole.free // sharers, whole.total // sharers]), strict=True)))


def _device_memory(device: torch.device) -> Supply:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return Supply(*torch.cuda.mem_get_info(device))
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    return Supply(total // 2, total)  # other programs share a host


def plan_memory(
    args: ServerArgs,
    config: ModelConfig,
    spec: StateSpec,
    weight_bytes: int,
    dtype: torch.dtype,
    device: str,
    supply: Supply,
) -> MemoryPlan:
    family, page_size, context = FAMILIES[type(config.family)], args.page_size, config.context_len
    for pool in spec.pools:
        if page_size % pool.ratio:
            raise StartupError(f"--page-size {page_size} is not a multiple of the compression ratio {pool.ratio}.")
    slots = args.max_running_requests or _DEFAULT_SLOTS[device]
    longest = min(context, args.max_total_tokens or context)
    chunk = min(args.chunked_prefill_size if args.chunked_prefill_size > 0 else longest, slots * longest)
    chunk = max(chunk // args.attn_dp_size, 1)  # the experts see every group's rows at once
    activations = family.scratch_bytes(config.family, max(chunk, slots) * args.attn_dp_size, longest, dtype.itemsize)
    logits = (
        _LOGIT_COPIES
        * max(slots, SCORED_ROWS_AT_ONCE, min(slots, MOST_SPECULATING) * (1 + config.drafts))
        * config.vocab_size
        * 4
    )
    scratch = int(_FRAGMENTATION * (activations + logits)) + _RUNTIME_BYTES[device]
    per_slot = spec.slot_bytes(page_size) + 4 * (config.vocab_size + -(-longest // page_size))
    uses = {"weights": weight_bytes + family.table_bytes(config.family, longest), "requests": (slots + 1) * per_slot}

    if config.vision:
        uses["image encodings"] = CACHED_IMAGE_ROWS * config.family.hidden_size * dtype.itemsize

    room = supply.free - scratch - sum(uses.values())
    if args.mem_fraction_static:
        room = min(room, int(args.mem_fraction_static * supply.total) - sum(uses.values()))
    windows = args.max_stored_windows
    if windows is None:
        windows = min(_WINDOWS_PER_SLOT * slots, int(_WINDOW_SHARE * max(room, 0)) // max(spec.stored_window_bytes, 1))
    windows *= args.stores_windows
    page_bytes = max(spec.page_bytes(page_size), 1)
    fitting = (room - windows * spec.stored_window_bytes) // page_bytes - 1
    wanted = -(-args.max_total_tokens // page_size) if args.max_total_tokens else None
    pages = wanted or max(1, min(fitting, slots * -(-context // page_size)))

    uses |= {"KV": (pages + 1) * page_bytes, "stored windows": windows * spec.stored_window_bytes, "scratch": scratch}
    if pages > fitting:
        share = f" and --mem-fraction-static is {args.mem_fraction_static}" if args.mem_fraction_static else ""
        raise StartupError(
            f"The model needs {_gib(sum(uses.values()))} ({_listed(uses)}), but the {device} has "
            f"{_gib(supply.free)} to give{share}. Lower --max-total-tokens, --max-running-requests, "
            "--max-stored-windows or --chunked-prefill-size."
        )
    routing = pages * page_size * config.num_layers * config.experts_per_token * 2 * args.enable_return_routed_experts
    return MemoryPlan(PoolSizes(page_size, pages, slots, windows, context), chunk, uses, routing)


def _gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"


def _listed(uses: dict[str, int]) -> str:
    return ", ".join(f"{use} {_gib(count)}" for use, count in uses.items())
