"""Which requests hold memory, and which of their rows make up the next step."""

import math
from collections.abc import Iterator

from sgl_engram.batch.req import Req, Run
from sgl_engram.batch.schedule_batch import Span
from sgl_engram.mem_cache.kv_cache_manager import CacheKey, KVCacheManager
from sgl_engram.protocol.messages import Prefilled
from sgl_engram.scheduler.prefill_planner import PrefillPlanner
from sgl_engram.scheduler.waiting_queue import WaitingQueue

# Top and named logprobs of prompts in one step. Each becomes Python objects in two processes, while all streams wait.
MAX_SCORES = 1 << 18


class Batcher:
    def __init__(
        self, kv_cache: KVCacheManager, planner: PrefillPlanner, chunk: int, longest_prefix_first: bool
    ) -> None:
        self._kv_cache, self._planner, self._chunk = kv_cache, planner, chunk
        self.waiting = WaitingQueue(
            (lambda req: kv_cache.match_prefix(req.cache_key)) if longest_prefix_first else None
        )
        self.running: dict[Req, Run] = {}
        self.chunked_req: Req | None = None  # the one running request whose prefill is not all launched
        self._unpublished: set[Req] = set()  # running requests whose prefill is not yet in the cache
        self._weight_epoch = 0

    def add(self, req: Req, sent_in_epoch: int) -> None:
        """State that another server has computed may be as old as its request. All else is computed from now on."""
        _date(req, sent_in_epoch if req.prefilled else self._weight_epoch)
        self.waiting.add(req)

    def enter_epoch(self, weight_epoch: int) -> None:
        """Running requests keep their pages, but no request that is admitted later can find those."""
        if weight_epoch != self._weight_epoch:
            self._weight_epoch = weight_epoch
            self._kv_cache.flush()
            for req in self.waiting:
                if not req.prefilled:
                    _date(req, weight_epoch)

    def next_prefills(self) -> list[Span]:
        """The rest of the chunked request, then as many new ones as the chunk and the memory hold."""
        admitted, spans, rows, scores = self._admit(prefilled=False), [], self._chunk, MAX_SCORES
        while rows and scores > 0 and (req := self.chunked_req or next(admitted, None)):
            run = self.running[req]
            spans.append(span := self._launch(req, min(rows, _prefill_limit(req, run, scores) - run.launched)))
            rows -= span.end - span.start
            scores -= len(span.scored) * req.scores_per_row
            self.chunked_req = req if run.prefilling else None
        return spans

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
        return sum(self._pages_lacking(req, rows) for req in self.decodable()) <= self._kv_cache.available_pages

    def next_decodes(self, rows: int) -> list[Span]:
        """Up to `rows` for each request. The caller has checked `decode_fits`."""
        reqs = self.decodable()
        for req in reqs:
            for _ in range(self._pages_lacking(req, rows)):
                self._kv_cache.add_page(self.running[req].allocation)
        return [self._launch(req, min(rows, req.max_len - 1 - self.running[req].launched)) for req in reqs]

    def confirm(self, span: Span) -> None:
        """Note that a span's results are back and sound."""
        run = span.run
        run.confirmed = max(run.confirmed, span.end)
        if span.end == run.prefill_end:
            self._unpublished.discard(span.req)
            self._kv_cache.cache_prefix(run.allocation, span.end)
            self._kv_cache.save_window(run.allocation, span.end - 1)  # where the same prompt, or its next turn, resumes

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
        self._unpublished.discard(req)
        req.run = None
        if self.chunked_req is req:
            self.chunked_req = None

    def retract(self, req: Req) -> None:
        """Send a running request back to wait. None of its rows may be in flight."""
        self.release(req)
        req.retractions += 1
        self.add(req, self._weight_epoch)

    def _admit(self, prefilled: bool) -> Iterator[Req]:
        kv_cache = self._kv_cache
        if not kv_cache.has_free_slot:
            return
        for req in self.waiting.candidates():
            if bool(req.prefilled) != prefilled:
                return
            if self._about_to_be_cached(req, kv_cache.match_prefix(req.cache_key)):
                continue
            # A page of room for each running request keeps a newcomer from being retracted at once.
            allocation = kv_cache.allocate(req.cache_key, spare_pages=len(self.running))
            if allocation is None:
                return  # nobody passes a request that is waiting for memory
            self.waiting.admit(req)
            self.running[req] = req.run = self._planner.start(req, allocation)
            self._unpublished.add(req)
            yield req

    def _about_to_be_cached(self, req: Req, matched: int) -> bool:
        """Whether a prefill under way computes the next page that `req` needs, as with samples of one prompt."""
        end = (matched + 1) * self._kv_cache.page_size
        if not self._kv_cache.caching or req.owes_scores or end >= len(req.tokens):
            return False
        start = end - self._kv_cache.page_size
        return any(
            (other.cache_key.salt, other.cache_key.weight_epoch) == (req.cache_key.salt, req.cache_key.weight_epoch)
            and other.tokens[start:end] == req.tokens[start:end]
            and other.tokens[:start] == req.tokens[:start]
            for other in self._unpublished
        )

    def _pages_lacking(self, req: Req, rows: int) -> int:
        run = self.running[req]
        return max(self._kv_cache.pages_for(min(run.launched + rows, req.max_len - 1)) - len(run.allocation.pages), 0)

    def _launch(self, req: Req, rows: int) -> Span:
        run = self.running[req]
        run.launched += rows
        return Span(req, run, run.launched - rows, run.launched)


def _prefill_limit(req: Req, run: Run, scores: int) -> int:
    """Where the prefill ends or, if sooner, where its next rows will have used up `scores`."""
    if req.score_from is None or not req.scores_per_row:
        return run.prefill_end
    limit = max(req.score_from, run.launched) + math.ceil(scores / req.scores_per_row)
    return limit if limit < req.prompt_len - 1 else run.prefill_end


def _date(req: Req, weight_epoch: int) -> None:
    if req.cache_key.weight_epoch != weight_epoch:
        req.cache_key = CacheKey(req.tokens, req.cache_key.salt, weight_epoch)
