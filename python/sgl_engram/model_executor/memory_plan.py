"""Dividing the device's and the host's memory, before anything is loaded."""

from dataclasses import dataclass

import torch

from sgl_engram.batch.schedule_batch import max_mixed_rows
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.expert_placement import ExpertPlacement
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import StateSpec
from sgl_engram.configs.table_placement import Placement
from sgl_engram.configs.units import show_bytes
from sgl_engram.mem_cache.host_pools import HostSizes
from sgl_engram.mem_cache.state_pools import PoolSizes
from sgl_engram.model_executor.available_memory import AvailableMemory
from sgl_engram.model_executor.expert_plan import place_experts
from sgl_engram.model_executor.host_cache_memory import host_cache_bytes, plan_host_cache
from sgl_engram.model_executor.image_encodings import CACHED_IMAGE_ROWS
from sgl_engram.model_executor.stage_graphs import stage_buckets
from sgl_engram.model_loader.checkpoint import LOADING_BYTES
from sgl_engram.model_loader.loader import WeightBytes
from sgl_engram.models.registry import FAMILIES
from sgl_kernel_ext.host.staging import BUFFER_BYTES

SCORED_ROWS_AT_ONCE = 256  # prompt rows whose logits exist together
MAX_SPECULATING = 64  # a larger batch fills the device without drafts

_DEFAULT_SLOTS = {"cuda": 256, "cpu": 32}
_LOGIT_COPIES = 4  # that sampling or scoring holds at once
_FRAGMENTATION = 1.25  # what the allocator reserves, over what is in use
# Graphs, library workspaces, the host cache's copy buffers, and the reference ops' tiles.
_RUNTIME_BYTES = {"cuda": 9 << 28, "cpu": 1 << 29}
_RUNTIME_GRAPH_ROWS = 512  # the stage graphs that those cover
_GRAPH_SHARE = 0.1  # for larger ones, of the memory that is left
_WINDOW_SHARE = 0.1  # of the memory that is left for caches
_WINDOWS_PER_SLOT = 4
_CPU_CACHE_SHARE = 0.5  # of what is left, since other programs share a host
_RANK_HOST_BYTES = 1 << 30  # by which a GPU rank's process grows: libraries, kernels, the radix tree


@dataclass(frozen=True)
class MemoryPlan:
    sizes: PoolSizes
    chunk: int  # the most prompt rows in one step
    device_bytes: dict[str, int]  # of each rank, by use
    host_bytes: dict[str, int]  # of each machine, by use
    tables: Placement | None = None  # None if the model has none
    host_cache: HostSizes = HostSizes()
    stage_buckets: tuple[int, ...] = ()
    experts: ExpertPlacement | None = None  # None if they are resident

    def __str__(self) -> str:
        tokens = self.sizes.pages * self.sizes.page_size
        uses = f"{_listed(self.device_bytes)}; on the host, {_listed(self.host_bytes)}"
        on_host = f" ({self.host_cache.pages * self.sizes.page_size} on the host)" if self.host_cache.pages else ""
        return f"{tokens} tokens{on_host}, {self.sizes.slots} requests: {uses}"


def plan_memory(
    args: ServerArgs,
    config: ModelConfig,
    spec: StateSpec,
    weights: WeightBytes,
    dtype: torch.dtype,
    device: str,
    available: AvailableMemory,
) -> MemoryPlan:
    family, page_size, context = FAMILIES[type(config.family)], config.page_size, config.context_len
    slots = args.max_running_requests or _DEFAULT_SLOTS[device]
    longest = min(context, args.max_total_tokens or context)
    chunk = min(args.chunked_prefill_size if args.chunked_prefill_size > 0 else longest, slots * longest)
    chunk = min(chunk, args.max_prefill_tokens or chunk)
    chunk = max(chunk // args.attn_dp_size, 1)  # the experts see every group's rows at once
    drawn = slots + min(slots, MAX_SPECULATING) * config.drafts  # prompts can end beside the verify blocks
    rows = max(chunk, max_mixed_rows(chunk, args.mixed_prefill_size) + drawn)
    scratch = _scratch_bytes(config, rows * args.attn_dp_size, drawn, longest, dtype) + _RUNTIME_BYTES[device]
    per_slot = spec.slot_bytes(page_size) + 4 * (config.vocab_size + -(-longest // page_size))
    per_slot += 4 * (longest + 1) * spec.keeps_tokens
    uses = {
        "weights": weights.resident + family.rope_bytes(config.family, longest),
        "tables": -(-weights.tables // args.tp_size) if args.table_placement == "gpu" else 0,
        "requests": (slots + 1) * per_slot,
        "image encodings": CACHED_IMAGE_ROWS * config.family.hidden_size * dtype.itemsize if config.vision else 0,
    }
    on_host = _host_uses(args, config, weights.tables, device)
    if experts := place_experts(args, weights.experts):
        uses["weights"] -= experts.sizes.count * experts.sizes.slot_bytes
        uses["expert cache"] = experts.gpu_experts * experts.sizes.slot_bytes
        on_host["experts"] = experts.host_experts * experts.sizes.slot_bytes * args.layout(0).machine.count
    _check_host(on_host, available)

    free = available.free - (sum(on_host.values()) // args.layout(0).machine.count if device == "cpu" else 0)
    page_bytes = max(spec.page_bytes(page_size), 1)
    wanted = -(-(args.max_total_tokens or 0) // page_size)
    spare = free - scratch - sum(uses.values()) - wanted * page_bytes
    buckets, graph_bytes = _plan_stage_graphs(args, config, rows, dtype, spare) if device == "cuda" else ((), 0)
    scratch += graph_bytes
    room = free - scratch - sum(uses.values())
    if args.mem_fraction_static:
        room = min(room, int(args.mem_fraction_static * available.total) - sum(uses.values()))
    elif device == "cpu" and not args.max_total_tokens:
        room = int(_CPU_CACHE_SHARE * room)
    windows = args.max_stored_windows
    if windows is None:
        spare = max(min(int(_WINDOW_SHARE * room), room - (wanted + 1) * page_bytes), 0)
        windows = min(_WINDOWS_PER_SLOT * slots, spare // max(spec.stored_window_bytes, 1))
    windows *= args.stores_windows and spec.stored_window_bytes > 0
    fitting = (room - windows * spec.stored_window_bytes) // page_bytes - 1
    pages = wanted or max(1, min(fitting, slots * -(-context // page_size)))

    uses |= {"KV": (pages + 1) * page_bytes, "stored windows": windows * spec.stored_window_bytes, "scratch": scratch}
    if pages > fitting:
        raise _device_refusal(args, uses, device, dtype, free, available.total)
    sizes = PoolSizes(page_size, pages, slots, windows, context)
    routing = args.enable_return_routed_experts * page_size * config.num_layers * config.experts_per_token * 2
    routing *= args.layout(0).machine.count  # each rank keeps its own
    on_host |= {"routing": pages * routing} if routing else {}
    _check_host(on_host, available)
    host_cache = plan_host_cache(
        args, spec, sizes, device, _spare_host(args, on_host, uses, device, available), routing
    )
    if host_cache.pages:
        on_host["prefix cache"] = host_cache_bytes(args, spec, host_cache, page_size) + host_cache.pages * routing
        _check_host(on_host, available)
    tables = args.table_placement if weights.tables else None
    return MemoryPlan(sizes, chunk, uses, on_host, tables, host_cache, buckets, experts)


def _plan_stage_graphs(
    args: ServerArgs, config: ModelConfig, rows: int, dtype: torch.dtype, spare: int
) -> tuple[tuple[int, ...], int]:
    """Their buckets and bytes. Graphs keep their activations, so the largest are left out when memory is short."""
    if args.disable_cuda_graph or args.disable_prefill_cuda_graph:
        return (), 0
    # Over many rows, where they are the largest use, and with no context, since index scores are made outside graphs.
    each_row = FAMILIES[type(config.family)].scratch_bytes(config.family, 8192, 0, dtype.itemsize) // 8192
    each_row *= args.attn_dp_size
    affordable = _RUNTIME_GRAPH_ROWS + int(_GRAPH_SHARE * max(spare, 0)) // each_row
    buckets = tuple(size for size in stage_buckets(rows, args.layout(0).attention.count) if size <= affordable)
    return buckets, max(buckets[-1] - _RUNTIME_GRAPH_ROWS, 0) * each_row


def _spare_host(
    args: ServerArgs, on_host: dict[str, int], on_device: dict[str, int], device: str, available: AvailableMemory
) -> int | None:
    if available.host is None:
        return None
    ranks = sum(on_device.values()) * args.layout(0).machine.count if device == "cpu" else 0
    return max(available.host - sum(on_host.values()) - ranks, 0)


def _scratch_bytes(config: ModelConfig, rows: int, drawn: int, longest: int, dtype: torch.dtype) -> int:
    """A sum over ranks needs nothing more: its three copies of the rows come after a sublayer has freed its own."""
    activations = FAMILIES[type(config.family)].scratch_bytes(config.family, rows, longest, dtype.itemsize)
    scored = max(drawn, SCORED_ROWS_AT_ONCE)
    return int(_FRAGMENTATION * max(activations, _LOGIT_COPIES * scored * config.vocab_size * 4))


def _host_uses(args: ServerArgs, config: ModelConfig, tables: int, device: str) -> dict[str, int]:
    """Tables are mapped to the nearest huge page, never through an allocator that rounds further."""
    placement, each_rank = args.table_placement, LOADING_BYTES
    if device == "cuda":
        staged = 0 if placement == "gpu" else config.family.tables
        each_rank += _RANK_HOST_BYTES + staged * BUFFER_BYTES
    held = {"shared": tables, "per_rank": -(-tables // args.nnodes)}.get(placement, 0)
    return {"tables": held, "buffers": each_rank * args.layout(0).machine.count}


def _check_host(uses: dict[str, int], available: AvailableMemory) -> None:
    if available.host is None or sum(uses.values()) <= available.host:
        return
    remedies = ["Free some memory or raise the container's limit"]
    if uses["tables"]:
        remedies.append("""leave the tables in the checkpoint with --engram-config '{"placement": "disk"}'""")
    if "prefix cache" in uses:
        remedies.append("lower --hicache-size or --hicache-ratio")
    elif "routing" in uses:
        remedies.append("lower --max-total-tokens")
    raise StartupError(
        f"The model needs {show_bytes(sum(uses.values()))} of host memory ({_listed(uses)}), but the machine has "
        f"{show_bytes(available.host)} to give. {', or '.join(remedies)}."
    )


def _device_refusal(
    args: ServerArgs, uses: dict[str, int], device: str, dtype: torch.dtype, free: int, total: int
) -> StartupError:
    need, fraction = sum(uses.values()), args.mem_fraction_static
    if fraction and need <= free:
        return StartupError(
            f"Each rank needs {show_bytes(need)} ({_listed(uses)}), but --mem-fraction-static {fraction} allows "
            f"{show_bytes(int(fraction * total))} besides scratch. Raise --mem-fraction-static, or leave it out."
        )
    owner, remedies = ("GPU", ["Raise --tp-size"]) if device == "cuda" else ("host", ["Free some memory"])
    if dtype == torch.float32:
        remedies.append("use --dtype bfloat16")
    if uses["tables"]:
        elsewhere = "cpu" if device == "cuda" else "disk"
        remedies.append(f"""move the tables with --engram-config '{{"placement": "{elsewhere}"}}'""")
    if uses["weights"] + uses["tables"] < free:
        remedies.append(
            "lower --max-total-tokens, --max-running-requests, --max-stored-windows or --chunked-prefill-size"
        )
    return StartupError(
        f"Each rank needs {show_bytes(need)} ({_listed(uses)}), but its {owner} has "
        f"{show_bytes(free)} to give. {', or '.join(remedies)}."
    )


def _listed(uses: dict[str, int]) -> str:
    return ", ".join(f"{use} {show_bytes(count)}" for use, count in uses.items() if count)
