"""Which pages hold which prefixes: a radix tree over runs of pages, evicted least recently used first."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.mem_cache.stored_windows import StoredWindows


@dataclass(eq=False, slots=True)
class Node:
    """A run of whole pages. Each tier has its first few, and has any only if it has all of the parent's.

    Pages that no tier has are being computed, by a prefill that has locked the node.
    """

    parent: "Node | None"
    edge: Hashable  # its key among the parent's children
    start: int  # the index in a sequence of its first page
    end: int
    tokens: bytearray
    pages: "tuple[array[int], array[int]]" = field(default_factory=lambda: (array("i"), array("i")))  # by tier
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    locks: int = 0  # its own, and one for each locked child
    users: int = 0  # running sequences whose path ends here
    detached: bool = False  # no match finds it, and its pages are freed with its last lock

    @property
    def stored_end(self) -> int:
        return self.start + max(map(len, self.pages))


@dataclass(eq=False, slots=True)
class CacheKey:
    """What identifies a sequence's pages in the cache. The request appends to `tokens`."""

    tokens: "array[int]"
    salt: str
    weight_epoch: int = 0  # counts the weight updates that have invalidated older pages
    # A waiting request is matched before every step, so each match resumes where the one before ended.
    node: Node | None = None
    matched: int = 0  # pages
    loaded_from: int | None = None  # the first page that was loaded from the host for its next admission


class Tier:
    """The pages of the device or of the host. No two tiers use the same page numbers."""

    def __init__(self, index: int, pages: range, windows: int) -> None:
        self.index, self.capacity = index, len(pages)
        self.free = array("i", reversed(pages))  # taken from the end
        self.windows = StoredWindows(windows)
        self.lru: OrderedDict[Node, None] = OrderedDict()  # unlocked nodes, oldest first and children before parents
        self.evictable = 0  # their pages
        self.released = self.unlocked = 0  # pages that have become free, and evictable, since the start

    @property
    def available(self) -> int:
        return len(self.free) + self.evictable

    def release(self, pages: "array[int]") -> None:
        """They are reused last, since the step in flight may still use them."""
        if pages:
            self.windows.drop(pages)
            self.free[:0] = pages[::-1]
            self.released += len(pages)


class RadixCache:
    """No operation takes a step for each page: tokens are compared with memcmp, and pages move as arrays."""

    def __init__(self, page_size: int, device: Tier, host: Tier, routing: RoutingPool | None) -> None:
        self.root = Node(None, None, 0, 0, bytearray())
        self.device, self.host = self._tiers = device, host
        self._page_size, self._page_bytes, self._routing = page_size, page_size * array("i").itemsize, routing

    def match(self, key: CacheKey, limit: int) -> Node:
        """The node in which the tree's longest prefix of `key` ends. Sets `key.matched`, to at most `limit`."""
        node, matched = key.node or self.root, min(key.matched, limit)
        while node.parent and (node.detached or matched <= node.start):
            node, matched = node.parent, min(matched, node.start)
        matched = min(matched, node.end)
        while True:
            matched = self._common_pages(node, key, matched, min(node.end, limit))
            if not node.end == matched < limit or not (child := node.children.get(self._edge(key, matched))):
                key.node, key.matched = node, matched
                return node
            node, matched = child, matched + 1

    def lock_prefix(self, key: CacheKey, end: int) -> Node:
        """Lock a node that ends with `key`'s first `end` pages. The caller is to compute those that no tier has."""
        node = self.match(key, end)
        if key.matched < node.end:
            node = self._split(node, key.matched)
        if node.end < end:
            tokens = bytearray(key.tokens[node.end * self._page_size : end * self._page_size])
            child = Node(node, self._edge(key, node.end), node.end, end, tokens)
            node.children[child.edge] = child
            node = child
        key.node, key.matched = node, end
        self.lock(node)
        return node

    def lock(self, leaf: Node) -> None:
        """Keep its whole path from eviction. This stops at the first node that was locked already."""
        for node in _upwards(leaf):
            node.locks += 1
            if node.locks > 1:
                return
            self._leave_lru(node)

    def unlock(self, leaf: Node) -> None:
        for node in _upwards(leaf):
            node.locks -= 1
            if node.locks:
                return
            if node.detached:
                self._release(node)
            self._trim(node)
            for tier in self._tiers:
                if pages := node.pages[tier.index]:
                    tier.lru[node] = None
                    tier.evictable += len(pages)
                    tier.unlocked += len(pages)

    def length(self, leaf: Node, tier: Tier) -> int:
        """How many pages of the path `tier` has."""
        return next((node.start + len(pages) for node in _upwards(leaf) if (pages := node.pages[tier.index])), 0)

    def locked_length(self, leaf: Node) -> int:
        """How many pages of the path are locked on the device."""
        return self.length(next((node for node in _upwards(leaf) if node.locks), self.root), self.device)

    def pages(self, leaf: Node, tier: Tier, start: int, end: int) -> "array[int]":
        runs = [
            node.pages[tier.index][max(start - node.start, 0) : end - node.start]
            for node in _upwards(leaf, start)
            if node.start < end
        ]
        return array("i", b"".join(reversed(runs)))

    def insert(self, leaf: Node, tier: Tier, start: int, pages: "array[int]") -> "array[int]":
        """Give a locked path its `pages` from index `start`, up to which `tier` has it.

        The first few may be there already. They are freed, and the tree's copies of them are returned.
        """
        end, present = start + len(pages), self.length(leaf, tier)
        for node in _upwards(leaf, present):
            own = node.pages[tier.index]
            own += pages[node.start + len(own) - start : node.end - start]
        kept = self.pages(leaf, tier, start, min(present, end))
        if self._routing and tier is self.device:
            self._routing.merge(pages[: len(kept)], kept)
            if on_host := self.pages(leaf, self.host, present, end):
                self._routing.merge(on_host, pages[len(kept) :][: len(on_host)])
        tier.release(pages[: len(kept)])
        return kept

    def take(self, tier: Tier, count: int) -> "array[int]":
        """Free pages, and then evicted ones. The caller has checked `tier.available`."""
        self.evict(tier, count - len(tier.free))
        first = len(tier.free) - count
        pages = tier.free[first:][::-1]
        del tier.free[first:]
        if self._routing:
            self._routing.clear(pages)
        return pages

    def evict(self, tier: Tier, count: int) -> None:
        while count > 0:
            node = next(iter(tier.lru))
            own = node.pages[tier.index]
            kept = max(len(own) - count, 0)
            pages = own[kept:]
            del own[kept:]
            if not kept:
                del tier.lru[node]
            if self._routing and tier is self.device:
                on_host = node.pages[self.host.index][kept : kept + len(pages)]
                self._routing.merge(pages[: len(on_host)], on_host)
            tier.windows.drop(pages)
            tier.free += pages[::-1]
            tier.evictable -= len(pages)
            count -= len(pages)
            self._trim(node)

    def discard_unshared(self, leaf: Node) -> None:
        """Remove a path from both tiers, from its end back to a node that another sequence shares."""
        for node in _upwards(leaf):
            if node.users or node.children:
                return
            self._discard(node)

    def clear(self) -> None:
        """Whoever has locked pages keeps them, but no later match finds them."""
        nodes = list(self.root.children.values())
        for node in nodes:
            nodes += node.children.values()
            self._discard(node)

    def _edge(self, key: CacheKey, page: int) -> Hashable:
        tokens = key.tokens[page * self._page_size : (page + 1) * self._page_size].tobytes()
        return tokens if page else (key.weight_epoch, key.salt, tokens)

    def _common_pages(self, node: Node, key: CacheKey, start: int, end: int) -> int:
        """The first page from `start` on in which the two differ, or `end`. It gallops, and then bisects."""
        size, stride = self._page_size, 1
        with memoryview(key.tokens) as tokens:
            while stride := min(stride, end - start):
                offset = (start - node.start) * self._page_bytes
                if node.tokens.startswith(tokens[start * size : (start + stride) * size], offset):
                    start, stride = start + stride, stride * 8
                else:
                    end, stride = start + stride - 1, stride // 2
        return start

    def _split(self, node: Node, page: int) -> Node:
        """Returns the new first part, which the caller must lock. `node` stays the rest, so its locks still hold."""
        assert node.parent
        count, cut = page - node.start, (page - node.start) * self._page_bytes
        pages = node.pages[0][:count], node.pages[1][:count]
        first = Node(node.parent, node.edge, node.start, page, node.tokens[:cut], pages, locks=min(node.locks, 1))
        for own in node.pages:
            del own[:count]
        del node.tokens[:cut]
        node.parent.children[node.edge] = first
        node.parent, node.edge, node.start = first, bytes(node.tokens[: self._page_bytes]), page
        first.children[node.edge] = node
        for tier in self._tiers:
            if node in tier.lru:
                tier.lru[first] = None
                if not node.pages[tier.index]:
                    del tier.lru[node]
        return first

    def _trim(self, node: Node) -> None:
        """Cut an unlocked node back to the pages that some tier has."""
        node.end = node.stored_end
        del node.tokens[(node.end - node.start) * self._page_bytes :]
        if not node.tokens:
            self._detach(node)

    def _discard(self, node: Node) -> None:
        self._detach(node)
        if not node.locks:
            self._leave_lru(node)
            self._release(node)
            self._trim(node)

    def _detach(self, node: Node) -> None:
        if node.parent and not node.detached:
            node.detached = True
            del node.parent.children[node.edge]

    def _leave_lru(self, node: Node) -> None:
        for tier in self._tiers:
            if node in tier.lru:
                del tier.lru[node]
                tier.evictable -= len(node.pages[tier.index])

    def _release(self, node: Node) -> None:
        for tier in self._tiers:
            tier.release(node.pages[tier.index])
            del node.pages[tier.index][:]


def _upwards(node: Node, start: int = 0) -> Iterator[Node]:
    """The nodes of a path that reach past its first `start` pages, last first."""
    while node.parent and (node.end > start or not start):
        yield node
        node = node.parent
