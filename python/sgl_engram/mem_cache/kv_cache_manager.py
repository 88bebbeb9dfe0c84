"""Allocating request slots and KV pages, and sharing full pages through the prefix cache."""

from array import array
from dataclasses import dataclass

from sgl_engram.mem_cache.host_cache import HostCache
from sgl_engram.mem_cache.host_pools import HostPools
from sgl_engram.mem_cache.radix_cache import CacheKey, Node, RadixCache, Tier
from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.mem_cache.state_pools import StatePools


@dataclass(eq=False, slots=True)
class Allocation:
    """What one running sequence holds. Only `KVCacheManager` changes it."""

    key: CacheKey
    slot: int
    pages: "array[int]"
    cached: int  # how many of the first pages belong to the cache; the others are the sequence's own
    node: Node  # locked: the end of its cached pages, or of those that its prefill will add


class KVCacheManager:
    """A page or slot may be reused while a forward that used it is in flight: the device runs work in order."""

    def __init__(
        self, pools: StatePools, routing: RoutingPool | None, caching: bool, host_pools: HostPools | None = None
    ) -> None:
        self.sizes = sizes = pools.sizes
        self.routing, self.page_size = routing, sizes.page_size
        host_pages, host_windows = host_pools.sizes if host_pools else (0, 0)
        self.device = Tier(0, range(sizes.pages), sizes.stored_windows if caching else 0)
        self.host = Tier(1, range(sizes.pages, sizes.pages + host_pages), host_windows)
        self.host_hit_tokens = 0  # since the start
        self._pools, self._caching = pools, caching
        self._cache = RadixCache(self.page_size, self.device, self.host, routing)
        self._host_cache = HostCache(self._cache, host_pools, pools.spec.cone, self.page_size) if host_pools else None
        self._free_slots = list(reversed(range(sizes.slots)))

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    @property
    def available_pages(self) -> int:
        return self.device.available

    @property
    def copying(self) -> bool:
        """Whether copies to or from the host are in flight. They lock their pages until `poll_copies` sees them end."""
        return self._host_cache is not None and self._host_cache.copying

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def match_prefix(self, key: CacheKey) -> int:
        """How many pages either tier has or a prefill is computing. Only tokens not matched before are compared."""
        self._match(key)
        return key.matched

    def is_being_computed(self, key: CacheKey) -> bool:
        """Whether a prefill under way will cache more of `key`'s prefix, as with the samples of one prompt."""
        return self._match(key).stored_end < key.matched

    def cached_pages(self, key: CacheKey, start: int, end: int) -> "array[int]":
        """Those of its pages in that range which the device has."""
        node = self._match(key)
        return self._cache.pages(node, self.device, start, min(end, key.matched))

    def fits(self, key: CacheKey, spare_pages: int) -> bool:
        """Whether a slot is free, and pages for all of `key`'s tokens would leave `spare_pages` available."""
        shared = min(self._cache.locked_length(self._match(key)), key.matched)
        return self.has_free_slot and self.pages_for(len(key.tokens)) - shared + spare_pages <= self.available_pages

    def load_back(self, key: CacheKey, spare_pages: int) -> bool:
        """Whether `key` should wait for a load from the host. One is started only if it `fits`."""
        if self._host_cache is None:
            return False
        return self._host_cache.load(key, self._match(key), self.fits(key, spare_pages), len(self._free_slots))

    def allocate(self, key: CacheKey, spare_pages: int) -> Allocation | None:
        """A slot, the prefix that the device has, and new pages for the other tokens. None unless it `fits`."""
        if not self.fits(key, spare_pages):
            return None
        cache = self._cache
        node = cache.lock_prefix(key, self._reusable_pages(key))
        node.users += 1
        pages = cache.pages(node, self.device, 0, node.end)
        new_pages = cache.take(self.device, self.pages_for(len(key.tokens)) - len(pages))
        allocation = Allocation(key, self._free_slots.pop(), pages + new_pages, len(pages), node)
        self._pools.map_pages(allocation.slot, 0, allocation.pages)
        return allocation

    def add_page(self, allocation: Allocation) -> None:
        """The caller has checked `available_pages`."""
        allocation.pages += self._cache.take(self.device, 1)
        self._pools.map_pages(allocation.slot, len(allocation.pages) - 1, allocation.pages[-1:])

    def cache_prefix(self, allocation: Allocation, length: int) -> None:
        """Insert the full pages below `length` into the cache. Where it has them already, use its copies."""
        cache, first, end = self._cache, allocation.cached, length // self.page_size
        if not self._caching or end <= first or allocation.node.detached:
            return
        if end > (shorter := allocation.node).end:
            allocation.node = cache.lock_prefix(allocation.key, end)
            allocation.node.users += 1
            self._unlock(shorter)
        allocation.cached = end
        if shared := cache.insert(allocation.node, self.device, first, allocation.pages[first:end]):
            allocation.pages[first : first + len(shared)] = shared
            self._pools.map_pages(allocation.slot, first, shared)
        if self._host_cache:
            self._host_cache.write_pages(allocation.node, end)

    def free(self, allocation: Allocation) -> None:
        self._unlock(allocation.node)
        self.device.release(allocation.pages[allocation.cached :])
        self._free_slots.append(allocation.slot)

    def invalidate(self, allocation: Allocation) -> None:
        """Evict a freed allocation's pages, from the last back to one that another sequence shares."""
        self._cache.discard_unshared(allocation.node)

    def save_window(self, allocation: Allocation, length: int) -> None:
        """Store the windows at the last page edge within `length`, which must still be in the rings."""
        windows, pages = self.device.windows, length // self.page_size
        if not 0 < pages <= allocation.cached or allocation.node.detached:
            return
        if (page := allocation.pages[pages - 1]) not in windows:
            if (window := windows.take()) is None:
                return
            self._pools.save_window(allocation.slot, pages * self.page_size, window)
            windows.put(page, window)
        window = self._use_window(page)
        if self._host_cache:
            self._host_cache.write_window(allocation.node, pages, window)

    def load_window(self, allocation: Allocation, after: int, until: int) -> int | None:
        """Fill the rings from the last stored window at an edge in (after, until], and return where to resume."""
        overlap = self._pools.spec.cone.overlap
        for pages in range(until // self.page_size, (after + overlap) // self.page_size, -1):
            if (page := allocation.pages[pages - 1]) in self.device.windows:
                self._pools.load_window(allocation.slot, pages * self.page_size, self._use_window(page))
                return pages * self.page_size - overlap
        return None

    def poll_copies(self) -> None:
        """All ranks call this once between two steps."""
        if self._host_cache:
            self._host_cache.poll()

    def wait_for_copies(self) -> None:
        if self._host_cache:
            self._host_cache.wait()

    def flush(self) -> None:
        """Empty both tiers. Running sequences and copies keep their pages, which nothing else can find any more."""
        self._cache.clear()

    def check_idle(self) -> None:
        """With nothing allocated, every slot, page and window must be accounted for once the copies have ended."""
        if self.copying:
            return
        counts = {"slots": (len(self._free_slots), self.sizes.slots)}
        for name, tier in (("", self.device), ("host ", self.host)):
            counts[f"{name}pages"] = tier.available, tier.capacity
            counts[f"{name}windows"] = tier.windows.capacity - tier.windows.leaked, tier.windows.capacity
        for name, (free, total) in counts.items():
            if free != total:
                raise RuntimeError(f"memory leaked: {free} of {total} {name} are free")

    def _reusable_pages(self, key: CacheKey) -> int:
        """Those before the last token, which has to be run for its logits."""
        return (len(key.tokens) - 1) // self.page_size if self._caching else 0

    def _match(self, key: CacheKey) -> Node:
        return self._cache.match(key, self._reusable_pages(key))

    def _unlock(self, node: Node) -> None:
        node.users -= 1
        self._cache.unlock(node)

    def _use_window(self, page: int) -> int:
        window = self.device.windows.use(page)
        if self._host_cache:
            self._host_cache.note_window_use(window)
        return window
