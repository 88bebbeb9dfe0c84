"""Running independent ops side by side."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Streams:
    """Runs forked work at once, on the current stream."""

    def fork(self, work: Callable[[], T]) -> Callable[[], T]:
        """Start `work`. The caller must call the returned function, which waits for it and gives its result.

        Other forked work may call it instead, if the caller then waits for that.
        """
        result = work()
        return lambda: result

    @property
    def background(self) -> "Streams":
        """For work that stays out long. It keeps none of these streams, and runs in the order in which it is forked."""
        return self


class SideStreams(Streams):
    """Runs forked work on other streams, which pays when each op is too small to fill the GPU."""

    def __init__(self, count: int = 4) -> None:
        self._streams = [torch.cuda.Stream() for _ in range(count)]
        self._busy: set[int] = set()

    @functools.cached_property
    def background(self) -> Streams:
        return SideStreams(1)

    def fork(self, work: Callable[[], T]) -> Callable[[], T]:
        # The allocator keeps each stream's memory apart, so the same work should come back to the same stream.
        index = min(set(range(len(self._streams))) - self._busy, default=0)
        self._busy.add(index)
        side = self._streams[index]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = work()
        done = side.record_event()

        def join(_inputs: object = work) -> T:  # holding `work` keeps its inputs' memory from being reused
            torch.cuda.current_stream().wait_event(done)
            self._busy.discard(index)
            return result

        return join
