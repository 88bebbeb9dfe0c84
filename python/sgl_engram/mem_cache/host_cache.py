"""The prefix cache's host tier: what is copied when, and taking in the copies that have ended."""

from array import array
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from sgl_engram.configs.state import Cone
from sgl_engram.mem_cache.host_pools import Fence, HostPools, Indices
from sgl_engram.mem_cache.radix_cache import CacheKey, Node, RadixCache, Tier

_IDLE_WAIT_S = 0.001  # for which a new request may go unread


@dataclass(eq=False)
class _Copy:
    """Its nodes and source windows stay locked, and no request can use its targets, until it has ended."""

    pages: Indices = field(default_factory=Indices)
    windows: Indices = field(default_factory=Indices)
    nodes: list[Node] = field(default_factory=list)
    on_end: list[Callable[[], object]] = field(default_factory=list)


@dataclass(frozen=True)
class _Boundary:
    """A point between two steps. Work on the device that uses what was given up before it is behind its fence."""

    fence: Fence
    released_pages: int
    unlocked_pages: int
    used_windows: set[int] = field(default_factory=set)  # from then until the next


class HostCache:
    """Write-through: pages go to the host as soon as they are cached, so that eviction never waits for a copy.

    A copy ends in the first step in which it has ended on every rank. So the ranks keep identical trees, and none
    reads the memory that they share before it is written.
    """

    def __init__(self, cache: RadixCache, pools: HostPools, cone: Cone, page_size: int) -> None:
        self._cache, self._pools, self._device, self._host = cache, pools, cache.device, cache.host
        self._replayed_pages = -(-cone.layers * (cone.window - 1) // page_size)  # an older window saves no rows
        self._write = _Copy()  # a step's writes are started together
        self._in_flight: dict[_Copy, Future[None]] = {}
        self._loading: set[int] = set()  # for each load, the first host page that it reads, or that of its window
        self._previous = self._latest = self._boundary()

    @property
    def copying(self) -> bool:
        return bool(self._in_flight or self._write.nodes)

    def write_pages(self, node: Node, end: int) -> None:
        """Copy those of a locked path's first `end` pages that the host lacks, as far as it has room."""
        cache, first = self._cache, self._cache.length(node, self._host)
        if (count := min(end - first, self._host.available)) > 0:
            targets = array("i", sorted(cache.take(self._host, count)))  # consecutive pages are one DMA transfer
            cache.insert(node, self._host, first, targets)  # nothing loads them while the device's are locked
            self._write.pages.add(cache.pages(node, self._device, first, first + count), self._host_rows(targets))
            self._hold(self._write, node)

    def write_window(self, node: Node, end: int, window: int) -> None:
        """Copy the device's `window` at the end of a locked path's first `end` pages."""
        if self._cache.length(node, self._host) < end or self._device.windows.locks[window]:  # or it is on its way
            return
        windows, page = self._host.windows, self._page(node, self._host, end - 1)
        if page in windows:
            windows.use(page)
        elif (target := windows.take()) is not None:
            self._write.windows.add([window], [target])
            self._write.on_end.append(lambda: windows.put(page, target))
            self._hold_window(self._write, self._device, window)
            self._hold(self._write, node)

    def load(self, key: CacheKey, node: Node, fits: bool, max_loads: int) -> bool:
        """Whether `key` should wait for the part of its match that only the host has."""
        cache = self._cache
        first, end = (min(cache.length(node, tier), key.matched) for tier in (self._device, self._host))
        window_end = self._missing_window(node, first, end)
        if first >= end and not window_end:
            return False
        name = self._page(node, self._host, first if first < end else window_end - 1)
        if name in self._loading:
            return True
        if not fits or (first >= end and key.loaded_from is not None):  # a window is not worth a second wait
            return False
        if len(self._loading) >= max_loads:  # more would evict each other before their requests get a slot
            return True
        window = self._device.windows.take() if window_end else None
        if first >= end and window is None:
            return False

        copy = _Copy(nodes=[node := cache.lock_prefix(key, end)], on_end=[lambda: self._loading.remove(name)])
        self._loading.add(name)
        key.loaded_from = first if key.loaded_from is None else min(first, key.loaded_from)
        in_use = first < end and self._add_pages(copy, node, first, end)
        if window is not None:
            self._add_window(copy, node, window_end, window)
            in_use |= window in self._previous.used_windows or window in self._latest.used_windows
        # Waiting for the step in flight would cost the request one more step, so it is done only if that needs it.
        fence = self._pools.fence() if in_use else self._previous.fence
        self._in_flight[copy] = self._pools.load(copy.pages, copy.windows, fence)
        return True

    def note_window_use(self, window: int) -> None:
        """The steps' stream has been told to read or write it."""
        self._latest.used_windows.add(window)

    def poll(self) -> None:
        self._previous, self._latest = self._latest, self._boundary()
        if self._write.nodes:
            copy, self._write = self._write, _Copy()
            self._in_flight[copy] = self._pools.write(copy.pages, copy.windows, self._latest.fence)
        if not self._in_flight:
            return
        ended = self._pools.ended(list(self._in_flight.values()))
        for copy in [copy for copy, has_ended in zip(self._in_flight, ended, strict=True) if has_ended]:
            del self._in_flight[copy]
            for action in copy.on_end:
                action()
            for node in copy.nodes:
                self._cache.unlock(node)

    def wait(self) -> None:
        """For a moment, or until a copy ends on this rank."""
        if self._in_flight:
            wait(self._in_flight.values(), _IDLE_WAIT_S, FIRST_COMPLETED)

    def _boundary(self) -> _Boundary:
        return _Boundary(self._pools.fence(), self._device.released, self._device.unlocked)

    def _missing_window(self, node: Node, on_device: int, on_host: int) -> int:
        """After how many pages the last useful window of a path lies, if only the host has it. Otherwise 0."""
        first = max(max(on_device, on_host) - self._replayed_pages, 0)
        ends = []
        for tier, length in ((self._device, on_device), (self._host, on_host)):
            pages = enumerate(self._cache.pages(node, tier, first, length), first + 1)
            ends.append(max((end for end, page in pages if page in tier.windows), default=0))
        return ends[1] if ends[1] > ends[0] else 0

    def _add_pages(self, copy: _Copy, node: Node, first: int, end: int) -> bool:
        """Returns whether the step in flight may be using a target. Those are avoided if others can be evicted."""
        cache, device = self._cache, self._device
        released = min(device.released - self._previous.released_pages, len(device.free))  # which are taken last
        unlocked = min(device.unlocked - self._previous.unlocked_pages, device.evictable)  # which are evicted last
        cache.evict(device, min(end - first + released - len(device.free), device.evictable - unlocked))
        targets = cache.take(device, end - first)
        copy.pages.add(targets, self._host_rows(cache.pages(node, self._host, first, end)))
        copy.on_end.append(lambda: cache.insert(node, device, first, targets))
        return len(device.free) < released or device.evictable < unlocked

    def _add_window(self, copy: _Copy, node: Node, end: int, target: int) -> None:
        source = self._host.windows.use(self._page(node, self._host, end - 1))
        copy.windows.add([target], [source])
        copy.on_end.append(lambda: self._device.windows.put(self._page(node, self._device, end - 1), target))
        self._hold_window(copy, self._host, source)

    def _hold(self, copy: _Copy, node: Node) -> None:
        self._cache.lock(node)
        copy.nodes.append(node)

    def _hold_window(self, copy: _Copy, tier: Tier, window: int) -> None:
        tier.windows.locks[window] += 1
        copy.on_end.append(lambda: tier.windows.locks.subtract([window]))

    def _page(self, node: Node, tier: Tier, index: int) -> int:
        return self._cache.pages(node, tier, index, index + 1)[0]

    def _host_rows(self, pages: "array[int]") -> list[int]:
        return [page - self._device.capacity for page in pages]
