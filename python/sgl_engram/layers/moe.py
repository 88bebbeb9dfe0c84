"""Routed FP4 experts beside one shared FP8 expert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_engram.layers.experts import Dispatch, ExpertsSpec, load_experts
from sgl_engram.layers.partial_sum import PartialSum
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.reference.moe import HashRouter, Padding, Router


@dataclass(frozen=True, kw_only=True)
class MoeSizes:
    hidden: int
    inner: int
    experts: int
    top_k: int
    routed_scale: float
    swiglu_limit: float
    image_bias: bool  # whether rows in images have a routing bias of their own
    hashed_tokens: int = 0  # the vocabulary's size, if a token's id alone chooses its experts


class MixtureOfExperts:
    def __init__(self, sizes: MoeSizes, weights: Weights) -> None:
        self._ops, self._parallel, self._limit = weights.ops, weights.parallel, sizes.swiglu_limit
        count, hidden, inner, layout = sizes.experts, sizes.hidden, sizes.inner, weights.parallel.layout
        self._router = _load_router(sizes, weights)
        own, routed, shared = layout.experts.of(count), weights / "experts", weights / "shared_experts"
        up = routed.expert_spec(["w1", "w3"], own, inner, hidden, rows=layout.expert_width)
        down = routed.expert_spec(["w2"], own, hidden, inner, columns=layout.expert_width)
        self._experts = load_experts(ExpertsSpec(up, down, own, count, self._limit), weights)
        share = layout.shared_expert(inner // weights.block)
        self._adds_shared = layout.rank % (layout.tp_size // share.count) == 0  # the first of those that hold it
        self._shared_up = shared.fp8({"w1": inner, "w3": inner}, hidden, rows=share)
        self._shared_down = shared.fp8({"w2": hidden}, inner, columns=share)

    def __call__(self, x: Tensor, in_image: Tensor, ids: Tensor | None, step: Step) -> tuple[PartialSum, Tensor]:
        """This rank's rows of x -> those of the output, and every row's chosen experts, [rows, top_k]."""
        division, world = step.division, self._parallel.world
        dispatch = Dispatch(division.gather(x), self._parallel, step.common_rows)
        shared = step.streams.fork(lambda: self._shared(dispatch.x))
        chosen, weights = map(division.gather, self._route(x, in_image, ids, step))
        outputs = self._experts(dispatch.routed(chosen, weights), shared)
        if division.share:
            return PartialSum(division.reduce_scatter(self._ops.sum_experts(*outputs), world)), chosen
        if self._parallel.layout.dp_size > 1:
            return PartialSum(dispatch.combine(self._ops.sum_experts(*outputs))), chosen
        return PartialSum(outputs, world), chosen

    def _route(self, x: Tensor, in_image: Tensor, ids: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
        own = step.division.own
        padding = Padding(own(step.rows.slots), step.pools.padding_slot)
        if isinstance(self._router, Router):
            return self._ops.route(x, self._router, own(in_image), padding)
        assert ids is not None
        return self._ops.hash_route(x, self._router, own(ids), padding)

    def _shared(self, x: Tensor) -> Tensor:
        if not self._adds_shared:
            return torch.zeros_like(x)
        return self._ops.linear(self._ops.swiglu(self._ops.linear(x, self._shared_up), self._limit), self._shared_down)


def _load_router(sizes: MoeSizes, weights: Weights) -> Router | HashRouter:
    gate = weights.matrix(["gate"], sizes.experts, sizes.hidden)
    if sizes.hashed_tokens:
        table = weights.expert_ids("gate.tid2eid", sizes.experts, sizes.hashed_tokens, sizes.top_k)
        return HashRouter(gate, table, sizes.routed_scale)
    bias = weights.float32("gate.bias", "offset", sizes.experts)
    image_bias = weights.float32("gate.bias_vl", "offset", sizes.experts) if sizes.image_bias else bias
    return Router(gate, bias, image_bias, sizes.top_k, sizes.routed_scale)
