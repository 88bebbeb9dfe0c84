"""CUDA graphs that may be broken by eager calls."""

import bisect
import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch

Live = TypeVar("Live")
T = TypeVar("T")


class BreakableGraph(Generic[Live]):
    """Captured segments with eager calls between them. Those alone see `Live`, the host's facts about a batch.

    Graphs that share a memory `pool` overwrite each other's intermediate tensors, so they must not run at once.
    """

    def __init__(self, pool: tuple[int, int], example: Live) -> None:
        self._pool, self._example = pool, example
        self._segments: list[torch.cuda.CUDAGraph] = []
        self._breaks: list[Callable[[Live], object]] = []

    def capture(self, work: Callable[[], T]) -> T:
        """Record `work` without running it. The current stream must not be the default one."""
        with _uncollected():
            self._begin()
            try:
                return work()
            finally:
                self._end()

    def eager(self, call: Callable[[Live], T]) -> T:
        """During capture: have each replay make `call` at this point. It must write its results to fixed buffers."""
        self._end()
        result = call(self._example)
        self._breaks.append(call)
        self._begin()
        return result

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


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A view that lets the memory be reused. That of a graph's pool stays valid while the graph lives."""
    if tensor.is_meta:
        return tensor
    held = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), tensor.device, held.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def decode_buckets(largest: int) -> list[int]:
    sizes = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, *range(64, largest, 32)]
    return [size for size in sizes if size < largest] + [largest]


def bucket_for(count: int, sizes: Sequence[int]) -> int:
    """The smallest of the ascending `sizes` that holds `count`."""
    return sizes[bisect.bisect_left(sizes, count)]


class Buckets(Generic[T]):
    """`work(size)` as a graph for each of some ascending sizes. It must take its inputs from fixed buffers."""

    def __init__(self, work: Callable[[int], T], sizes: Sequence[int], pool: tuple[int, int]) -> None:
        self.sizes = sizes
        self._graphs: dict[int, tuple[BreakableGraph[None], T]] = {}
        for size in reversed(sizes):
            work(size)  # compiles its kernels
        torch.cuda.empty_cache()  # a capture that runs short of memory cannot free any
        for size in reversed(sizes):  # the largest first, so that the others fit in its memory
            graph = BreakableGraph(pool, None)
            self._graphs[size] = graph, graph.capture(functools.partial(work, size))

    def __call__(self, count: int) -> T:
        """Replay the smallest that holds `count`. The result is only good until the pool's next replay."""
        graph, result = self._graphs[bucket_for(count, self.sizes)]
        graph.replay(None)
        return result


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Destroying a graph, such as a dead runner's that the collector finds, ruins any capture under way."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Graphs cannot be captured on the default stream."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()
    torch.cuda.empty_cache()
