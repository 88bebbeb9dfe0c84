"""The order in which a decode server asks one prefill server for its requests' state."""

import bisect
from typing import NamedTuple

from sgl_engram.protocol.messages import Generate

MAX_OVERTAKEN = 256  # a request that this many later ones have passed goes first, so that none starves


class _Place(NamedTuple):
    by_round: tuple[int, int]
    by_priority: tuple[int, int, int]
    passes_before: int


class StartQueue:
    """By priority, then round-robin: a round serves one sample of each API request, so a batch delays others little.

    A request that has been passed `MAX_OVERTAKEN` times goes first, so that none starves.
    """

    def __init__(self) -> None:
        self._places: dict[int, _Place] = {}
        self._by_round: list[tuple[int, int]] = []  # each ends with the request's id, as in the next
        self._by_priority: list[tuple[int, int, int]] = []
        self._passes = 0  # how often a request has started ahead of the first in `_by_round`

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, number: int) -> bool:
        return number in self._places

    def add(self, request: Generate) -> None:
        by_round = (self._by_round[0][0] if self._by_round else 0) + 1 + request.batch_index, request.id
        place = self._places[request.id] = _Place(by_round, (-request.priority, *by_round), self._passes)
        bisect.insort(self._by_round, place.by_round)
        bisect.insort(self._by_priority, place.by_priority)

    def first(self) -> int:
        oldest = self._by_round[0][-1]
        overdue = self._passes - self._places[oldest].passes_before >= MAX_OVERTAKEN
        return oldest if overdue else self._by_priority[0][-1]

    def start(self, number: int) -> None:
        self._passes += number != self._by_round[0][-1]
        self.discard(number)

    def discard(self, number: int) -> None:
        if place := self._places.pop(number, None):
            del self._by_round[bisect.bisect_left(self._by_round, place.by_round)]
            del self._by_priority[bisect.bisect_left(self._by_priority, place.by_priority)]
