"""Deciding where a prefill starts and which rows each layer runs."""

from typing import Literal

from sgl_engram.batch.req import Req, Run
from sgl_engram.batch.row_plan import RowPlan
from sgl_engram.configs.state import Cone
from sgl_engram.mem_cache.kv_cache_manager import Allocation, KVCacheManager


class PrefillPlanner:
    def __init__(self, cone: Cone, replay: Literal["exact", "bounded", "off"], kv_cache: KVCacheManager) -> None:
        self._cone, self._replay, self._kv_cache = cone, replay, kv_cache

    def start(self, req: Req, allocation: Allocation) -> Run:
        """Plan a prefill of all of `req`'s tokens after the cached pages of `allocation`, or a stored window."""
        kv_cache, cone, last = self._kv_cache, self._cone, len(req.tokens) - 1
        cached = len(allocation.path) * kv_cache.page_size
        routed_from = self._first_unrouted(req, allocation)
        lacking = [row for row in (req.score_from if req.owes_scores else None, routed_from) if row is not None]
        if req.cached_tokens is None:
            req.cached_tokens = min([cached, *lacking])

        if req.prefilled:
            return Run(allocation, RowPlan((), cached), last + 1, routed_from, launched=last + 1, confirmed=cached)

        first_result = min([last, *lacking])
        if self._replay == "off":
            first_result = min(first_result, cached)
        latest = min(cached, first_result)  # at which a stored window can be resumed
        if kv_cache.windows.capacity:  # the windows at the last page edge will be stored, so they must be whole
            first_result = min(first_result, last // kv_cache.page_size * kv_cache.page_size - 1)
        # The cut follows the prompt alone, so that a retraction does not move it.
        bounded = self._replay == "bounded"
        decoder_floor = max(req.prompt_len - cone.window, 0) if bounded and not req.keep_all else 0
        plan = RowPlan.covering(cone, first_result, cached, decoder_floor)

        if bounded:  # a stored window's decoder layers may be another prompt's approximation
            latest = min(latest, plan.floors[1 + cone.last_source])
        start = kv_cache.load_window(allocation, plan.floors[0], latest) or plan.floors[0]
        return Run(allocation, plan, len(req.tokens), routed_from, launched=start, confirmed=cached)

    def _first_unrouted(self, req: Req, allocation: Allocation) -> int | None:
        if req.route_from is None or (routing := self._kv_cache.routing) is None:
            return None
        page = req.route_from // self._kv_cache.page_size
        while page < len(allocation.path) and routing.complete(allocation.pages[page]):
            page += 1
        return page * self._kv_cache.page_size
