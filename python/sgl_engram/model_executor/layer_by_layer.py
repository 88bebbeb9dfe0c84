"""Running a long prompt through one layer at a time, so that each expert that is not cached crosses the link once.

A stage takes the rows in chunks, in order, as it would over several steps, so no bit changes. Between stages the rows
wait in memory that the expert cache lends.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.batch.forward_batch import DecodeInputs, ForwardBatch, StageRows, padding_rows
from sgl_engram.batch.schedule_batch import StepShape
from sgl_engram.layers.engram.tables.readers import Table
from sgl_engram.layers.expert_cache.cache import ExpertCache
from sgl_engram.layers.step import Step, bounded_by
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.moving_rows import put_rows, select_rows, surviving_rows
from sgl_engram.model_executor.tail_event import TailEvent
from sgl_engram.models.base import Carry, Features, Model, Tokens, map_carry
from sgl_kernel_ext.streams import Streams

Embed = Callable[[slice], Tensor]  # those of the step's rows

STAGED_ROWS = 4096  # more rows route to nearly every expert of a layer, so all are copied while the layer before runs
_BUFFER_ALIGNMENT = 256  # rows, which aligns every buffer to as many bytes


class _Chunk(NamedTuple):
    part: slice  # of the stage's rows
    step: Step
    padding: bool  # whether only other data-parallel groups have rows here. It then runs a copy of the first row


class LayerByLayer:
    def __init__(self, model: Model, pools: StatePools, cache: ExpertCache, chunk: int, rows_at_once: int) -> None:
        """A stage of more than `rows_at_once` takes `chunk` at a time. All ranks must make this together."""
        self._model, self._pools, self._cache = model, pools, cache
        self._chunk, self._rows_at_once = chunk, rows_at_once
        self._staged_rows = min(STAGED_ROWS, rows_at_once)
        self._padding = padding_rows(pools.padding_slot, 1, pools.device)
        self._fields = self._carried_fields()
        self._row_bytes = sum(row.nbytes for row in self._fields.values())
        lendable = cache.placement.lendable_bytes(staged_layers=1) // self._row_bytes
        self.max_rows = max(lendable - lendable % _BUFFER_ALIGNMENT, rows_at_once)
        with cache.lend(min(lendable, 1)):  # so that the first long prompt finds the kernels compiled
            cache.stage(0)
            cache.release(0)

    def covers(self, shape: StepShape) -> bool:
        return shape.prefilling and shape.rows[0] > self._staged_rows

    @contextlib.contextmanager
    def run(self, batch: ForwardBatch, embed: Embed, tail: TailEvent) -> Iterator[Features | None]:
        """As `run_stages`. Whatever reads the features must be queued within the context."""
        staged = sum(rows.common > self._staged_rows for rows in batch.stages[1:])  # the first ones: rows only drop
        chunks = [self._chunks(rows) for rows in batch.stages]
        with self._buffers(batch.stages[0].common) as buffers:
            lookups, carry = self._start_lookups(batch, chunks), None
            for stage, rows in enumerate(batch.stages):
                if stage < staged:
                    self._cache.stage(stage)  # which the next stage runs
                if stage + 1 == len(batch.stages):
                    tail.record()
                entering = functools.partial(_kept, carry, rows) if stage else functools.partial(_tokens, batch, embed)
                with self._cache.by_copy_engine():
                    carry = self._run_stage(stage, chunks[stage], entering, lookups.get(stage), buffers)
                if 0 < stage <= staged:
                    self._cache.release(stage - 1)
            yield carry if isinstance(carry, Features) else None

    def _run_stage(
        self,
        stage: int,
        chunks: list[_Chunk],
        entering: Callable[[slice], Carry],
        lookups: Iterator[Tensor] | None,
        buffers: dict[str, Tensor],
    ) -> Carry:
        """A chunk's results replace rows that no later chunk reads, since rows only move up."""
        for part, step, padding in chunks:
            carry = map_carry(entering(part), lambda _, row: row.clone()) if padding else entering(part)
            prefetched = functools.partial(next, lookups) if lookups else step.prefetched
            carry = self._model.stages[stage](carry, replace(step, prefetched=prefetched))
            if len(chunks) == 1:
                return carry
            if not padding:
                leaving = map_carry(carry, functools.partial(_store, buffers, part.start))
            del carry
        return leaving

    def _chunks(self, stage: StageRows) -> list[_Chunk]:
        size = self._chunk if stage.common > self._rows_at_once else stage.common
        # One bound for all chunks: a later stage relies on the first picks of its rows having been made under no less.
        longest, chunks = bounded_by(stage.longest), []
        for start in range(0, stage.common, size):
            padding = start >= len(stage.rows)
            part = slice(0, 1) if padding else slice(start, min(start + size, len(stage.rows)))
            rows, common = self._padding if padding else stage.rows.alone(part), min(size, stage.common - start)
            chunks.append(_Chunk(part, Step(rows, common, False, self._pools, Streams(), longest), padding))
        return chunks

    def _start_lookups(self, batch: ForwardBatch, chunks: list[list[_Chunk]]) -> dict[int, Iterator[Tensor]]:
        if (hasher := self._model.engram_hasher) is None:
            return {}
        table_rows = hasher(batch.input_ids, batch.stages[0].rows)
        return {
            stage: _look_up(table, surviving_rows(table_rows[:, index], batch.stages[: stage + 1]), chunks[stage])
            for index, (stage, table) in enumerate(self._model.engram_tables.items())
            if stage < len(batch.stages)
        }

    @contextlib.contextmanager
    def _buffers(self, rows: int) -> Iterator[dict[str, Tensor]]:
        if rows <= self._rows_at_once:
            yield {}
            return
        rows += -rows % _BUFFER_ALIGNMENT
        with self._cache.lend(rows * self._row_bytes) as memory:
            parts = memory.split([rows * row.nbytes for row in self._fields.values()])
            fields = zip(self._fields.items(), parts, strict=True)
            yield {name: part.view(row.dtype).view(rows, *row.shape[1:]) for (name, row), part in fields}

    @torch.inference_mode()
    def _carried_fields(self) -> dict[str, Tensor]:
        """One row of everything that any stage hands on."""
        ids, stages = torch.zeros_like(self._padding.slots), self._model.stages
        batch = ForwardBatch.decode(DecodeInputs(self._padding, ids), len(stages), longest=1)
        chunks = [self._chunks(rows) for rows in batch.stages]
        lookups, fields = self._start_lookups(batch, chunks), dict[str, Tensor]()
        carry: Carry = Tokens(ids, batch.in_image, self._model.embed(ids))
        for stage, rows in enumerate(batch.stages):
            carry = self._run_stage(stage, chunks[stage], functools.partial(_kept, carry, rows), lookups.get(stage), {})
            fields |= {name: row for name, row in carry._asdict().items() if row is not None}
        return fields


def _tokens(batch: ForwardBatch, embed: Embed, part: slice) -> Tokens:
    return Tokens(select_rows(batch.input_ids, part), select_rows(batch.in_image, part), embed(part))


def _kept(carry: Carry, stage: StageRows, part: slice) -> Carry:
    """That part of the stage's rows, from the carry of the stage before."""
    places: Tensor | slice = part
    if isinstance(stage.kept, slice):
        places = slice(stage.kept.start + part.start, stage.kept.start + part.stop)
    elif stage.kept is not None:
        places = stage.kept[part]
    return map_carry(carry, lambda _, rows: select_rows(rows, places))


def _store(buffers: dict[str, Tensor], at: int, name: str, rows: Tensor) -> Tensor:
    """Returns all that has been stored so far."""
    put_rows(buffers[name][at:], rows)
    return buffers[name][: at + len(rows)]


def _look_up(table: Table, table_rows: Tensor, chunks: list[_Chunk]) -> Iterator[Tensor]:
    """Each chunk's values. The first lookup starts now, and each other while the chunk before it runs."""
    fetches = (table.fetch(table_rows[part], step) for part, step, _ in chunks)

    def values(fetched: Callable[[], Tensor]) -> Iterator[Tensor]:
        for following in fetches:
            yield fetched()
            fetched = following
        yield fetched()

    return values(next(fetches))
