"""A sample's routed experts, which for a prompt of a million tokens take a gigabyte."""

import _thread
import base64
from collections.abc import Iterator

from sgl_engram.frontend.long_text import LongText

_BLOCK_BYTES = 3 << 20  # a multiple of three, so that only the last block's base64 is padded
_BLOCKS_FREED_AT_ONCE = 16


class RoutingRows:
    """Kept in blocks, so that they can be encoded and freed a few at a time."""

    def __init__(self) -> None:
        self._blocks = [bytearray()]

    def __del__(self) -> None:
        if len(self._blocks) > _BLOCKS_FREED_AT_ONCE:
            _thread.start_new_thread(_free, (self._blocks,))  # `threading` takes locks, which a finalizer must not

    def extend(self, rows: bytes) -> None:
        rest = memoryview(rows)
        while len(rest) > (room := _BLOCK_BYTES - len(self._blocks[-1])):
            self._blocks[-1] += rest[:room]
            self._blocks.append(bytearray())
            rest = rest[room:]
        self._blocks[-1] += rest

    def base64(self, size: int) -> LongText:
        """Of the first `size` bytes."""

        def parts() -> Iterator[bytes]:
            for start, block in zip(range(0, size, _BLOCK_BYTES), self._blocks):
                yield base64.b64encode(memoryview(block)[: size - start])

        return LongText(parts)


def _free(blocks: list[bytearray]) -> None:
    while blocks:
        blocks.pop()
