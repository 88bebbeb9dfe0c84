"""Running a model's stages over a batch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from sgl_engram.batch.forward_batch import ForwardBatch, StageRows
from sgl_engram.layers.step import Step, bounded_by
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.moving_rows import select_rows, surviving_rows
from sgl_engram.model_executor.stage_graphs import StageGraphs
from sgl_engram.model_executor.tail_event import TailEvent, first_tail_stage
from sgl_engram.models.base import Carry, Features, Model, Tokens, map_carry
from sgl_kernel_ext.streams import Streams


def run_stages(
    model: Model,
    pools: StatePools,
    batch: ForwardBatch,
    embedded: Tensor,
    streams: Streams,
    tail: TailEvent,
    *,
    decoding: bool,
    graphs: StageGraphs | None = None,
) -> Features | None:
    """The features of the last stage's rows, or None if no row gets that far."""
    steps = [Step(each.rows, each.common, decoding, pools, streams, bounded_by(each.longest)) for each in batch.stages]
    for stage, prefetched in _prefetch(model, batch, replace(steps[0], streams=streams.background)).items():
        steps[stage] = replace(steps[stage], prefetched=prefetched)

    eager = not decoding and not (graphs and graphs.covers(steps[0]))
    tail_stage = first_tail_stage([each.common for each in batch.stages], eager)
    carry: Carry = Tokens(batch.input_ids, batch.in_image, embedded)
    for stage, (rows, step) in enumerate(zip(batch.stages, steps, strict=True)):
        if stage == tail_stage:
            tail.record()
        if rows.kept is not None:
            carry = map_carry(carry, functools.partial(_select, rows.kept))
        carry = graphs.run(stage, carry, step) if graphs and graphs.covers(step) else model.stages[stage](carry, step)
    return carry if isinstance(carry, Features) else None


def _prefetch(model: Model, batch: ForwardBatch, entry: Step) -> dict[int, Callable[[], Tensor]]:
    """Table rows depend on token ids alone, so every lookup starts before the first layer."""
    if model.engram_hasher is None:
        return {}
    table_rows = model.engram_hasher(batch.input_ids, entry.rows)
    return {
        stage: functools.partial(_join, table.fetch(table_rows[:, index], entry), batch.stages[: stage + 1])
        for index, (stage, table) in enumerate(model.engram_tables.items())
        if stage < len(batch.stages)
    }


def _join(fetched: Callable[[], Tensor], stages: Sequence[StageRows]) -> Tensor:
    return surviving_rows(fetched(), stages)


def _select(kept: Tensor | slice, _name: str, tensor: Tensor) -> Tensor:
    return select_rows(tensor, kept)
