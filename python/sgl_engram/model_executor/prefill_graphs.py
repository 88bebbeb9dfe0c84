"""Breakable CUDA graphs for short prefills: one for each stage and row bucket.

Under a row plan every stage has its own row count, so each picks its own bucket. Stages meet in fixed buffers that
all buckets share, and rows are dropped between them. Whatever depends on the context's length is an eager break.
"""

import bisect
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_engram.batch.forward_batch import StageRows, padding_rows
from sgl_engram.batch.schedule_batch import ForwardMode
from sgl_engram.layers.step import Step
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.stages import map_carry, run_directly
from sgl_engram.models.base import Carry, Model, Stage, Tokens
from sgl_kernel_ext.graphs import BreakableGraph
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import Streams

# With more rows than these, the GPU needs longer for a stage than the host needs to launch it.
_BUCKETS = (16, *range(64, 513, 64))


def prefill_buckets(chunk: int) -> list[int]:
    return list(_BUCKETS[: bisect.bisect_left(_BUCKETS, chunk) + 1])


class PrefillGraphs:
    def __init__(self, model: Model, pools: StatePools, buckets: Sequence[int], pool: tuple[int, int]) -> None:
        self._buckets, self._pools = buckets, pools
        self._run_eagerly = run_directly(model, pools, ForwardMode.EXTEND, Streams(), above=buckets[-1])
        self._padding = padding_rows(pools.padding_slot, buckets[-1], pools.device)
        self._rows = {size: Rows(self._padding.table[:, :size].clone()) for size in buckets}
        self._loaded: dict[int, Rows] = {}  # which rows each bucket was last given
        self._buffers: dict[str, Tensor] = {}
        self._graphs: dict[tuple[int, int], tuple[BreakableGraph[int], Carry]] = {}
        for size in reversed(buckets):
            ids = torch.zeros(size, dtype=torch.int32, device=pools.device)
            carry = self._settle(Tokens(ids, ids.bool(), model.embed(ids)))
            for index, stage in enumerate(model.stages):
                # Running it compiles its kernels, and makes the buffers for its results outside the graphs' memory.
                following = self._settle(self._run_eagerly(index, carry, StageRows(self._rows[size], None, 1, size)))
                graph = BreakableGraph(pool, example=1)
                graph.capture(functools.partial(self._record, stage, carry, self._rows[size], graph))
                self._graphs[index, size], carry = (graph, following), following

    def run_stage(self, stage: int, carry: Carry, rows: StageRows) -> Carry:
        """The result is only good until the next stage is run."""
        count = len(rows.rows)
        if rows.common > self._buckets[-1]:
            return self._run_eagerly(stage, carry, rows)
        size = self._buckets[bisect.bisect_left(self._buckets, rows.common)]
        if rows.rows is not self._loaded.get(size):  # another group's trimming can move the same rows to a new bucket
            torch.cat([rows.rows.table, self._padding.table[:, count:size]], 1, out=self._rows[size].table)
            self._loaded[size] = rows.rows
        self._settle(carry)
        graph, result = self._graphs[stage, size]
        graph.replay(rows.longest)
        return map_carry(result, lambda _, tensor: tensor[:count])

    def _record(self, stage: Stage, carry: Carry, rows: Rows, graph: BreakableGraph[int]) -> None:
        self._settle(stage(carry, Step(ForwardMode.EXTEND, rows, len(rows), self._pools, Streams(), graph.eager)))

    def _settle(self, carry: Carry) -> Carry:
        """Move a carry into the fixed buffers."""

        def move(name: str, tensor: Tensor) -> Tensor:
            if name not in self._buffers:
                self._buffers[name] = tensor.new_zeros(self._buckets[-1], *tensor.shape[1:])
            place = self._buffers[name][: len(tensor)]
            if place.data_ptr() == tensor.data_ptr():
                return place
            moves_up = place.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
            return place.copy_(tensor.clone() if moves_up else tensor)

        return map_carry(carry, move)
