"""Routed FP4 experts beside one shared FP8 expert."""

from torch import Tensor

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.reference.moe import NO_EXPERT, Router


class MixtureOfExperts:
    def __init__(self, config: DeepseekV41Config, weights: Weights) -> None:
        self._ops, self._limit = weights.ops, config.swiglu_limit
        count, hidden, inner = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        self._router = Router(
            weights.matrix(["gate"], count, hidden),
            weights.float32("gate.bias", "offset", count),
            weights.float32("gate.bias_vl", "offset", count),
            config.num_experts_per_tok,
            config.routed_scaling_factor,
        )
        self._parallel, layout = weights.parallel, weights.parallel.layout
        self._own = layout.experts.of(count)
        routed, shared = weights / "experts", weights / "shared_experts"
        self._up = routed.experts(["w1", "w3"], self._own, inner, hidden, rows=layout.expert_width)
        self._down = routed.experts(["w2"], self._own, hidden, inner, columns=layout.expert_width)
        self._shared_up = shared.fp8({"w1": inner, "w3": inner}, hidden, rows=layout.world)
        self._shared_down = shared.fp8({"w2": hidden}, inner, columns=layout.world)

    def __call__(self, x: Tensor, in_image: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """[rows, hidden] -> the same, and the chosen experts, [rows, experts per token]."""
        ops, parallel, common = self._ops, self._parallel, step.common_rows
        pooled = parallel.dp_gather(x, common)
        shared = step.streams.fork(lambda: self._shared(pooled))
        chosen, shares = ops.route(x, self._router, in_image)
        choices, shares = parallel.dp_gather(chosen, common, filler=NO_EXPERT), parallel.dp_gather(shares, common)
        routed = ops.experts(
            pooled, choices, shares, self._up, self._down, self._limit, self._own.start, len(self._router.gate)
        )
        return parallel.dp_reduce_scatter(ops.sum_experts(routed, choices, self._own, shared()), len(x)), chosen

    def _shared(self, x: Tensor) -> Tensor:
        return self._ops.linear(self._ops.swiglu(self._ops.linear(x, self._shared_up), self._limit), self._shared_down)
