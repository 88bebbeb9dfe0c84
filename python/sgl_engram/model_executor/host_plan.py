"""Dividing a machine's host memory, for one placement of tables and experts."""

from dataclasses import dataclass

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.table_placement import Placement
from sgl_engram.configs.units import show_bytes, show_uses
from sgl_engram.mem_cache.host_pools import HostSizes
from sgl_engram.model_executor.device_plan import DevicePlan, PlanInputs
from sgl_engram.model_executor.expert_plan import asked_host_experts, useful_host_experts, why_not_from_disk
from sgl_engram.model_executor.host_cache_memory import host_cache_bytes, plan_host_cache
from sgl_engram.model_loader.checkpoint import LOADING_BYTES
from sgl_kernel_ext.host.staging import BUFFER_BYTES

_RANK_HOST_BYTES = 1 << 30  # by which a GPU rank's process grows: libraries, kernels, the radix tree
# What the plan leaves free when it fills the host by its own choice: for the front process, and the page cache.
_HEADROOM_SHARE, _MAX_HEADROOM = 0.1, 16 << 30
_PREFIX_CACHE_SHARE = 0.2  # of the spare memory that the prefix cache is sized from, if not all experts fit


@dataclass(frozen=True)
class HostPlan:
    uses: dict[str, int]
    prefix_cache: HostSizes
    host_experts: int


def fixed_host_uses(inputs: PlanInputs, tables: Placement | None, cached: bool) -> dict[str, int]:
    """Those that are not sized to fit. Tables are mapped to the nearest huge page, and no allocator rounds further."""
    args, size, each_rank = inputs.args, inputs.weights.tables, LOADING_BYTES
    if inputs.device == "cuda":
        each_rank += _RANK_HOST_BYTES + (tables not in (None, "gpu")) * inputs.config.family.tables * BUFFER_BYTES
    held = size if tables == "shared" else -(-size // args.nnodes) if tables == "per_rank" else 0
    uses = {"tables": held, "buffers": each_rank * inputs.ranks}
    if cached:
        uses["experts"] = _expert_bytes(inputs, asked_host_experts(args, inputs.weights.experts) or 0)
    _check(inputs, uses | {"headroom": _headroom(inputs) if held and not args.table_placement else 0})
    return uses


def plan_host(inputs: PlanInputs, fixed: dict[str, int], device: DevicePlan) -> HostPlan:
    """Experts come before the prefix cache if they all fit, and otherwise after it."""
    args, config, sizes = inputs.args, inputs.config, inputs.weights.experts
    routing = args.enable_return_routed_experts * config.page_size * config.num_layers * config.experts_per_token * 2
    routing *= inputs.ranks  # each rank keeps its own
    uses = fixed | {"routing": device.sizes.pages * routing}
    _check(inputs, uses)

    def spare() -> int | None:
        ranks = sum(device.uses.values()) * inputs.ranks if inputs.device == "cpu" else 0
        return None if inputs.available.host is None else max(inputs.available.host - sum(uses.values()) - ranks, 0)

    def prefix_cache(within: int | None) -> tuple[HostSizes, int]:
        cache = plan_host_cache(args, inputs.spec, device.sizes, inputs.device, within, routing)
        size = host_cache_bytes(args, inputs.spec, cache, config.page_size) if cache.pages else 0
        return cache, size + cache.pages * routing

    host_experts, within = asked_host_experts(args, sizes) if device.gpu_experts else 0, spare()
    if host_experts is None:
        host_experts = sizes.count
        if within is not None:
            room, each = within - _headroom(inputs), sizes.slot_bytes * inputs.ranks
            if args.hicache_size or args.hicache_ratio or room // each < sizes.count:
                room -= prefix_cache(int(_PREFIX_CACHE_SHARE * within))[1]
            host_experts = useful_host_experts(sizes, device.gpu_experts, room // each)
        uses["experts"] = _expert_bytes(inputs, host_experts)
    cache, uses["prefix cache"] = prefix_cache(spare())
    _check(inputs, uses)
    return HostPlan(uses, cache, host_experts)


def _expert_bytes(inputs: PlanInputs, host_experts: int) -> int:
    return inputs.experts(inputs.weights.experts.min_slots, host_experts).host_bytes * inputs.ranks


def _headroom(inputs: PlanInputs) -> int:
    return min(int(_HEADROOM_SHARE * (inputs.available.host or 0)), _MAX_HEADROOM)


def _check(inputs: PlanInputs, uses: dict[str, int]) -> None:
    args, free = inputs.args, inputs.available.host
    if free is None or sum(uses.values()) <= free:
        return
    remedies = ["Free some memory or raise the container's limit"]
    if uses["tables"] and args.load_format != "dummy":
        remedies.append("""leave the tables in the checkpoint with --engram-config '{"placement": "disk"}'""")
    if uses.get("prefix cache"):
        remedies.append("lower --hicache-size or --hicache-ratio")
    elif uses.get("routing"):
        remedies.append("lower --max-total-tokens")
    cause = uses.get("experts") and why_not_from_disk(args)
    if not cause and (args.experts.host_experts or args.paged_experts_host_memory_gb):
        remedies.append("leave the number of experts in host memory to the plan")
    raise StartupError(
        f"The model needs {show_bytes(sum(uses.values()))} of host memory ({show_uses(uses)}), but the machine has "
        f"{show_bytes(free)} to give. {', or '.join(remedies)}."
        + (f" No expert can be left in the checkpoint {cause}." if cause else "")
    )
