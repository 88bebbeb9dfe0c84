"""Allocating request slots and KV pages, and sharing full pages through the prefix cache."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from sgl_engram.mem_cache.radix_cache import Node, RadixCache
from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.mem_cache.stored_windows import StoredWindows


@dataclass(frozen=True)
class CacheKey:
    """What identifies a sequence's pages in the cache. The request appends to `tokens`."""

    tokens: "array[int]"
    salt: str
    weight_epoch: int = 0  # counts the weight updates that have invalidated older pages
    matched: list[Node] = field(default_factory=list)  # kept, since a waiting request is matched before every step

    def page_key(self, page: int, page_size: int) -> Hashable:
        key = self.tokens[page * page_size : (page + 1) * page_size].tobytes()
        return key if page else (self.weight_epoch, self.salt, key)


@dataclass(frozen=True)
class Allocation:
    """What one running sequence holds. Only `KVCacheManager` changes the lists."""

    key: CacheKey
    slot: int
    pages: list[int]
    path: list[Node]  # the cache's nodes for the first pages; the others are the sequence's own


class KVCacheManager:
    """A page or slot may be reused while a forward that used it is in flight: the device runs work in order."""

    def __init__(self, pools: StatePools, routing: RoutingPool | None, caching: bool) -> None:
        self.sizes, self.routing, self.caching = pools.sizes, routing, caching
        self.page_size = pools.sizes.page_size
        self.cache = RadixCache()
        self.windows = StoredWindows(pools.sizes.stored_windows if caching else 0)
        self._pools = pools
        self._free_slots = list(reversed(range(pools.sizes.slots)))
        self._free_pages = list(reversed(range(pools.sizes.pages)))

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    @property
    def available_pages(self) -> int:
        return len(self._free_pages) + self.cache.evictable

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def match_prefix(self, key: CacheKey) -> int:
        """How many pages are cached before the last token, which has to be run for its logits."""
        pages = (len(key.tokens) - 1) // self.page_size
        self.cache.match(key.matched, lambda page: key.page_key(page, self.page_size), pages)
        return len(key.matched)

    def allocate(self, key: CacheKey, spare_pages: int) -> Allocation | None:
        """A slot, the cached prefix and new pages for the other tokens, if that leaves `spare_pages` available."""
        self.match_prefix(key)
        length, path = len(key.tokens), key.matched.copy()
        needed = self.pages_for(length) - sum(node.users > 0 for node in path)
        if not self._free_slots or needed + spare_pages > self.available_pages:
            return None
        self.cache.hold(path)
        allocation = Allocation(key, self._free_slots.pop(), [node.page for node in path], path)
        allocation.pages.extend(self._new_page() for _ in range(self.pages_for(length) - len(path)))
        self._pools.map_pages(allocation.slot, 0, allocation.pages)
        return allocation

    def add_page(self, allocation: Allocation) -> None:
        """The caller has checked `available_pages`."""
        allocation.pages.append(self._new_page())
        self._pools.map_pages(allocation.slot, len(allocation.pages) - 1, allocation.pages[-1:])

    def cache_prefix(self, allocation: Allocation, length: int) -> None:
        """Insert the full pages below `length` into the cache. Where it has them already, use its copies."""
        first, end = len(allocation.path), length // self.page_size
        if not self.caching or end <= first:
            return
        for index in range(first, end):
            own = allocation.pages[index]
            cached = self.cache.extend(allocation.path, allocation.key.page_key(index, self.page_size), own).page
            if cached != own:
                if self.routing:
                    self.routing.merge(own, cached)
                allocation.pages[index] = cached
                self._free_pages.append(own)
        self._pools.map_pages(allocation.slot, first, allocation.pages[first:end])

    def free(self, allocation: Allocation) -> None:
        self.cache.release(allocation.path)
        self._free_pages.extend(allocation.pages[len(allocation.path) :])
        self._free_slots.append(allocation.slot)

    def invalidate(self, allocation: Allocation) -> None:
        """Evict a freed allocation's pages, from the last back to one that another sequence shares."""
        for node in reversed(allocation.path):
            if node.users or node.children:
                break
            self._free_pages.append(self._evict(node))

    def save_window(self, allocation: Allocation, length: int) -> None:
        """Store the windows at the last page edge within `length`, which is cached and still in the rings."""
        pages = length // self.page_size
        if self.windows.capacity and pages:
            node = allocation.path[pages - 1]
            known = node in self.windows
            window = self.windows.use(node)
            if not known:
                self._pools.save_window(allocation.slot, pages * self.page_size, window)

    def load_window(self, allocation: Allocation, after: int, until: int) -> int | None:
        """Fill the rings from the last stored window at an edge in (after, until], and return that edge."""
        for pages in range(until // self.page_size, after // self.page_size, -1):
            if (node := allocation.path[pages - 1]) in self.windows:
                self._pools.load_window(allocation.slot, pages * self.page_size, self.windows.use(node))
                return pages * self.page_size
        return None

    def flush(self) -> None:
        while self.cache.evictable:
            self._free_pages.append(self._evict())

    def check_idle(self) -> None:
        """With nothing allocated, every slot and page must be accounted for."""
        slots, pages = len(self._free_slots), self.available_pages
        if (slots, pages) != (self.sizes.slots, self.sizes.pages):
            raise RuntimeError(
                f"memory leaked: {slots} of {self.sizes.slots} slots and {pages} of {self.sizes.pages} pages are free"
            )

    def _new_page(self) -> int:
        page = self._free_pages.pop() if self._free_pages else self._evict()
        if self.routing:
            self.routing.clear(page)
        return page

    def _evict(self, node: Node | None = None) -> int:
        node = self.cache.evict(node)
        self.windows.drop(node)
        return node.page
