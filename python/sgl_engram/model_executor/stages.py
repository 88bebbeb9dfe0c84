"""Running a model's stages over a batch."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from torch import Tensor

from sgl_engram.batch.forward_batch import ForwardBatch, StageRows
from sgl_engram.distributed.groups import LONE, Group
from sgl_engram.distributed.row_division import RowDivision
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
    dividing: Group = LONE,
) -> Features | None:
    """The features of the last stage's rows, or None if no row gets that far. The ranks of `dividing` share many."""
    steps = [Step(each.rows, each.common, decoding, pools, streams, bounded_by(each.longest)) for each in batch.stages]
    for stage, prefetched in _prefetch(model, batch, replace(steps[0], streams=streams.background)).items():
        steps[stage] = replace(steps[stage], prefetched=prefetched)

    eager = not decoding and not (graphs and graphs.covers(steps[0]))
    tail_stage = first_tail_stage([each.common for each in batch.stages], eager)
    carry: Carry = Tokens(batch.input_ids, batch.in_image, embedded)
    division = RowDivision()
    for stage, (rows, step) in enumerate(zip(batch.stages, steps, strict=True)):
        if stage == tail_stage:
            tail.record()
        padded = graphs.bucket(step) if graphs and graphs.covers(step) else rows.common
        before, division = division, RowDivision.of(dividing, len(rows.rows), padded)
        if rows.kept is not None or division.share != before.share:
            carry = _hand_on(carry, rows, model.divided_fields, before, division)
        step = replace(step, division=division) if division.share else step
        carry = graphs.run(stage, carry, step) if graphs and graphs.covers(step) else model.stages[stage](carry, step)
        streams.join_all()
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


def _hand_on(carry: Carry, rows: StageRows, divided: Collection[str], before: RowDivision, after: RowDivision) -> Carry:
    """Drop the rows that a stage does not run. It has no more than the one before, so is divided only if that was."""

    def move(name: str, tensor: Tensor) -> Tensor:
        if before.share and name in divided:
            return before.move(tensor, rows.places(), after)
        return tensor if rows.kept is None else select_rows(tensor, rows.kept)

    return map_carry(carry, move)
