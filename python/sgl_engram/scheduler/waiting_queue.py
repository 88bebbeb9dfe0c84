"""The order in which waiting requests are admitted."""

import bisect
import time
from collections.abc import Callable, Iterator

from sgl_engram.batch.req import Req

MAX_OVERTAKEN = 256  # a request that this many later ones have passed goes first, so that none starves
_CONSIDERED = 128  # bounds the work of one admission


class WaitingQueue:
    """By priority, then by `head_start` if there is one, then by arrival. A retracted request keeps its place."""

    def __init__(self, head_start: Callable[[Req], int] | None) -> None:
        self._head_start = head_start
        self._ranked: list[Req] = []
        self._by_arrival: list[Req] = []

    def __len__(self) -> int:
        return len(self._ranked)

    def __iter__(self) -> Iterator[Req]:
        return iter(self._ranked)

    def add(self, req: Req) -> None:
        bisect.insort(self._ranked, req, key=rank)
        bisect.insort(self._by_arrival, req, key=_arrival)

    def remove(self, req: Req) -> None:
        del self._ranked[bisect.bisect_left(self._ranked, rank(req), key=rank)]
        del self._by_arrival[bisect.bisect_left(self._by_arrival, req.arrival, key=_arrival)]

    def admit(self, req: Req) -> None:
        if self._by_arrival[0] is not req:
            self._by_arrival[0].overtaken += 1
        req.queue_seconds = req.queue_seconds or time.monotonic() - req.queued_at
        self.remove(req)

    def candidates(self) -> Iterator[Req]:
        """The first few, best first. They may be admitted along the way."""
        ranked = self._ranked[:_CONSIDERED]
        if head_start := self._head_start:
            ranked.sort(key=lambda req: (-req.priority, -head_start(req)))
        for req in ranked:
            while self._by_arrival and (oldest := self._by_arrival[0]).overtaken >= MAX_OVERTAKEN:
                yield oldest
                if oldest.run is None:
                    return
            if req.run is None:
                yield req


def rank(req: Req) -> tuple[int, int]:
    return -req.priority, req.arrival


def _arrival(req: Req) -> int:
    return req.arrival
