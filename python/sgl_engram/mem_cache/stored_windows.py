"""Which cached prefixes have their windows stored."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class StoredWindows:
    """A pool of windows, each at the end of a cached page. They only save work, so any may be evicted."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.locks: Counter[int] = Counter()  # of the windows that copies are reading
        self._free = list(range(capacity))
        self._by_page: OrderedDict[int, int] = OrderedDict()  # least recently used first

    def __len__(self) -> int:
        return len(self._by_page)

    def __contains__(self, page: int) -> bool:
        return page in self._by_page

    @property
    def leaked(self) -> int:
        """Meaningful while no copy is in flight."""
        return self.capacity - len(self._free) - len(self._by_page) + self.locks.total()

    def use(self, page: int) -> int:
        self._by_page.move_to_end(page)
        return self._by_page[page]

    def take(self) -> int | None:
        """A window to fill and then `put`. None if copies have them all."""
        if self._free:
            return self._free.pop()
        oldest = next((page for page, window in self._by_page.items() if not self.locks[window]), None)
        return None if oldest is None else self._by_page.pop(oldest)

    def put(self, page: int, window: int) -> None:
        if self._by_page.setdefault(page, window) != window:
            self._free.append(window)

    def drop(self, pages: Iterable[int]) -> None:
        self._free += map(self._by_page.pop, self._by_page.keys() & pages)
