"""Running independent ops side by side."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.cuda.streams import Event, Stream

T = TypeVar("T")


class Streams:
    """Runs forked work at once, on the current stream."""

    def fork(self, work: Callable[[], T]) -> Callable[[], T]:
        """Start `work`. The returned function waits for it and gives its result. Other forked work may call that too.

        The caller must wait for it, or for something that it forks later.
        """
        result = work()
        return lambda: result

    @property
    def background(self) -> "Streams":
        """For work that stays out long. It keeps none of these streams, and runs in the order in which it is forked."""
        return self


@dataclass(eq=False)
class _Fork:
    work: object  # which keeps its inputs' memory from being reused
    side: int
    origin: Stream
    done: Event


class SideStreams(Streams):
    """Runs forked work on other streams, which pays when each op is too small to fill the GPU.

    In a graph, the kernel after a join loses its early launch. So one join takes in all earlier forks too.
    """

    def __init__(self, count: int = 8) -> None:
        self._streams = [torch.cuda.Stream() for _ in range(count)]
        self._out: list[_Fork] = []

    @functools.cached_property
    def background(self) -> Streams:
        return SideStreams(1)

    def fork(self, work: Callable[[], T]) -> Callable[[], T]:
        # The allocator keeps each stream's memory apart, so the same work should come back to the same stream.
        index = min(set(range(len(self._streams))) - {each.side for each in self._out}, default=0)
        side, origin = self._streams[index], torch.cuda.current_stream()
        side.wait_stream(origin)
        with torch.cuda.stream(side):
            result = work()
        self._out.append(fork := _Fork(work, index, origin, side.record_event()))

        def join() -> T:
            self._join(fork)
            return result

        return join

    def _join(self, fork: _Fork) -> None:
        if (current := torch.cuda.current_stream()) != fork.origin:
            current.wait_event(fork.done)
        elif fork in self._out:
            ending = [each for each in self._out[: self._out.index(fork) + 1] if each.origin == current]
            self._out = [each for each in self._out if each not in ending]
            for last in {each.side: each for each in ending}.values():
                current.wait_event(last.done)
