"""The order in which waiting requests are admitted."""

import bisect
import time
from collections.abc import Callable, Iterator

from sgl_engram.batch.req import Req
from sgl_engram.disaggregation.start_queue import MAX_OVERTAKEN

_CONSIDERED, _MATCHED = 1024, 128  # bound the work of one step


class WaitingQueue:
    """By priority, then by `cached_pages` if that is given, then in round-robin order.

    The round-robin order serves one sample of each API request in a round, and within a round goes by arrival. So it
    is first come, first served for single requests, and a batch delays another client by a sample or two.
    """

    def __init__(self, cached_pages: Callable[[Req], int] | None) -> None:
        self._cached_pages = cached_pages
        self._by_priority: list[Req] = []
        self._by_round: list[Req] = []
        # A request's `overtaken` counts the admissions that passed it and all before it in `_by_round`, but none after.
        self._first_overtaken = 0  # so this is their sum

    def __len__(self) -> int:
        return len(self._by_round)

    def __iter__(self) -> Iterator[Req]:
        return iter(self._by_priority)

    def add(self, req: Req) -> None:
        """A retracted request has had its turn, so it goes before the others of its priority."""
        req.round = 0 if req.retractions else self._current_round() + 1 + req.batch_index
        bisect.insort(self._by_priority, req, key=_priority_order)
        bisect.insort(self._by_round, req, key=_round_order)
        if self._cached_pages:
            self._cached_pages(req)  # the first match is the costly one, and a step should not pay for many

    def remove(self, req: Req) -> None:
        self._remove(req, passes=0)

    def admit(self, req: Req) -> None:
        req.queue_seconds = req.queue_seconds or time.monotonic() - req.queued_at
        self._remove(req, passes=1)

    def candidates(self) -> Iterator[Req]:
        """The first few, best first. They may be admitted along the way."""
        ranked = self._by_priority[:_CONSIDERED]
        if cached_pages := self._cached_pages:
            due = self._current_round() + 1  # the samples of a batch share a prefix, and must not all pass others
            ranked[:_MATCHED] = sorted(
                ranked[:_MATCHED], key=lambda req: (-req.priority, req.round > due, -cached_pages(req))
            )
        offered, length = set[Req](), 0
        for req in ranked:
            while length != len(self):  # each admission may make others overdue
                length = len(self)
                overdue = [each for each in self.overdue() if each not in offered]
                offered.update(overdue)
                yield from (each for each in overdue if each.run is None)
            if req.run is None and req not in offered:
                yield req

    def overdue(self) -> list[Req]:
        """The oldest of those that no other may pass once they can start."""
        count, passes = 0, self._first_overtaken
        while passes >= MAX_OVERTAKEN and count < _MATCHED:
            count, passes = count + 1, passes - self._by_round[count].overtaken
        return self._by_round[:count]

    def _current_round(self) -> int:
        first = bisect.bisect_left(self._by_round, (1, 0), key=_round_order)
        return self._by_round[first].round if first < len(self._by_round) else 0

    def _remove(self, req: Req, passes: int) -> None:
        del self._by_priority[bisect.bisect_left(self._by_priority, _priority_order(req), key=_priority_order)]
        index = bisect.bisect_left(self._by_round, _round_order(req), key=_round_order)
        del self._by_round[index]
        if index:
            self._by_round[index - 1].overtaken += req.overtaken + passes
        self._first_overtaken += passes if index else -req.overtaken
        req.overtaken = 0


def rank(req: Req) -> tuple[int, int]:
    """The running request with the greatest is retracted first."""
    return -req.priority, req.arrival


def _priority_order(req: Req) -> tuple[int, int, int]:
    return -req.priority, req.round, req.arrival


def _round_order(req: Req) -> tuple[int, int]:
    return req.round, req.arrival
