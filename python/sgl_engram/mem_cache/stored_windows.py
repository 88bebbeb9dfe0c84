"""Which cached prefixes have their windows stored."""

from collections import OrderedDict

from sgl_engram.mem_cache.radix_cache import Node


class StoredWindows:
    """A bounded pool that only saves work: any window may be dropped, least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(capacity))
        self._by_node: OrderedDict[Node, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_node)

    def __contains__(self, node: Node) -> bool:
        return node in self._by_node

    def use(self, node: Node) -> int:
        """The index of the window at the end of `node`'s page. One is assigned if there is none."""
        if node not in self._by_node:
            self._by_node[node] = self._free.pop() if self._free else self._by_node.popitem(last=False)[1]
        self._by_node.move_to_end(node)
        return self._by_node[node]

    def drop(self, node: Node) -> None:
        if node in self._by_node:
            self._free.append(self._by_node.pop(node))
