"""One step, as tensors on the device."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_engram.batch.schedule_batch import ScheduleBatch, Span, StepShape
from sgl_kernel_ext.rows import NEVER, Rows
from sgl_kernel_ext.transfer import upload

Integers = NDArray[np.int64]


class DecodeInputs(NamedTuple):
    """Decode rows or verify blocks. They are made on the device, since the step before may still be running."""

    rows: Rows
    ids: Tensor  # int32 [rows]


@dataclass(frozen=True)
class StageRows:
    rows: Rows
    kept: Tensor | slice | None  # where these rows are among the previous stage's; None if they are all of them
    longest: int  # no row's context is longer
    common: int  # the most rows that any data-parallel group has in this stage
    kept_on_host: Integers | None = None  # if `kept` is a tensor

    def places(self) -> Integers:
        """Where these rows are among the previous stage's, ascending."""
        if isinstance(self.kept, slice):
            return np.arange(self.kept.start, self.kept.stop)
        return np.arange(len(self.rows)) if self.kept is None or self.kept_on_host is None else self.kept_on_host


@dataclass(frozen=True)
class ForwardBatch:
    input_ids: Tensor  # int32 [rows]
    in_image: Tensor  # bool [rows]
    stages: list[StageRows]  # ends before the first stage that has no row
    engram_history: Tensor | None = None  # as in `ScheduleBatch`

    @classmethod
    def decode(cls, inputs: DecodeInputs, stages: int, longest: int) -> Self:
        """From tensors alone, so that a graph can build it too."""
        each = [StageRows(inputs.rows, None, longest, len(inputs.rows))] * stages
        return cls(inputs.ids, torch.zeros_like(inputs.ids, dtype=torch.bool), each)

    @classmethod
    def mixed(cls, batch: ScheduleBatch, decodes: DecodeInputs | None, vocab_size: int, device: torch.device) -> Self:
        """`decodes`, then the batch's prefill chunks."""
        spans, counts, first = batch.prefills, batch.prefill_rows, batch.decode_rows
        floors = np.array([span.run.plan.floors for span in spans]).T * (counts > 0)
        ends, decoded = np.array([span.end for span in spans]), max((span.end for span in batch.decodes), default=0)

        stages: list[StageRows] = []
        for stage in range(len(counts) if decodes else int(counts.any(1).sum())):
            previous = max(stage - 1, 0)
            if stages and (floors[stage] == floors[previous]).all() and (counts[stage] == counts[previous]).all():
                stages.append(replace(stages[-1], kept=None))
                continue
            table, kept = _lay_out(spans, floors[stage], counts[stage], counts[previous])
            rows = Rows(upload(table, torch.int32, device), table)
            if decodes:
                rows = Rows(torch.cat([decodes.rows.table, rows.table], 1))
            trimmed = len(kept) < counts[previous].sum()
            places = np.concatenate([np.arange(first), first + kept])
            longest = int(ends[counts[stage] > 0].max(initial=decoded))
            stages.append(StageRows(rows, _selector(places, device) if trimmed else None, longest, len(rows), places))
        ids = upload(np.concatenate([span.req.tokens[span.start : span.end] for span in spans]), torch.int32, device)
        ids = torch.cat([decodes.ids, ids]) if decodes else ids
        return cls(ids, ids >= vocab_size, stages, batch.engram_history)

    def padded_to(self, shape: StepShape, padding_slot: int) -> Self:
        """Runs as many stages as the other data-parallel groups do, if need be on a padding row."""
        stages = [replace(stage, common=rows) for stage, rows in zip(self.stages, shape.rows, strict=False)]
        if extra := shape.rows[len(stages) :]:
            padding = padding_rows(padding_slot, 1, self.input_ids.device)
            stages += [StageRows(padding, slice(0, 1), 1, rows) for rows in extra]
        return replace(self, stages=stages)


def _lay_out(spans: list[Span], floors: Integers, counts: Integers, previous: Integers) -> tuple[Integers, Integers]:
    """The `Rows` table of each span's last `counts` rows, and their indices among its last `previous` rows."""
    owner = np.repeat(np.arange(len(spans)), counts)
    after = counts.cumsum()[owner] - 1 - np.arange(len(owner))
    each = np.array([(span.end, span.run.allocation.slot, span.run.plan.cached) for span in spans])
    ends, slots, cached = each[owner].T
    table = np.stack([ends - 1 - after, slots, counts[owner] - 1 - after, after, floors[owner], cached])
    return table, previous.cumsum()[owner] - 1 - after


def _selector(kept: Integers, device: torch.device) -> Tensor | slice:
    """Adjacent rows, such as those of one long prompt, need no copy."""
    first, end = int(kept[0]), int(kept[-1]) + 1
    return slice(first, end) if end - first == len(kept) else upload(kept, torch.int32, device)


def padding_rows(slot: int, count: int, device: torch.device) -> Rows:
    zeros = torch.zeros(count, dtype=torch.int32, device=device)
    return Rows.build(positions=zeros, slots=zeros + slot, write_from=zeros + NEVER)


def result_offsets(batch: ScheduleBatch) -> list[tuple[Span, int]]:
    """Each prefill chunk, with what to add to one of its positions to find that row among the last stage's."""
    counts = batch.prefill_rows[-1].tolist() if batch.prefills else []
    ends = (batch.decode_rows + total for total in itertools.accumulate(counts))
    return [(span, end - span.end) for span, end in zip(batch.prefills, ends, strict=True)]
