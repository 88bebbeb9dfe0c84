"""Where each slot's sequence stands, kept on the device so that a decode step needs no result from the host."""

import torch
from torch import Tensor


class Cursors:
    """The padding slot stays at position 0 with token 0."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._table = torch.zeros(2, slots + 1, dtype=torch.int32, device=device)  # positions, then tokens

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The next position of each of `slots`, and the token to feed there."""
        positions, tokens = self._table.index_select(1, slots)
        return positions, tokens

    def advance(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """The next decode of `slots` feeds `tokens` at `positions`. A failed draw's step is run, then ignored."""
        self._table[:, slots] = torch.stack([positions, tokens.clamp_min(0)])
