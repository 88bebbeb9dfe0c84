"""CUDA graphs that may be broken by eager calls."""

import warnings
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Live = TypeVar("Live")
T = TypeVar("T")


class BreakableGraph(Generic[Live]):
    """Captured segments with eager calls between them. Those alone see `Live`, the host's facts about a batch.

    Graphs that share a memory `pool` overwrite each other's intermediate tensors, so they must not run at once.
    """

    def __init__(self, pool: tuple[int, int]) -> None:
        self._pool = pool
        self._segments: list[torch.cuda.CUDAGraph] = []
        self._breaks: list[Callable[[Live], None]] = []

    def capture(self, work: Callable[[], T]) -> T:
        """Record `work` without running it. The current stream must not be the default one."""
        self._begin()
        try:
            return work()
        finally:
            self._end()

    def eager(self, call: Callable[[Live], None]) -> None:
        """During capture: have each replay make `call` at this point. It must write into tensors that exist now."""
        self._end()
        self._breaks.append(call)
        self._begin()

    def replay(self, live: Live) -> None:
        self._segments[0].replay()
        for call, segment in zip(self._breaks, self._segments[1:], strict=True):
            call(live)
            segment.replay()

    def _begin(self) -> None:
        self._segments.append(torch.cuda.CUDAGraph())
        self._segments[-1].capture_begin(self._pool, capture_error_mode="thread_local")  # type: ignore[arg-type]

    def _end(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._segments[-1].capture_end()
