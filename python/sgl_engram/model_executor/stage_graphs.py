"""Breakable CUDA graphs for steps with prefill chunks: one for each stage and row bucket.

Under a row plan every stage has its own row count, so each picks its own bucket. A graph reads its activations
where the graph before it in the same bucket leaves them, so they are copied only when rows are dropped. The rest of the
carry stays in fixed buffers that all buckets share. Whatever depends on the live batch is an eager break.
"""

import bisect
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_engram.batch.forward_batch import padding_rows
from sgl_engram.distributed.groups import Group
from sgl_engram.distributed.row_division import RowDivision
from sgl_engram.layers.step import Results, Step, bounded_by
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.moving_rows import put_rows
from sgl_engram.models.base import Carry, Features, Model, Stage, Tokens, map_carry
from sgl_kernel_ext.graphs import BreakableGraph, bucket_for, unowned
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import Streams

# Past 256 rows there are eight to each doubling, so that padding adds at most an eighth.
_BUCKETS = (16, *range(64, 256, 32), *(step * size for step in (32, 64, 128, 256) for size in range(8, 16)), 4096)

Break = Callable[[Callable[[Step], Any]], Any]  # runs a function of the live step outside the graph


def stage_buckets(rows: int, attention_ranks: int = 1) -> list[int]:
    """For steps of up to `rows`, but only as far as the host could take longer to launch a stage than a GPU to run it.

    That ends at about 1,300 rows on one Hopper GPU, and later where several share the work.
    """
    rows = min(rows, 2048 if attention_ranks == 1 else 4096)
    return list(_BUCKETS[: bisect.bisect_left(_BUCKETS, rows) + 1])


class _Captured(NamedTuple):
    graph: BreakableGraph[Step]
    inputs: Carry
    results: Carry


class StageGraphs:
    def __init__(
        self,
        model: Model,
        pools: StatePools,
        buckets: Sequence[int],
        pool: tuple[int, int],
        streams: Streams,
        dividing: Group,
    ) -> None:
        self._buckets, self._pools, self._streams, self._dividing = buckets, pools, streams, dividing
        self._padding = padding_rows(pools.padding_slot, buckets[-1], pools.device)
        self._rows = {size: Rows(self._padding.table[:, :size].clone()) for size in buckets}
        self._loaded: dict[int, Rows] = {}  # which rows each bucket was last given
        self._buffers: dict[Hashable, Tensor] = {}
        self._graphs: dict[tuple[int, int], _Captured] = {}
        for size in reversed(buckets):
            self._capture(model, size, pool)

    def covers(self, step: Step) -> bool:
        return step.common_rows <= self._buckets[-1]

    def bucket(self, step: Step) -> int:
        return bucket_for(step.common_rows, self._buckets)

    def run(self, stage: int, carry: Carry, step: Step) -> Carry:
        """The result is only good until the next stage is run."""
        count, size = len(step.rows), self.bucket(step)
        if step.rows is not self._loaded.get(size):  # another group's trimming can move the same rows to a new bucket
            torch.cat([step.rows.table, self._padding.table[:, count:size]], 1, out=self._rows[size].table)
            self._loaded[size] = step.rows
        graph, inputs, results = self._graphs[stage, size]
        _put_carry(inputs, carry)
        graph.replay(step)
        return map_carry(results, lambda _, tensor: tensor[:count])

    def _capture(self, model: Model, size: int, pool: tuple[int, int]) -> None:
        ids = torch.zeros(size, dtype=torch.int32, device=self._pools.device)
        carry = captured = map_carry(Tokens(ids, ids.bool(), model.embed(ids)), self._move)
        example = Step(self._rows[size], size, False, self._pools, Streams(), bounded_by(1))
        for index, stage in enumerate(model.stages):
            if model.engram_hasher and (table := model.engram_tables.get(index)):
                table_rows = model.engram_hasher(ids, example.rows)[:, list(model.engram_tables).index(index)]
                values = self._move("prefetched", table.fetch(table_rows, example)())  # the graph keeps `example`
                example = replace(example, prefetched=values.clone)
            # Running it compiles its kernels, and makes the buffers that it needs outside the graphs' memory.
            carry = self._run_in_buffers(stage, carry, size, functools.partial(_call_with, example))
            graph, inputs = BreakableGraph(pool, example), _places(captured)
            captured = graph.capture(functools.partial(self._run_in_buffers, stage, captured, size, graph.eager))
            self._graphs[index, size] = _Captured(graph, inputs, _places(captured))

    def _run_in_buffers(self, stage: Stage, carry: Carry, size: int, eager: Break) -> Carry:
        """A break's inputs and results use the buffers too. Tensors of their own would add up over the buckets."""
        division = RowDivision.of(self._dividing, size, size)
        streams = Streams() if division.share else self._streams  # a divided stage's forks may hold collectives

        def outside(call: Callable[[Step], Any]) -> Any:
            streams.join_all()
            return eager(call)

        def with_longest(work: Callable[..., Results], *inputs: Tensor) -> Results:
            fixed = [self._move(("input", index), tensor) for index, tensor in enumerate(inputs)]

            def call(live: Step) -> Results:
                results = enumerate(live.with_longest(work, *fixed))
                return tuple(each if each is None else self._move(("result", index), each) for index, each in results)

            results: Results = outside(call)
            return results

        def prefetched() -> Tensor:
            outside(lambda live: self._move("prefetched", live.prefetched()))
            return self._buffers["prefetched"][:size]

        step = Step(self._rows[size], size, False, self._pools, streams, with_longest, prefetched, division)
        result = stage(carry, step)
        streams.join_all()
        # Padding rows take what memory last held, and only floats may be anything. Features outlive other replays.
        lasting = isinstance(result, Features)
        return map_carry(
            result, lambda name, each: each if each.is_floating_point() and not lasting else self._move(name, each)
        )

    def _move(self, name: Hashable, tensor: Tensor) -> Tensor:
        """Put [rows, ...] at the start of its fixed buffer."""
        if name not in self._buffers:
            self._buffers[name] = tensor.new_zeros(self._buckets[-1], *tensor.shape[1:])
        return put_rows(self._buffers[name], tensor)


def _places(carry: Carry) -> Carry:
    """Later stages and other buckets reuse their memory."""
    return map_carry(carry, lambda _, tensor: unowned(tensor))


def _put_carry(places: Carry, carry: Carry) -> None:
    """All that must move is read first, since another bucket's tensors may lie across any of the places."""
    pairs = [(place, rows) for place, rows in zip(places, carry, strict=True) if place is not None]
    for place, rows in [(place, rows.clone()) for place, rows in pairs if place.data_ptr() != rows.data_ptr()]:
        place[: len(rows)] = rows


def _call_with(step: Step, call: Callable[[Step], Any]) -> Any:
    return call(step)
