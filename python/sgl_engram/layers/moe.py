"""Routed FP4 experts beside one shared FP8 expert."""

from dataclasses import dataclass

from torch import Tensor

from sgl_engram.layers.experts import Dispatch, ExpertsSpec, ResidentExperts
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.reference.moe import Router


@dataclass(frozen=True, kw_only=True)
class MoeSizes:
    hidden: int
    inner: int
    experts: int
    top_k: int
    routed_scale: float
    swiglu_limit: float


class MixtureOfExperts:
    def __init__(self, sizes: MoeSizes, weights: Weights) -> None:
        self._ops, self._parallel, self._limit = weights.ops, weights.parallel, sizes.swiglu_limit
        count, hidden, inner, layout = sizes.experts, sizes.hidden, sizes.inner, weights.parallel.layout
        self._router = Router(
            weights.matrix(["gate"], count, hidden),
            weights.float32("gate.bias", "offset", count),
            weights.float32("gate.bias_vl", "offset", count),
            sizes.top_k,
            sizes.routed_scale,
        )
        own, routed, shared = layout.experts.of(count), weights / "experts", weights / "shared_experts"
        up = routed.expert_spec(["w1", "w3"], own, inner, hidden, rows=layout.expert_width)
        down = routed.expert_spec(["w2"], own, hidden, inner, columns=layout.expert_width)
        self._experts = ResidentExperts(ExpertsSpec(up, down, own, count, self._limit), weights)
        self._shared_up = shared.fp8({"w1": inner, "w3": inner}, hidden, rows=layout.world)
        self._shared_down = shared.fp8({"w2": hidden}, inner, columns=layout.world)

    def __call__(self, x: Tensor, in_image: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """[rows, hidden] -> the same, and the chosen experts, [rows, top_k]."""
        dispatch = Dispatch(x, self._parallel, step.common_rows)
        shared = step.streams.fork(lambda: self._shared(dispatch.x))
        chosen, weights = self._ops.route(x, self._router, in_image)
        return dispatch.combine(self._experts(dispatch.routed(chosen, weights), shared)), chosen

    def _shared(self, x: Tensor) -> Tensor:
        return self._ops.linear(self._ops.swiglu(self._ops.linear(x, self._shared_up), self._limit), self._shared_down)
