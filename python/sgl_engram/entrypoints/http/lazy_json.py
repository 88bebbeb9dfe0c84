"""JSON whose long values are made and encoded a little at a time.

A reply may hold millions of logprobs or ids. A thread would not help: encoding them, and collecting their garbage, both
keep the GIL.
"""

import itertools
from collections.abc import Iterable, Iterator

import orjson

from sgl_engram.frontend.long_text import LongText
from sgl_engram.frontend.pace import Pace
from sgl_engram.protocol.token_ids import TokenIds

_GAP = b"\0"  # which JSON never holds
_LIST_GAP, _TEXT_GAP = orjson.Fragment(b"[%b]" % _GAP), orjson.Fragment(b'"%b"' % _GAP)
_IDS_AT_ONCE = 2**14
_BATCH_BYTES, _PIECE_BYTES = 2**11, 2**16


class LazyList:
    """Stands for `list(items)` in what is given to `encode`. Each item is made and encoded once.

    An item may hold lazy values of its own.
    """

    def __init__(self, items: Iterable[object]) -> None:
        self._source = self._encode_ids(items) if isinstance(items, TokenIds) else self._encode(items)
        self._pieces: list[bytes] = []
        self._last = bytearray()

    def __add__(self, later: "LazyList") -> "LazyList":
        """Uses both up. `later` must not have been encoded."""
        later._source = itertools.chain(self._source, later._source)
        later._pieces, later._last = self._pieces, self._last
        return later

    def pieces(self) -> Iterator[bytes]:
        """Without the brackets. Empty ones mark where it can pause."""
        for text in self._source:
            self._last += text if self._pieces or self._last else text[1:]  # each item comes after a comma
            if len(self._last) >= _PIECE_BYTES:
                self._pieces.append(bytes(self._last))
                self._last.clear()
            yield b""
        self._source = iter(())
        yield from self._pieces
        yield bytes(self._last)

    @staticmethod
    def _encode(items: Iterable[object]) -> Iterator[bytes]:
        """Small items go many at a time."""
        remaining, count = iter(items), 1
        while batch := list(itertools.islice(remaining, count)):
            lazies: list[Lazy] = []
            text = encode(batch, lazies)
            yield from _filled(b"," + text[1:-1], lazies)
            count = max(min(count * _BATCH_BYTES // len(text), 2 * count), 1)

    @staticmethod
    def _encode_ids(ids: TokenIds) -> Iterator[bytes]:
        for start in range(0, len(ids), _IDS_AT_ONCE):
            yield b"," + orjson.dumps(ids[start : start + _IDS_AT_ONCE])[1:-1]


Lazy = LazyList | LongText


def encode(content: object, lazies: list[Lazy]) -> bytes:
    """Leaves a gap for each lazy value, and appends those to `lazies`."""

    def defer(value: object) -> orjson.Fragment:
        if isinstance(value, TokenIds):
            value = LazyList(value)
        if not isinstance(value, Lazy):
            raise TypeError
        lazies.append(value)
        return _TEXT_GAP if isinstance(value, LongText) else _LIST_GAP

    return orjson.dumps(content, default=defer, option=orjson.OPT_PASSTHROUGH_DATACLASS)


async def fill(gapped: bytes, lazies: list[Lazy]) -> list[bytes]:
    """The whole, in pieces."""
    pace, pieces = Pace(), []
    for piece in _filled(gapped, lazies):
        if piece:
            pieces.append(piece)
        if pace.is_due:
            await pace.give_way()
    return pieces


def _filled(gapped: bytes, lazies: list[Lazy]) -> Iterator[bytes]:
    first, *rest = gapped.split(_GAP) if lazies else [gapped]
    yield first
    for lazy, after in zip(lazies, rest, strict=True):
        if isinstance(lazy, LazyList):
            yield from lazy.pieces()
        else:
            yield from (orjson.dumps(part)[1:-1] if isinstance(part, str) else part for part in lazy.parts())
        yield after
