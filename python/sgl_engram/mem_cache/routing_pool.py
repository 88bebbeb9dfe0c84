"""The experts that cached tokens were routed to."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Routing = NDArray[np.int16]  # [rows, layers, experts per token]


class RoutingPool:
    """Routing by page, in host memory, since only replies read it. Only requests that ask for routing fill it."""

    def __init__(self, pages: int, page_size: int, layers: int, experts_per_token: int) -> None:
        self._page_size = page_size
        self._rows = np.empty((pages, page_size, layers, experts_per_token), np.int16)
        self._filled = np.zeros(pages, np.int64)  # how many of each page's first rows

    def complete(self, page: int) -> bool:
        return bool(self._filled[page] == self._page_size)

    def clear(self, page: int) -> None:
        self._filled[page] = 0

    def write(self, pages: Sequence[int], start: int, rows: Routing) -> None:
        """Record a sequence's rows from position `start`."""
        size, end = self._page_size, start + len(rows)
        self._rows[self._locate(pages, start, end)] = rows
        for edge in range(start - start % size, end, size):
            page = pages[edge // size]
            if start - edge <= self._filled[page]:
                self._filled[page] = max(self._filled[page], min(end - edge, size))

    def read(self, pages: Sequence[int], start: int, end: int) -> Routing:
        return self._rows[self._locate(pages, start, end)]

    def merge(self, source: int, target: int) -> None:
        """Give `target` the routing of `source`, a page of the same tokens, if it lacks its own."""
        if self.complete(source) and not self.complete(target):
            self._rows[target], self._filled[target] = self._rows[source], self._page_size

    def _locate(self, pages: Sequence[int], start: int, end: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        first = start // self._page_size
        page, row = np.divmod(np.arange(start, end), self._page_size)
        return np.array(pages[first : -(-end // self._page_size)], np.int64)[page - first], row
