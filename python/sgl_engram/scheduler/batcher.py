"""Which requests hold memory, and which of their rows make up the next step."""

import itertools
from collections.abc import Iterator

from sgl_engram.batch.req import Req, Run
from sgl_engram.batch.schedule_batch import Span, max_mixed_rows
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.mem_cache.radix_cache import CacheKey
from sgl_engram.protocol.messages import Prefilled
from sgl_engram.scheduler.prefill_budget import PrefillBudget, StepLimits, mixed_work, work_of
from sgl_engram.scheduler.prefill_planner import PrefillPlanner
from sgl_engram.scheduler.waiting_queue import WaitingQueue


class Batcher:
    def __init__(
        self, kv_cache: KVCacheManager, planner: PrefillPlanner, limits: StepLimits, longest_prefix_first: bool
    ) -> None:
        self._kv_cache, self._planner = kv_cache, planner
        self._chunk, self._mixed_size = limits.rows, limits.mixed_size
        self.waiting = WaitingQueue(
            (lambda req: kv_cache.match_prefix(req.cache_key)) if longest_prefix_first else None
        )
        self.running: dict[Req, Run] = {}
        self.chunked_reqs: list[Req] = []  # running requests whose prefill is not all launched, by admission
        self._weight_epoch = 0

    def add(self, req: Req) -> None:
        self._set_epoch(req)
        self.waiting.add(req)

    def enter_epoch(self, weight_epoch: int) -> None:
        """Running requests keep their pages, but no request that is admitted later can find those."""
        if weight_epoch != self._weight_epoch:
            self._weight_epoch = weight_epoch
            self._kv_cache.flush()
            for req in self.waiting:
                self._set_epoch(req)

    def next_prefills(self, decode_rows: int | None) -> list[Span]:
        """Prompts in order, unless the first is too long for one step and shorter ones can pass it.

        With `decode_rows`, which may be 0 if other groups have them, streams are waiting and the step is kept short.
        """
        in_order = itertools.chain(self.chunked_reqs.copy(), self._admit(prefilled=False))
        if (first := next(in_order, None)) is None:
            return []
        budget = PrefillBudget(self._chunk, self._chunk)
        if decode_rows is not None:
            budget.rows = max_mixed_rows(self._chunk, self._mixed_size)
            budget.work = mixed_work(self._mixed_size, decode_rows, self._backlog())
        if budget.rows_for(first, self.running[first]) < self._rows_left(first):
            half = PrefillBudget(budget.rows // 2, budget.work / 2, budget.scores // 2)
            if passing := self._fill(half, self._passers(first)):
                for span in passing:
                    budget.charge(span)
                # It gets as much as they took, so that it is not starved, and little more, so that they end soon.
                budget.work = min(budget.work, max(sum(map(work_of, passing)), self._mixed_size / 4, 1))
                return self._fill(budget, iter([first])) + passing
        return self._fill(budget, itertools.chain([first], in_order))

    def admit_prefilled(self) -> list[tuple[Span, Prefilled]]:
        """The requests at the head of the queue that came with their state, each with its prompt's last row."""
        arrivals = []
        for req in self._admit(prefilled=True):
            assert req.prefilled is not None
            arrivals.append((Span(req, self.running[req], req.prompt_len - 1, req.prompt_len), req.prefilled))
            req.prefilled = None  # after a retraction this server prefills it, like any other
        return arrivals

    def decodable(self) -> list[Req]:
        """The requests that are owed a token beyond those in flight."""
        return [req for req, run in self.running.items() if run.prefill_end <= run.launched < req.max_len - 1]

    def decode_fits(self, rows: int) -> bool:
        available = self._kv_cache.available_pages
        if len(self.running) * self._kv_cache.pages_for(rows) <= available:
            return True
        return sum(self._pages_lacking(req, rows) for req in self.decodable()) <= available

    def next_decodes(self, rows: int) -> list[Span]:
        """Up to `rows` for each request. One sits out if its next page is still locked by a copy to the host."""
        spans, kv_cache, page_size = [], self._kv_cache, self._kv_cache.page_size
        for req in self.decodable():
            start = (run := self.running[req]).launched
            if start + rows > len(run.allocation.pages) * page_size:
                if (lacking := self._pages_lacking(req, rows)) > kv_cache.available_pages:
                    continue
                for _ in range(lacking):
                    kv_cache.add_page(run.allocation)
            run.launched = start + 1 if rows == 1 else min(start + rows, req.max_len - 1)
            spans.append(Span(req, run, start, run.launched))
        return spans

    def confirm(self, span: Span) -> None:
        """Note that a span's results are back and sound."""
        run = span.run
        run.confirmed = max(run.confirmed, span.end)
        if span.is_prefill:
            self._planner.cache_chunk(run, span.end)

    def release(self, req: Req, keep: bool = True) -> None:
        """Take `req` out, wherever it is. With `keep`, the cache gets what it has computed."""
        run = self.running.pop(req, None)
        if run is None:
            self.waiting.remove(req)
            return
        if keep:
            self._kv_cache.cache_prefix(run.allocation, run.confirmed)
            if run.confirmed > run.prefill_end:
                self._kv_cache.save_window(run.allocation, run.confirmed)
        self._kv_cache.free(run.allocation)
        req.run = None
        if req in self.chunked_reqs:
            self.chunked_reqs.remove(req)

    def retract(self, req: Req) -> None:
        """Send a running request back to wait. None of its rows may be in flight."""
        self.release(req)
        req.retractions += 1
        self.add(req)

    def _fill(self, budget: PrefillBudget, reqs: Iterator[Req]) -> list[Span]:
        """`reqs` may admit a request as it yields it, so it is only asked while there is room."""
        spans = []
        while not budget.spent and (req := next(reqs, None)):
            run = self.running[req]
            spans.append(span := self._launch(req, budget.rows_for(req, run)))
            budget.charge(span)
            if not run.prefilling:
                self.chunked_reqs.remove(req)
        return spans

    def _passers(self, first: Req) -> Iterator[Req]:
        """Requests of a higher priority than `first`, or of its own and at most half as long. The shortest lead."""
        limit = -first.priority, self._rows_left(first) // 2
        waiting = self.waiting.candidates() if self._kv_cache.has_free_slot else ()
        others = [req for req in (*self.chunked_reqs, *waiting) if req is not first and not req.prefilled]
        lengths = {req: (-req.priority, self._rows_left(req)) for req in others}
        for req in sorted((req for req, length in lengths.items() if length <= limit), key=lengths.__getitem__):
            if not req.run and self._admit_overdue() and not req.run and not self._must_wait(req):
                self._allocate(req)
            if req.run:
                yield req

    def _admit_overdue(self) -> bool:
        """Whether they all have their memory now, so that passing them no longer starves them."""
        overdue = itertools.filterfalse(self._planner.awaits_prefill, self.waiting.overdue())
        return all(not req.prefilled and not self._must_wait(req) and self._allocate(req) for req in overdue)

    def _backlog(self) -> Iterator[int]:
        """The rows left of each prompt that could run, in order."""
        waiting = self.waiting.candidates() if self._kv_cache.has_free_slot else ()
        return (self._rows_left(req) for req in itertools.chain(self.chunked_reqs, waiting) if not req.prefilled)

    def _rows_left(self, req: Req) -> int:
        """For a waiting request, going by its cached prefix alone."""
        if req.run:
            return req.run.prefill_end - req.run.launched
        return len(req.tokens) - self._kv_cache.match_prefix(req.cache_key) * self._kv_cache.page_size

    def _admit(self, prefilled: bool) -> Iterator[Req]:
        if not self._kv_cache.has_free_slot:
            return
        for req in self.waiting.candidates():
            if bool(req.prefilled) != prefilled:
                return
            if self._must_wait(req):
                if self._planner.awaits_prefill(req) or req not in self.waiting.overdue():
                    continue
                return  # others could evict what it loads, again and again
            if not self._allocate(req):
                return  # nobody passes a request that is waiting for memory
            yield req

    def _allocate(self, req: Req) -> bool:
        # A page of room for each running request keeps a newcomer from being retracted at once.
        allocation = self._kv_cache.allocate(req.cache_key, spare_pages=len(self.running))
        if allocation is None:
            return False
        self.waiting.admit(req)
        self.running[req] = req.run = self._planner.start(req, allocation)
        if req.run.prefilling:
            self.chunked_reqs.append(req)
        return True

    def _must_wait(self, req: Req) -> bool:
        return self._planner.must_wait(req, spare_pages=len(self.running))

    def _pages_lacking(self, req: Req, rows: int) -> int:
        run = self.running[req]
        return max(self._kv_cache.pages_for(min(run.launched + rows, req.max_len - 1)) - len(run.allocation.pages), 0)

    def _launch(self, req: Req, rows: int) -> Span:
        run = self.running[req]
        run.launched += rows
        return Span(req, run, run.launched - rows, run.launched)

    def _set_epoch(self, req: Req) -> None:
        if req.cache_key.weight_epoch != self._weight_epoch:
            req.cache_key = CacheKey(req.tokens, req.cache_key.salt, self._weight_epoch)
