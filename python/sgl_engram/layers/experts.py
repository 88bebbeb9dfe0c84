"""Routed experts: how rows reach the ranks that hold them, and where a rank keeps its own."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.weights import ExpertStore, PackedSpec, Weights
from sgl_kernel_ext.reference.moe import NO_EXPERT, ExpertOutputs


class RoutedRows(NamedTuple):
    x: Tensor  # [rows, hidden]
    chosen: Tensor  # int32 [rows, top_k]; `NO_EXPERT` in padding rows
    weights: Tensor  # float32 [rows, top_k]


class Dispatch:
    """One layer's exchange of rows: every rank gets the rows of all DP groups, and each group gets its sums back.

    The activations are gathered at once, so that a shared expert can start on `x` while the router runs.
    """

    def __init__(self, x: Tensor, parallel: Parallel, common_rows: int) -> None:
        self._parallel, self._own_rows, self._common_rows = parallel, len(x), common_rows
        self.x = parallel.dp_gather(x, common_rows)

    def routed(self, chosen: Tensor, weights: Tensor) -> RoutedRows:
        """From the routing of this group's rows."""
        gather, rows = self._parallel.dp_gather, self._common_rows
        return RoutedRows(self.x, gather(chosen, rows, filler=NO_EXPERT), gather(weights, rows))

    def combine(self, partial: Tensor) -> Tensor:
        """This rank's partial sums for the rows of `x` -> the full sums for this group's rows."""
        return self._parallel.dp_reduce_scatter(partial, self._own_rows)


class ExpertsSpec(NamedTuple):
    """A rank's FP4 experts of one layer, as the checkpoint stores them."""

    up: PackedSpec
    down: PackedSpec
    own: range
    total: int
    swiglu_limit: float


class ResidentExperts:
    """Keeps all of a rank's experts in device memory."""

    def __init__(self, spec: ExpertsSpec, weights: Weights) -> None:
        self._ops, self._spec = weights.ops, spec
        self._up = weights.load_packed(spec.up, self._ops.prepare_experts)
        self._down = weights.load_packed(spec.down, self._ops.prepare_experts)

    def __call__(self, rows: RoutedRows, shared: Callable[[], Tensor]) -> ExpertOutputs:
        """`shared` waits for the shared expert's output."""
        ops, spec = self._ops, self._spec
        outputs = ops.experts(*rows, self._up, self._down, spec.swiglu_limit, spec.own.start, spec.total)
        return ExpertOutputs(outputs, rows.chosen, spec.own, shared())


class CachedExperts:
    """The same results, from a cache that fetches what the rows have chosen."""

    def __init__(self, spec: ExpertsSpec, weights: Weights, cache: ExpertStore) -> None:
        self._ops, self._spec, self._fetch = weights.ops, spec, cache.fetcher(spec.up, spec.own)

    def __call__(self, rows: RoutedRows, shared: Callable[[], Tensor]) -> ExpertOutputs:
        ops, spec, (up, down, places, arrivals) = self._ops, self._spec, self._fetch(rows.chosen)
        outputs = ops.experts(*rows, up, down, spec.swiglu_limit, spec.own.start, spec.total, places, arrivals)
        return ExpertOutputs(outputs, rows.chosen, spec.own, shared())


def load_experts(spec: ExpertsSpec, weights: Weights) -> ResidentExperts | CachedExperts:
    cache = weights.loaded.expert_cache
    return CachedExperts(spec, weights, cache) if cache else ResidentExperts(spec, weights)
