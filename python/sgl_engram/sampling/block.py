"""The rows that a step draws from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from sgl_engram.batch.schedule_batch import Span


@dataclass(frozen=True)
class Block:
    """For each span, `width` consecutive positions to draw at. All but the first assume that its drafts were right."""

    spans: Sequence[Span]
    slots: Tensor  # int32 [spans]
    positions: Tensor  # int32 [spans, width]
    drafts: Tensor  # int32 [spans, width - 1]

    @classmethod
    def without_drafts(cls, spans: Sequence[Span], slots: Tensor, positions: Tensor) -> Self:
        """One draw for each span, at `positions` [spans]."""
        return cls(spans, slots, positions[:, None], slots.new_empty(len(spans), 0))
