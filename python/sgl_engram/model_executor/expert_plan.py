"""How many experts the device and the host keep, when they are cached."""

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.expert_placement import ExpertSizes
from sgl_engram.configs.server_args import ServerArgs

_STAGED_LAYERS = 3  # whose worth of slots a long prompt empties: two layers of experts, and its activations


def caching_choices(args: ServerArgs, sizes: ExpertSizes) -> tuple[bool, ...]:
    """Whether the experts are cached, in each placement that the flags allow."""
    if not sizes.count and (args.asks_for_expert_cache or args.enable_paged_experts):
        raise StartupError(
            "Only FP4 experts can be cached, and this model has none. "
            "Leave out --expert-config and the flags for paged experts."
        )
    if args.asks_for_expert_cache:
        return (True,)
    return (False, True) if sizes.count and args.experts.placement == "auto" else (False,)


def asked_gpu_experts(args: ServerArgs, sizes: ExpertSizes, layers: int) -> int | None:
    if per_layer := args.paged_experts_num_resident:
        flag, count, least = "--paged-experts-num-resident", per_layer * layers, -(-sizes.min_slots // layers)
    elif args.experts.gpu_experts:
        flag, count, least = "gpu_experts in --expert-config", args.experts.gpu_experts, sizes.min_slots
    else:
        return None
    if count < sizes.min_slots:
        raise StartupError(f"{flag} must be at least {least}, since one step may route to every expert of a layer.")
    return min(count, sizes.count)


def asked_host_experts(args: ServerArgs, sizes: ExpertSizes) -> int | None:
    count = args.experts.host_experts
    if (gibibytes := args.paged_experts_host_memory_gb) is not None:
        count = int(gibibytes * 2**30) // (sizes.slot_bytes * args.layout(0).machine.count)
    elif count is None and args.experts.placement == "disk":
        count = 0
    if cause := why_not_from_disk(args):
        if count is not None and count < sizes.count:
            raise StartupError(
                f"The host would keep {count} of each rank's {sizes.count} experts, "
                f"and the rest cannot be read from the checkpoint {cause}."
            )
        return sizes.count
    return None if count is None else min(count, sizes.count)


def why_not_from_disk(args: ServerArgs) -> str | None:
    causes = {
        "with --load-format dummy, which has none": args.load_format == "dummy",
        'with --expert-config {"placement": "cpu"}': args.experts.placement == "cpu",
        "with --no-paged-experts-enable-disk": args.paged_experts_enable_disk is False,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def useful_host_experts(sizes: ExpertSizes, gpu_experts: int, fitting: int) -> int:
    """A host that cannot keep them all keeps those that have no slot, and has a use for about half of the others."""
    if fitting >= sizes.count:
        return sizes.count
    spare = max(gpu_experts // 2, _STAGED_LAYERS * sizes.per_layer)
    return max(min(fitting, sizes.count - gpu_experts + spare), 0)
