"""Dividing a rank's device memory, for one placement of tables and experts."""

from dataclasses import dataclass

import torch

from sgl_engram.batch.schedule_batch import max_mixed_rows
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.expert_placement import ExpertPlacement
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import MIXED_PREFILL_SIZE, ServerArgs
from sgl_engram.configs.state import StateSpec
from sgl_engram.configs.table_placement import Placement
from sgl_engram.configs.units import show_bytes, show_uses
from sgl_engram.mem_cache.state_pools import PoolSizes
from sgl_engram.model_executor.available_memory import AvailableMemory
from sgl_engram.model_executor.expert_plan import asked_gpu_experts
from sgl_engram.model_executor.image_encodings import CACHED_IMAGE_ROWS
from sgl_engram.model_executor.stage_graphs import stage_buckets
from sgl_engram.model_loader.loader import WeightBytes
from sgl_engram.models.registry import FAMILIES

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

# With less than this share of the experts on the device, steps are bound by the link. Each further row then brings its
# own misses, so that a larger batch gains nothing, and nor does a graph for a long step.
_LINK_BOUND_SHARE, _LINK_BOUND_SLOTS = 0.75, 32
# With less than this share, the scratch of a whole default chunk would take the place of too many slots.
_CRAMPED_SHARE, _CRAMPED_CHUNK = 0.15, 4096
# Beside cached experts, the KV pool holds one whole context or this much for each request, within a share of the room.
_TOKENS_PER_SLOT, _MAX_KV_SHARE = 1 << 14, 0.15


@dataclass(frozen=True)
class PlanInputs:
    args: ServerArgs
    config: ModelConfig
    spec: StateSpec
    weights: WeightBytes
    dtype: torch.dtype
    device: str
    available: AvailableMemory

    @property
    def ranks(self) -> int:
        """On one machine."""
        return self.args.layout(0).machine.count

    @property
    def page_bytes(self) -> int:
        return max(self.spec.page_bytes(self.config.page_size), 1)

    def experts(self, gpu_experts: int, host_experts: int) -> ExpertPlacement:
        rates = self.available.link_rate, self.available.disk_rate / self.ranks
        return ExpertPlacement(self.weights.experts, gpu_experts, host_experts, *rates)


@dataclass(frozen=True)
class DevicePlan:
    sizes: PoolSizes
    chunk: int
    max_rows: int
    uses: dict[str, int]
    stage_buckets: tuple[int, ...]
    gpu_experts: int  # 0 if they are resident


def plan_device(inputs: PlanInputs, tables: Placement | None, cached: bool, free: int) -> DevicePlan:
    """What is left goes to the cache of experts, if there is one and its size is open, and otherwise to the KV pool."""
    args, config, spec, experts = inputs.args, inputs.config, inputs.spec, inputs.weights.experts
    page_size, page_bytes, context = config.page_size, inputs.page_bytes, config.context_len
    longest = min(context, args.max_total_tokens or context)
    wanted = -(-(args.max_total_tokens or 0) // page_size)
    weights = inputs.weights.resident - cached * experts.count * experts.slot_bytes
    uses = {
        "weights": weights + FAMILIES[type(config.family)].rope_bytes(config.family, longest),
        "tables": -(-inputs.weights.tables // args.tp_size) if tables == "gpu" else 0,
    }
    asked, gpu_experts, link_bound, cramped = None, 0, False, False
    if cached:
        asked = asked_gpu_experts(args, experts, config.num_layers)
        taken = sum(uses.values()) + wanted * page_bytes
        allowed = min(free, int((args.mem_fraction_static or 1) * inputs.available.total))
        link_bound = (asked or (allowed - taken) // experts.slot_bytes) < _LINK_BOUND_SHARE * experts.count
        # Scratch lies outside --mem-fraction-static, so less of it would add no slot under that limit.
        cramped = not asked and (free - taken) // experts.slot_bytes < _CRAMPED_SHARE * experts.count
        gpu_experts = asked or experts.min_slots
        uses["expert cache"] = inputs.experts(gpu_experts, 0).gpu_bytes

    slots = args.max_running_requests or (_LINK_BOUND_SLOTS if link_bound else _DEFAULT_SLOTS[inputs.device])
    per_slot = spec.slot_bytes(page_size) + 4 * (config.vocab_size + -(-longest // page_size))
    uses["requests"] = (slots + 1) * (per_slot + 4 * (longest + 1) * spec.keeps_tokens)
    uses["image encodings"] = (
        bool(config.vision) * CACHED_IMAGE_ROWS * config.family.hidden_size * inputs.dtype.itemsize
    )
    chunk, rows, scratch = _plan_steps(inputs, slots, longest, cached, cramped)
    most = slots * -(-context // page_size)
    spare = 0 if link_bound else free - scratch - sum(uses.values()) - wanted * page_bytes
    buckets, graph_bytes = _plan_stage_graphs(inputs, rows, spare)
    scratch += graph_bytes

    room = free - scratch - sum(uses.values())
    if args.mem_fraction_static:
        room = min(room, int(args.mem_fraction_static * inputs.available.total) - sum(uses.values()))
    elif inputs.device == "cpu" and not args.max_total_tokens:
        room = int(_CPU_CACHE_SHARE * room)
    if cached and not asked:
        pages = min(most, -(-max(context, _TOKENS_PER_SLOT * slots) // page_size))
        pages = wanted or min(pages, int(_MAX_KV_SHARE * (room + uses["expert cache"])) // page_bytes)
        more = max(room - _with_windows(inputs, pages), 0) // experts.slot_bytes
        more = min(more, experts.count - gpu_experts)
        gpu_experts, room = gpu_experts + more, room - more * experts.slot_bytes
        uses["expert cache"] += more * experts.slot_bytes

    windows = _plan_windows(inputs, slots, room, wanted)
    fitting = (room - windows * spec.stored_window_bytes) // page_bytes - 1
    pages = wanted or max(1, min(fitting, most))
    uses |= {"KV": (pages + 1) * page_bytes, "stored windows": windows * spec.stored_window_bytes, "scratch": scratch}
    if pages > fitting:
        raise _refusal(inputs, uses, free)
    return DevicePlan(PoolSizes(page_size, pages, slots, windows, context), chunk, rows, uses, buckets, gpu_experts)


def _plan_steps(inputs: PlanInputs, slots: int, longest: int, cached: bool, cramped: bool) -> tuple[int, int, int]:
    """The most prompt rows in a step, the most rows of any kind, and the bytes of their scratch.

    A sum over ranks needs nothing more: its three copies of the rows come after a sublayer has freed its own.
    """
    args, config = inputs.args, inputs.config
    chunk = min(args.chunked_prefill_size if args.chunked_prefill_size > 0 else longest, slots * longest)
    chunk = min(chunk, args.max_prefill_tokens or chunk)
    if cramped and args.chunked_prefill_size == ServerArgs.chunked_prefill_size:
        chunk = min(chunk, _CRAMPED_CHUNK)
    chunk = max(chunk // args.attn_dp_size, 1)  # the experts see every group's rows at once
    drawn = slots + min(slots, MAX_SPECULATING) * config.drafts  # prompts can end beside the verify blocks
    mixed = chunk if cached else max_mixed_rows(chunk, args.mixed_prefill_size or MIXED_PREFILL_SIZE)
    rows = max(chunk, mixed + drawn)
    activations = _activation_bytes(inputs, rows * args.attn_dp_size, longest)
    logits = _LOGIT_COPIES * max(drawn, SCORED_ROWS_AT_ONCE) * config.vocab_size * 4
    return chunk, rows, int(_FRAGMENTATION * max(activations, logits)) + _RUNTIME_BYTES[inputs.device]


def _plan_stage_graphs(inputs: PlanInputs, rows: int, spare: int) -> tuple[tuple[int, ...], int]:
    """Their buckets and bytes. Graphs keep their activations, so the largest are left out when memory is short."""
    args = inputs.args
    if inputs.device != "cuda" or args.disable_cuda_graph or args.disable_prefill_cuda_graph:
        return (), 0
    # Over many rows, where they are the largest use, and with no context, since index scores are made outside graphs.
    each_row = _activation_bytes(inputs, 8192, 0) // 8192 * args.attn_dp_size
    affordable = _RUNTIME_GRAPH_ROWS + int(_GRAPH_SHARE * max(spare, 0)) // each_row
    buckets = tuple(size for size in stage_buckets(rows, args.layout(0).attention.count) if size <= affordable)
    return buckets, max(buckets[-1] - _RUNTIME_GRAPH_ROWS, 0) * each_row


def _activation_bytes(inputs: PlanInputs, rows: int, longest: int) -> int:
    family = inputs.config.family
    return FAMILIES[type(family)].scratch_bytes(family, rows, longest, inputs.dtype.itemsize)


def _with_windows(inputs: PlanInputs, pages: int) -> int:
    """The room in which a KV pool has that many pages."""
    pool, windows = (pages + 2) * inputs.page_bytes, inputs.args.max_stored_windows
    return int(pool / (1 - _WINDOW_SHARE)) if windows is None else pool + windows * inputs.spec.stored_window_bytes


def _plan_windows(inputs: PlanInputs, slots: int, room: int, wanted_pages: int) -> int:
    args, each = inputs.args, inputs.spec.stored_window_bytes
    if not (args.stores_windows and each):
        return 0
    if args.max_stored_windows is not None:
        return args.max_stored_windows
    spare = max(min(int(_WINDOW_SHARE * room), room - (wanted_pages + 1) * inputs.page_bytes), 0)
    return min(_WINDOWS_PER_SLOT * slots, spare // each)


def _refusal(inputs: PlanInputs, uses: dict[str, int], free: int) -> StartupError:
    args, need, fraction = inputs.args, sum(uses.values()), inputs.args.mem_fraction_static
    needs = f"Each rank needs {show_bytes(need)} ({show_uses(uses)})"
    if fraction and need <= free:
        allowed = show_bytes(int(fraction * inputs.available.total))
        return StartupError(
            f"{needs}, but --mem-fraction-static {fraction} allows {allowed} besides scratch. "
            "Raise --mem-fraction-static, or leave it out."
        )
    owner, remedies = ("GPU", ["Raise --tp-size"]) if inputs.device == "cuda" else ("host", ["Free some memory"])
    if inputs.dtype == torch.float32:
        remedies.append("use --dtype bfloat16")
    if uses["tables"] and (inputs.device == "cuda" or args.load_format != "dummy"):
        elsewhere = "cpu" if inputs.device == "cuda" else "disk"
        remedies.append(f"""move the tables with --engram-config '{{"placement": "{elsewhere}"}}'""")
    if args.experts.gpu_experts or args.paged_experts_num_resident:
        remedies.append("leave the number of cached experts to the plan")
    elif inputs.weights.experts.count and args.experts.placement == "gpu":
        remedies.append("""cache the experts with --expert-config '{"placement": "auto"}'""")
    if uses["weights"] + uses["tables"] + uses.get("expert cache", 0) < free:
        remedies.append(
            "lower --max-total-tokens, --max-running-requests, --max-stored-windows or --chunked-prefill-size"
        )
    return StartupError(f"{needs}, but its {owner} has {show_bytes(free)} to give. {', or '.join(remedies)}.")
