"""A sequence's state by logical position, whatever the page size, ring size or rank count on either side."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sgl_engram.configs.state import Record, StateSpec
from sgl_engram.disaggregation.connection import HandoffError
from sgl_engram.disaggregation.frames import Piece

_RECORDS_AT_ONCE = 16384


def pool_pieces(spec: StateSpec, start: int, stop: int) -> Iterator[Piece]:
    """The entries that the positions from `start` to `stop` complete."""
    for pool in spec.pools:
        for first in range(start // pool.ratio, stop // pool.ratio, _RECORDS_AT_ONCE):
            yield Piece(pool.name, first, min(first + _RECORDS_AT_ONCE, stop // pool.ratio))


def ring_pieces(spec: StateSpec, length: int) -> Iterator[Piece]:
    """What the row at position `length` reads."""
    for ring in spec.rings:
        if ring.layers and ring.reach > 1:
            yield Piece(ring.name, max(length - (ring.reach - 1), 0), length)


def state_bytes(spec: StateSpec, length: int) -> int:
    """About how much a prompt's hand-off carries."""
    return sum(length // pool.ratio * pool.record.nbytes for pool in spec.pools) + spec.stored_window_bytes


def whole_record(spec: StateSpec, name: str) -> Record:
    return next(each.record for each in spec.pools + spec.rings if each.name == name)


def allocate(spec: StateSpec, piece: Piece, device: torch.device, pinned: bool = False) -> Tensor:
    """[entries, record] for a pool, and [positions, layers, record] for a ring."""
    record, layers = whole_record(spec, piece.name), [ring.layers for ring in spec.rings if ring.name == piece.name]
    shape = (piece.stop - piece.start, *layers, record.width)
    return torch.empty(shape, dtype=getattr(torch, record.dtype), device=device, pin_memory=pinned)


class KVStaging:
    """Buffers for the state of a prompt, which must be filled exactly, each pool and ring in order."""

    def __init__(self, spec: StateSpec, length: int, device: torch.device, pinned: bool) -> None:
        whole = [*(Piece(pool.name, 0, length // pool.ratio) for pool in spec.pools), *ring_pieces(spec, length)]
        self._parts = {piece.name: (piece, allocate(spec, piece, device, pinned)) for piece in whole}
        self._filled = {piece.name: piece.start for piece in whole}

    @property
    def complete(self) -> bool:
        return all(self._filled[name] == whole.stop for name, (whole, _) in self._parts.items())

    def claim(self, piece: Piece) -> Tensor:
        """Where the next piece goes."""
        if (
            self._filled.get(piece.name) != piece.start
            or not piece.start < piece.stop <= self._parts[piece.name][0].stop
        ):
            raise HandoffError("the prefill server sent state that does not fit the prompt")
        self._filled[piece.name] = piece.stop
        return self.records(piece)

    def records(self, piece: Piece) -> Tensor:
        whole, tensor = self._parts[piece.name]
        return tensor[piece.start - whole.start : piece.stop - whole.start]
