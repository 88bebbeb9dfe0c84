"""A sequence's state by logical position, whatever the page size, ring size or rank count on either side."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.configs.state import Record, StateSpec
from sgl_engram.distributed.groups import bytes_of

_RECORDS_AT_ONCE = 16384


class Piece(NamedTuple):
    """Consecutive entries of a pool, or positions of a ring in all its layers."""

    name: str
    start: int
    stop: int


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
    """How much a prompt's hand-off carries."""
    rings = sum(ring.layers * min(ring.reach - 1, length) * ring.record.nbytes for ring in spec.rings)
    return sum(length // pool.ratio * pool.record.nbytes for pool in spec.pools) + rings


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
        self._parts = {piece.name: (piece.start, allocate(spec, piece, device, pinned)) for piece in whole}
        self._unfilled: dict[str, Tensor] = {}
        self.rewind()

    @property
    def complete(self) -> bool:
        return not any(map(len, self._unfilled.values()))

    def rewind(self) -> None:
        self._unfilled = {name: bytes_of(records) for name, (_, records) in self._parts.items() if len(records)}

    def claim(self, name: str, size: int) -> Tensor | None:
        """Where the next bytes of a pool or ring go, or None if they do not fit."""
        if (unfilled := self._unfilled.get(name)) is None or size > len(unfilled):
            return None
        self._unfilled[name] = unfilled[size:]
        return unfilled[:size]

    def records(self, piece: Piece) -> Tensor:
        first, records = self._parts[piece.name]
        return records[piece.start - first : piece.stop - first]
