"""Deciding where a prefill starts and which rows each layer runs."""

from typing import Literal

from sgl_engram.batch.req import Req, Run
from sgl_engram.batch.row_plan import RowPlan
from sgl_engram.configs.state import Cone
from sgl_engram.mem_cache.memory import Lease, Memory


class Planner:
    def __init__(self, cone: Cone, replay: Literal["exact", "bounded", "off"], memory: Memory) -> None:
        self._cone, self._replay, self._memory = cone, replay, memory

    def start(self, req: Req, lease: Lease) -> Run:
        """Plan a prefill of all of `req`'s tokens after the cached pages of `lease`, and load a window if one helps."""
        memory, cone, last = self._memory, self._cone, len(req.tokens) - 1
        cached = len(lease.path) * memory.page_size
        routed_from = self._first_unrouted(req, lease)
        lacking = [row for row in (req.score_from if req.owes_scores else None, routed_from) if row is not None]
        if req.cached_tokens is None:
            req.cached_tokens = min([cached, *lacking])

        if prefilled := req.prefilled:  # only now: after a retraction this server prefills it, like any other
            req.prefilled = None
            return Run(lease, RowPlan((), cached), last + 1, routed_from, last, cached, prefilled)

        first_result = min([last, *lacking])
        if self._replay == "off":
            first_result = min(first_result, cached)
        latest = min(cached, first_result)  # at which a stored window can be resumed
        if memory.windows.capacity:  # the windows at the last page edge will be stored, so they must be whole
            first_result = min(first_result, last // memory.page_size * memory.page_size - 1)
        # The cut follows the prompt alone, so that a retraction does not move it.
        bounded = self._replay == "bounded"
        decoder_floor = max(req.prompt_len - cone.window, 0) if bounded and not req.keep_all else 0
        plan = RowPlan.covering(cone, first_result, cached, decoder_floor)

        if bounded:  # a stored window's decoder layers may be another prompt's approximation
            latest = min(latest, plan.floors[1 + cone.last_source])
        start = memory.load_window(lease, plan.floors[0], latest) or plan.floors[0]
        return Run(lease, plan, len(req.tokens), routed_from, launched=start, confirmed=cached)

    def _first_unrouted(self, req: Req, lease: Lease) -> int | None:
        if req.route_from is None or (routing := self._memory.routing) is None:
            return None
        page = req.route_from // self._memory.page_size
        while page < len(lease.path) and routing.complete(lease.pages[page]):
            page += 1
        return page * self._memory.page_size
