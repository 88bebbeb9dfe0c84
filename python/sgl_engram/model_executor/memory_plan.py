"""Choosing where tables and experts live, and dividing memory for that, before anything is loaded."""

from dataclasses import dataclass

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.expert_placement import ExpertPlacement
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import StateSpec
from sgl_engram.configs.table_placement import Placement
from sgl_engram.configs.units import show_uses
from sgl_engram.mem_cache.host_pools import HostSizes
from sgl_engram.mem_cache.state_pools import PoolSizes
from sgl_engram.model_executor.available_memory import AvailableMemory
from sgl_engram.model_executor.device_plan import PlanInputs, plan_device
from sgl_engram.model_executor.expected_speed import Speed, expect_speed
from sgl_engram.model_executor.expert_plan import caching_choices
from sgl_engram.model_executor.host_cache_memory import log_small_host_cache
from sgl_engram.model_executor.host_plan import fixed_host_uses, plan_host
from sgl_engram.model_loader.loader import WeightBytes

_AMPLE_TOKENS = 1 << 17  # a placement that leaves a smaller KV pool is the last resort


@dataclass(frozen=True)
class MemoryPlan:
    sizes: PoolSizes
    chunk: int  # the most prompt rows in one step
    max_rows: int  # that scratch is planned for, decodes included
    device_bytes: dict[str, int]  # of each rank, by use
    host_bytes: dict[str, int]  # of each machine, by use
    tables: Placement | None = None  # None if the model has none
    host_cache: HostSizes = HostSizes()
    stage_buckets: tuple[int, ...] = ()
    experts: ExpertPlacement | None = None  # None if they are resident
    speed: Speed = Speed()

    @property
    def tokens(self) -> int:
        """Of the KV pool."""
        return self.sizes.pages * self.sizes.page_size

    def __str__(self) -> str:
        uses = f"{show_uses(self.device_bytes)}; on the host, {show_uses(self.host_bytes)}"
        on_host = f" ({self.host_cache.pages * self.sizes.page_size} on the host)" if self.host_cache.pages else ""
        return f"{self.tokens} tokens{on_host}, {self.sizes.slots} requests: {uses}"

    def placements(self, device: str) -> list[str]:
        """Lines that give them, and on a GPU the speed to expect of a model whose experts can be cached."""
        lines, experts, speed = (
            [f"Engram tables: placement {self.tables}"] if self.tables else [],
            self.experts,
            self.speed,
        )
        if experts:
            disk = f", and {experts.on_disk} only in the checkpoint" if experts.on_disk else ""
            lines.append(
                f"Experts: of each rank's {experts.sizes.count}, {experts.gpu_experts} are cached on its device, "
                f"{experts.host_experts} are in host memory{disk}"
            )
        elif speed.experts:
            lines.append("Experts: placement gpu")
        if speed.experts and device == "cuda":
            lines.append(f"Expected speed: about {1 / speed.token_seconds:.0f} tokens a second for one stream")
        if experts and speed.absent and device == "cuda":
            disk = f" and {experts.disk_rate / 1e9:.3g} GB/s from disk" if experts.on_disk else ""
            lines.append(
                f"Expected copies: {speed.misses:.1f} misses a token, and {experts.sweep_seconds:.1f} s for a long "
                f"prompt, at {experts.link_rate / 1e9:.0f} GB/s from the host{disk}"
            )
        return lines


def plan_memory(
    args: ServerArgs,
    config: ModelConfig,
    spec: StateSpec,
    weights: WeightBytes,
    dtype: torch.dtype,
    device: str,
    available: AvailableMemory,
) -> MemoryPlan:
    """For the fastest placement that the flags allow and that fits. Failing any, the error is the most frugal one's."""
    inputs = PlanInputs(args, config, spec, weights, dtype, device, available)
    choices = [(tables, cached) for cached in caching_choices(args, weights.experts) for tables in _tables(inputs)]
    plans: list[MemoryPlan] = []
    for tables, cached in choices:
        try:
            plans.append(_plan(inputs, tables, cached))
        except StartupError:
            if (tables, cached) == choices[-1] and not plans:
                raise
        if plans and (tables, cached) == (choices[0][0], False):  # nothing is faster, whatever pool it leaves
            break
    ample = min(args.max_total_tokens or _AMPLE_TOKENS, config.context_len)
    plan = min(plans, key=lambda plan: (plan.tokens < ample, plan.speed.token_seconds))
    log_small_host_cache(args, spec, device, plan.sizes, plan.host_cache)
    return plan


def _tables(inputs: PlanInputs) -> list[Placement | None]:
    """The placements to try, from the fastest to the most frugal."""
    args = inputs.args
    if not inputs.weights.tables:
        return [None]
    if args.table_placement:
        return [args.table_placement]
    usable: dict[Placement, bool] = {
        "gpu": True,
        "shared": inputs.device == "cuda",
        "per_rank": inputs.device == "cuda" and args.nnodes > 1,
        "file": args.load_format != "dummy",
    }
    return [placement for placement in usable if usable[placement]]


def _plan(inputs: PlanInputs, tables: Placement | None, cached: bool) -> MemoryPlan:
    fixed = fixed_host_uses(inputs, tables, cached)
    free = inputs.available.free - (sum(fixed.values()) // inputs.ranks if inputs.device == "cpu" else 0)
    device = plan_device(inputs, tables, cached, free)
    host = plan_host(inputs, fixed, device)
    experts = inputs.experts(device.gpu_experts, host.host_experts) if cached else None
    speed = expect_speed(inputs.config, inputs.weights, inputs.args.ep_size, tables, experts)
    return MemoryPlan(
        device.sizes,
        device.chunk,
        device.max_rows,
        device.uses,
        host.uses,
        tables,
        host.prefix_cache,
        device.stage_buckets,
        experts,
        speed,
    )
