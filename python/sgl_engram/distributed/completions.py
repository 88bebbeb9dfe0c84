"""Work that each rank of a group does beside the steps, and that all must see end in the same step."""

import itertools
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Completions:
    """The ranks `watch` their futures in the same order. The step's exchange carries `report` and calls `settle`."""

    def __init__(self, ranks: int = 1) -> None:
        self._alone, self._numbers = ranks == 1, itertools.count()
        self._open: dict[Future[Any], int] = {}
        self._ended = weakref.WeakSet[Future[Any]]()

    @property
    def waiting(self) -> bool:
        return bool(self._open)

    def watch(self, future: Future[_Result]) -> Future[_Result]:
        if not (self._alone or future in self._open or future in self._ended):
            self._open[future] = next(self._numbers)
        return future

    def ended(self, future: Future[Any]) -> bool:
        """On all ranks, as of the last exchange."""
        return future.done() if self._alone else future in self._ended

    def report(self) -> list[int]:
        return [number for future, number in self._open.items() if future.done()]

    def settle(self, reports: Sequence[list[int]]) -> None:
        """With the report of each rank of the group."""
        if everywhere := set(reports[0]).intersection(*reports[1:]):
            self._ended.update(future for future, number in self._open.items() if number in everywhere)
            self._open = {future: number for future, number in self._open.items() if number not in everywhere}
