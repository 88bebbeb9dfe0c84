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
        self.complete = np.zeros(pages, bool)

    def write(self, pages: Sequence[int], start: int, rows: Routing) -> None:
        """Record a sequence's rows from position `start`. Its writes must have begun at a page edge."""
        size, end = self._page_size, start + len(rows)
        self._rows[self._locate(pages, start, end)] = rows
        self.complete[list(pages[start // size : end // size])] = True

    def read(self, pages: Sequence[int], start: int, end: int) -> Routing:
        return self._rows[self._locate(pages, start, end)]

    def merge(self, source: int, target: int) -> None:
        """Give `target` the routing of `source`, a page of the same tokens, if it lacks its own."""
        if self.complete[source] and not self.complete[target]:
            self._rows[target], self.complete[target] = self._rows[source], True

    def _locate(self, pages: Sequence[int], start: int, end: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        first = start // self._page_size
        page, row = np.divmod(np.arange(start, end), self._page_size)
        return np.array(pages[first : -(-end // self._page_size)], np.int64)[page - first], row
