"""One step, as tensors on the device."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_engram.batch.schedule_batch import ForwardMode, ScheduleBatch, Span
from sgl_kernel_ext.rows import NEVER, Rows
from sgl_kernel_ext.transfer import upload

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class StageRows:
    rows: Rows
    kept: Tensor | slice | None  # where these rows are among the previous stage's; None if they are all of them
    longest: int  # no row's context is longer
    common: int  # the most rows that any data-parallel group has in this stage
    later: tuple[int, ...] = ()  # `common` of each later stage that runs; only the entry stage is told


@dataclass(frozen=True)
class ForwardBatch:
    mode: ForwardMode
    input_ids: Tensor  # int32 [rows]
    in_image: Tensor  # bool [rows]
    stages: list[StageRows]  # ends before the first stage that has no row
    slots: Tensor  # int32 [spans], on extend
    engram_history: Tensor | None
    ends: list[int]  # on extend, for each span, one past the index of its last row among the last stage's rows

    @classmethod
    def extend(cls, batch: ScheduleBatch, vocab_size: int, device: torch.device) -> Self:
        spans = batch.spans
        floors = np.array([span.run.plan.floors for span in spans]).T  # [stages, spans]
        starts, ends = np.array([(span.start, span.end) for span in spans]).T
        counts = (ends - np.maximum(floors, starts)).clip(0)

        stages: list[StageRows] = []
        for stage in range(int(counts.any(1).sum())):
            if stages and (floors[stage] == floors[stage - 1]).all():
                stages.append(replace(stages[-1], kept=None))
                continue
            table, kept = _lay_out(spans, floors[stage], counts[stage], counts[max(stage - 1, 0)])
            trimmed = bool(stages) and len(kept) < len(stages[-1].rows)
            stages.append(
                StageRows(
                    Rows(upload(table, torch.int32, device), table),
                    _selector(kept, device) if trimmed else None,
                    int(ends[counts[stage] > 0].max()),
                    len(kept),
                )
            )
        ids = upload(np.concatenate([span.req.tokens[span.start : span.end] for span in spans]), torch.int32, device)
        slots = upload([span.run.allocation.slot for span in spans], torch.int32, device)
        return cls(
            batch.mode, ids, ids >= vocab_size, stages, slots, batch.engram_history, counts[-1].cumsum().tolist()
        )

    @classmethod
    def decode(cls, slots: Tensor, positions: Tensor, input_ids: Tensor, stages: int, longest: int) -> Self:
        """One row a slot, from tensors alone, so that a graph can build it too."""
        zeros = torch.zeros_like(slots)
        rows = Rows(torch.stack([positions, slots, zeros, zeros, zeros, zeros]))
        return cls.uniform(ForwardMode.DECODE, rows, input_ids, stages, longest)

    @classmethod
    def uniform(cls, mode: ForwardMode, rows: Rows, input_ids: Tensor, stages: int, longest: int) -> Self:
        """Generated tokens, all of which run every stage."""
        each = [StageRows(rows, None, longest, len(rows))] * stages
        return cls(mode, input_ids, torch.zeros_like(input_ids, dtype=torch.bool), each, rows.slots, None, [])

    def in_step_with(self, common: list[int], padding_slot: int) -> Self:
        """Runs as many stages as the other groups do, which have up to `common` rows in each, if need be on padding."""
        common = [rows for rows in common if rows]
        stages = [replace(stage, common=rows) for stage, rows in zip(self.stages, common, strict=False)]
        if extra := common[len(stages) :]:
            padding = padding_rows(padding_slot, 1, self.slots.device)
            stages += [StageRows(padding, self.slots.new_zeros(1), 1, rows) for rows in extra]
        return replace(self, stages=stages)


def _lay_out(spans: list[Span], floors: Integers, counts: Integers, previous: Integers) -> tuple[Integers, Integers]:
    """The `Rows` table of each span's last `counts` rows, and their indices among its last `previous` rows."""
    owner = np.repeat(np.arange(len(spans)), counts)
    after = counts.cumsum()[owner] - 1 - np.arange(len(owner))
    ends, slots, cached = np.array([(span.end, span.run.allocation.slot, span.run.plan.cached) for span in spans])[
        owner
    ].T
    table = np.stack([ends - 1 - after, slots, counts[owner] - 1 - after, after, floors[owner], cached])
    return table, previous.cumsum()[owner] - 1 - after


def _selector(kept: Integers, device: torch.device) -> Tensor | slice:
    """Adjacent rows, such as those of one long prompt, need no copy."""
    first, end = int(kept[0]), int(kept[-1]) + 1
    return slice(first, end) if end - first == len(kept) else upload(kept, torch.int32, device)


def padding_rows(slot: int, count: int, device: torch.device) -> Rows:
    return Rows(upload([[0], [slot], [0], [0], [0], [NEVER]], torch.int32, device).repeat(1, count))


def result_rows(span: Span, end: int, positions: range) -> slice:
    """Where `positions` of a span are among the last stage's rows, given its entry of `ForwardBatch.ends`."""
    return slice(end - span.end + positions.start, end - span.end + positions.stop)
