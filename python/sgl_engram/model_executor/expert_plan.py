"""How many experts the device and the host keep."""

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.expert_placement import ExpertPlacement, ExpertSizes
from sgl_engram.configs.server_args import ServerArgs


def place_experts(args: ServerArgs, sizes: ExpertSizes) -> ExpertPlacement | None:
    asked = args.experts
    if asked.placement in ("auto", "gpu") and asked.gpu_experts is None and asked.host_experts is None:
        return None
    slots = min(asked.gpu_experts or sizes.min_slots, sizes.count)
    if slots < sizes.min_slots:
        raise StartupError(f"--expert-config: gpu_experts must be at least {sizes.min_slots}, not {slots}.")
    on_host = sizes.count * (asked.placement != "disk") if asked.host_experts is None else asked.host_experts
    return ExpertPlacement(sizes, slots, min(on_host, sizes.count))
