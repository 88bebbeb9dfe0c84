"""From token ids to Engram table rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_engram.layers.engram.layout import EngramLayout
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.engram import HashConstants
from sgl_kernel_ext.rows import Rows


class EngramHasher:
    """Hashes for all of a model's Engram layers, and keeps each slot's last few tokens."""

    def __init__(
        self, layout: EngramLayout, token_map: Sequence[int], pad_token: int, slots: int, ops: Ops, device: torch.device
    ) -> None:
        self._ops = ops
        self._constants = HashConstants(
            torch.tensor(token_map, dtype=torch.int32, device=device),
            token_map[pad_token],
            *(torch.tensor(values, device=device) for values in (layout.multipliers, layout.primes, layout.offsets)),
        )
        # Raw ids, oldest first. Those before a sequence's start are never hashed. The last row is for padding.
        self.history = torch.zeros(slots + 1, len(layout.multipliers[0]) - 1, dtype=torch.int32, device=device)

    def __call__(self, ids: Tensor, rows: Rows) -> Tensor:
        """int64 [rows, layers, columns]."""
        return self._ops.engram_hash(ids, rows, self.history, self._constants)

    def advance(self, ids: Tensor, rows: Rows) -> None:
        """Shift rows that have been hashed into their slots' history."""
        self._ops.engram_advance(ids, rows, self.history)
