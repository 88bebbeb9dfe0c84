"""A prompt's ids as bytes. As a list, a million take 36 MB, and tens of milliseconds to send, collect or free."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, overload

from msgspec import Struct

_SLICE = 2**16  # converted in one call, during which no other thread runs


class TokenIds(Struct, frozen=True, array_like=True, eq=False):  # noqa: PLW1641 (lists have no hash either)
    """Reads and compares like a list."""

    data: bytes  # int32

    @classmethod
    def of(cls, ids: "Sequence[int] | Self") -> Self:
        if isinstance(ids, cls):
            return ids
        slices = (ids[start : start + _SLICE] for start in range(0, len(ids), _SLICE))
        return cls(b"".join([array("i", part).tobytes() for part in slices]))

    @classmethod
    def join(cls, pieces: "Iterable[TokenIds]") -> Self:
        return cls(b"".join([piece.data for piece in pieces]))

    def __len__(self) -> int:
        return len(self.data) // 4

    def __iter__(self) -> Iterator[int]:
        return iter(memoryview(self.data).cast("i"))

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        ids = memoryview(self.data).cast("i")
        return ids[index].tolist() if isinstance(index, slice) else ids[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenIds | list) and self[:] == other[:]
