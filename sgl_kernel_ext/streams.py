"""Running independent ops side by side."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.cuda.streams import Event, Stream

T = TypeVar("T")


class Streams:
    """Runs forked work at once, on the current stream."""

    def fork(self, work: Callable[[], T]) -> Callable[[], T]:
        """Start `work`. The returned function waits for it and gives its result. Other forked work may call that too.

        The caller must wait for it, for something that it forks later, or for all. `work` may be called only then, so
        its variables must not be rebound meanwhile.
        """
        result = work()
        return lambda: result

    def join_all(self) -> None:
        """Wait for everything that has been forked, as a graph must before it breaks or ends."""

    @property
    def background(self) -> "Streams":
        """For work that stays out long. It keeps none of these streams, and runs in the order in which it is forked."""
        return self


@dataclass(eq=False)
class _Fork(Generic[T]):
    work: Callable[[], T]  # which keeps its inputs' memory from being reused
    side: Stream
    origin: Stream
    forked: Event
    kept: list[torch.UntypedStorage]  # see `SideStreams._results`

    @functools.cached_property
    def launched(self) -> tuple[T, Event]:
        """The work's result, and the event of its end."""
        self.side.wait_event(self.forked)
        with torch.cuda.stream(self.side):
            return self.work(), self.side.record_event()


class SideStreams(Streams):
    """Runs forked work on other streams, which pays when each op is too small to fill the GPU.

    A join takes in all earlier forks too.

    For graphs, work is `deferred`: it still follows only what preceded its fork, but is captured at its join. The
    kernel after the join gets its early launch (PDL) only if the main branch was captured first.
    """

    def __init__(self, count: int = 8, *, deferred: bool = False) -> None:
        self._streams, self._deferred = [torch.cuda.Stream() for _ in range(count)], deferred
        self._out: list[_Fork[Any]] = []
        # Of earlier forks. The main branch may read them after a later fork, whose work must not get their memory.
        self._results = weakref.WeakSet[torch.UntypedStorage]()

    @functools.cached_property
    def background(self) -> Streams:
        return SideStreams(1)

    def fork(self, work: Callable[[], T]) -> Callable[[], T]:
        # The allocator keeps each stream's memory apart, so the same work should come back to the same stream.
        free = [side for side in self._streams if all(each.side is not side for each in self._out)]
        origin = torch.cuda.current_stream()
        fork = _Fork(work, (free or self._streams)[0], origin, origin.record_event(), [])
        if self._deferred and free:
            fork.kept += self._results
        else:
            self._launch([*self._out, fork])
        self._out.append(fork)
        return functools.partial(self._join, fork)

    def join_all(self) -> None:
        if self._out:
            self._join(self._out[-1])

    def _launch(self, forks: list[_Fork[Any]]) -> None:
        for fork in forks:
            result, _ = fork.launched
            fork.kept.clear()
            parts = result if isinstance(result, tuple) else (result,)
            self._results.update(part.untyped_storage() for part in parts if isinstance(part, torch.Tensor))

    def _join(self, fork: _Fork[T]) -> T:
        earlier = self._out[: self._out.index(fork) + 1] if fork in self._out else []
        self._launch(earlier)
        result, done = fork.launched
        if (current := torch.cuda.current_stream()) != fork.origin:
            current.wait_event(done)
        else:
            ending = [each for each in earlier if each.origin == current]
            self._out = [each for each in self._out if each not in ending]
            for last in {each.side: each for each in ending}.values():
                current.wait_event(last.launched[1])
        return result
