"""Deciding when and where a prefill starts, and which rows each layer runs."""

from collections.abc import Callable
from typing import Literal

from sgl_engram.batch.req import Req, Run
from sgl_engram.batch.row_plan import RowPlan
from sgl_engram.configs.state import Cone
from sgl_engram.mem_cache.kv_cache_manager import Allocation, KVCacheManager
from sgl_engram.protocol.messages import ToFront
from sgl_engram.scheduler.cached_routing import CachedRouting


class PrefillPlanner:
    def __init__(
        self,
        cone: Cone,
        replay: Literal["exact", "bounded", "off"],
        kv_cache: KVCacheManager,
        send: Callable[[ToFront], None],
    ) -> None:
        self._cone, self._replay, self._kv_cache = cone, replay, kv_cache
        self._routing = CachedRouting(kv_cache, send)

    def begin_step(self) -> None:
        """Take in the host cache's copies that have ended."""
        self._kv_cache.poll_copies()
        self._routing.begin_step()

    def awaits_prefill(self, req: Req) -> bool:
        """Whether another request is computing more of its prefix, which may take many steps."""
        return not req.owes_scores and self._kv_cache.is_being_computed(req.cache_key)

    def must_wait(self, req: Req, spare_pages: int) -> bool:
        """Whether more of its prefix is about to be ready. Others may be admitted meanwhile."""
        kv_cache, key = self._kv_cache, req.cache_key
        if self.awaits_prefill(req):
            return True
        return not req.prefilled and (kv_cache.load_back(key, spare_pages) or self._routing.delays(req, spare_pages))

    def start(self, req: Req, allocation: Allocation) -> Run:
        """Plan a prefill of all of `req`'s tokens after the cached pages of `allocation`, or a stored window."""
        kv_cache, cone, last = self._kv_cache, self._cone, len(req.tokens) - 1
        cached = allocation.cached * kv_cache.page_size
        routed_from = self._first_unrouted(req, allocation)
        lacking = [row for row in (req.score_from if req.owes_scores else None, routed_from) if row is not None]
        if req.cached_tokens is None:
            req.cached_tokens = min([cached, *lacking])
            if req.cache_key.loaded_from is not None:
                kv_cache.host_hit_tokens += max(req.cached_tokens - req.cache_key.loaded_from * kv_cache.page_size, 0)
        req.cache_key.loaded_from = None

        if req.prefilled:
            return Run(allocation, RowPlan((), cached), last + 1, routed_from, launched=last + 1, confirmed=cached)

        first_result = min([last, *lacking])
        if self._replay == "off":
            first_result = min(first_result, cached)
        latest = min(cached, first_result)  # at which a stored window can be resumed
        if kv_cache.device.windows.capacity:  # those at the last page edge will be stored, so they must be whole
            first_result = min(first_result, last // kv_cache.page_size * kv_cache.page_size - cone.overlap - 1)
        # The cut follows the prompt alone, so that a retraction does not move it.
        bounded = self._replay == "bounded"
        decoder_floor = max(req.prompt_len - cone.window, 0) if bounded and not req.keep_all else 0
        plan = RowPlan.covering(cone, first_result, cached, decoder_floor)

        if bounded:  # a stored window's decoder layers may be another prompt's approximation
            latest = min(latest, plan.floors[1 + cone.last_source])
        start = kv_cache.load_window(allocation, plan.floors[0], latest) or plan.floors[0]
        return Run(allocation, plan, len(req.tokens), routed_from, launched=start, confirmed=cached)

    def cache_chunk(self, run: Run, end: int) -> None:
        """Cache a prefill up to `end`, so that a request which shares only its start need not wait for the rest."""
        kv_cache = self._kv_cache
        if end < run.prefill_end:  # the last page comes with its window, which the same prompt should wait for
            kv_cache.cache_prefix(run.allocation, min(end, run.prefill_end - 1 - kv_cache.page_size))
        else:
            kv_cache.cache_prefix(run.allocation, end)
            kv_cache.save_window(run.allocation, end - 1)  # where the same prompt, or its next turn, resumes

    def _first_unrouted(self, req: Req, allocation: Allocation) -> int | None:
        if req.route_from is None or (routing := self._kv_cache.routing) is None:
            return None
        page = req.route_from // self._kv_cache.page_size
        return (page + routing.complete_pages(allocation.pages[page : allocation.cached])) * self._kv_cache.page_size
