"""The experts that cached tokens were routed to."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Routing = NDArray[np.int16]  # [rows, layers, experts per token]


class RoutingPool:
    """Routing by page, in host memory, since only replies read it. Only requests that ask for routing fill it.

    Each page of either tier has a block of rows. Pages exchange blocks, so routing changes tier without a copy.
    """

    def __init__(self, pages: int, page_size: int, layers: int, experts_per_token: int) -> None:
        self._page_size = page_size
        self._rows = np.empty((pages, page_size, layers, experts_per_token), np.int16)
        self._blocks = np.arange(pages)
        self._filled = np.zeros(pages, np.int64)  # how many of each page's first rows

    def complete_pages(self, pages: Sequence[int]) -> int:
        """How many of the first have all their rows."""
        return int(np.append(self._complete(pages), False).argmin())

    def clear(self, pages: Sequence[int]) -> None:
        self._filled[_index(pages)] = 0

    def write(self, pages: Sequence[int], start: int, rows: Routing) -> None:
        """Record a sequence's rows from position `start`."""
        done = 0
        for page, first, end in self._locate(pages, start, start + len(rows)):
            self._rows[self._blocks[page], first:end] = rows[done : done + end - first]
            done += end - first
            if first <= self._filled[page] < end:
                self._filled[page] = end

    def read(self, pages: Sequence[int], start: int, end: int) -> bytes:
        """As int32."""
        index, row = divmod(start, self._page_size)
        if end == start + 1:  # as in every decode step, for each request
            own: Routing = self._rows[self._blocks[pages[index]], row]
            return own.astype(np.int32).tobytes()
        parts = [self._rows[self._blocks[page], first:last] for page, first, last in self._locate(pages, start, end)]
        return np.concatenate(parts, dtype=np.int32).tobytes()

    def merge(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Move routing to each target that lacks it from its source, a page of the same tokens."""
        if sources:
            moves = self._complete(sources) & ~self._complete(targets)
            pairs = np.stack([_index(sources), _index(targets)])[:, moves]
            self._blocks[pairs], self._filled[pairs] = self._blocks[pairs[::-1]], self._filled[pairs[::-1]]

    def _complete(self, pages: Sequence[int]) -> NDArray[np.bool_]:
        return np.equal(self._filled[_index(pages)], self._page_size)

    def _locate(self, pages: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Each page with positions in the range, and its first and last rows there."""
        size = self._page_size
        for edge in range(start - start % size, end, size):
            yield pages[edge // size], max(start - edge, 0), min(end - edge, size)


def _index(pages: Sequence[int]) -> NDArray[np.int64]:
    return np.array(pages, np.int64)
