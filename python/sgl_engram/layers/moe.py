"""Routed FP4 experts beside one shared FP8 expert."""

from torch import Tensor

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.reference.moe import Router
from sgl_kernel_ext.streams import Lanes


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
        routed, shared = weights / "experts", weights / "shared_experts"
        self._up = routed.experts(["w1", "w3"], count, inner, hidden)
        self._down = routed.experts(["w2"], count, hidden, inner)
        self._shared_up = shared.fp8({"w1": inner, "w3": inner}, hidden)
        self._shared_down = shared.fp8({"w2": hidden}, inner)

    def __call__(self, x: Tensor, in_image: Tensor, lanes: Lanes) -> tuple[Tensor, Tensor]:
        """[rows, hidden] -> the same, and the chosen experts, [rows, experts per token]."""
        ops = self._ops
        shared = lanes.fork(
            lambda: ops.linear(ops.swiglu(ops.linear(x, self._shared_up), self._limit), self._shared_down)
        )
        chosen, shares = ops.route(x, self._router, in_image)
        routed = ops.experts(x, chosen, shares, self._up, self._down, self._limit)
        return ops.sum_experts(routed, shared()), chosen
