"""A cache of bounded size for several threads."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import cachetools

T = TypeVar("T")


class SharedLru(Generic[T]):
    """Keeps the values that were used last, up to `capacity` as `size` measures them."""

    def __init__(self, capacity: int, size: Callable[[T], int]) -> None:
        self._values: cachetools.LRUCache[Hashable, T] = cachetools.LRUCache(capacity, size)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.get(key)

    def get_all(self, keys: Iterable[Hashable]) -> list[T | None]:
        with self._lock:
            return list(map(self._values.get, keys))

    def put(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._values.pop(key, None)
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value
