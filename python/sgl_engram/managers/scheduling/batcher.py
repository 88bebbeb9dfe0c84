"""Which requests hold memory, and which of their rows make up the next step."""

import math
from collections.abc import Iterator

from sgl_engram.batch.req import Req, Run
from sgl_engram.batch.schedule_batch import ForwardMode, ScheduleBatch, Span
from sgl_engram.managers.scheduling.planner import Planner
from sgl_engram.managers.scheduling.waiting_queue import WaitingQueue
from sgl_engram.mem_cache.memory import Content, Memory

# Top and named logprobs of prompts in one step. Each becomes Python objects in two processes, while all streams wait.
MOST_SCORES = 1 << 18


class Batcher:
    def __init__(self, memory: Memory, planner: Planner, chunk: int, longest_prefix_first: bool) -> None:
        self._memory, self._planner, self._chunk = memory, planner, chunk
        self.waiting = WaitingQueue((lambda req: len(memory.match(req.content))) if longest_prefix_first else None)
        self.running: dict[Req, Run] = {}
        self.chunked_req: Req | None = None  # the one running request whose prefill is not all launched
        self._unpublished: set[Req] = set()  # running requests whose prefill is not yet in the cache
        self._era = 0

    def add(self, req: Req, sent_in_era: int) -> None:
        """State that another server has computed may be as old as its request. All else is computed from now on."""
        _date(req, sent_in_era if req.prefilled else self._era)
        self.waiting.add(req)

    def enter_era(self, era: int) -> None:
        """Running requests keep their pages, but no request that is admitted later can find those."""
        if era != self._era:
            self._era = era
            self._memory.flush()
            for req in self.waiting:
                if not req.prefilled:
                    _date(req, era)

    def next_prefill(self) -> ScheduleBatch | None:
        """The rest of the chunked request, then as many new ones as the chunk and the memory hold."""
        admitted, spans, rows, scores = self._admit(), [], self._chunk, MOST_SCORES
        while rows and scores > 0 and (req := self.chunked_req or next(admitted, None)):
            run = self.running[req]
            spans.append(span := self._launch(req, min(rows, _prefill_limit(req, run, scores) - run.launched)))
            rows -= span.end - span.start
            scores -= len(span.scored) * req.scores_per_row
            self.chunked_req = req if run.prefilling else None
        return ScheduleBatch(ForwardMode.EXTEND, spans) if spans else None

    def decodable(self) -> list[Req]:
        """The requests that are owed a token beyond those in flight."""
        return [req for req, run in self.running.items() if run.prefill_end <= run.launched < req.max_len - 1]

    def decode_fits(self, rows: int) -> bool:
        return sum(self._pages_lacking(req, rows) for req in self.decodable()) <= self._memory.available_pages

    def next_decode(self, rows: int) -> list[Span]:
        """Up to `rows` for each request. The caller has checked `decode_fits`."""
        reqs = self.decodable()
        for req in reqs:
            for _ in range(self._pages_lacking(req, rows)):
                self._memory.add_page(self.running[req].lease)
        return [self._launch(req, min(rows, req.max_len - 1 - self.running[req].launched)) for req in reqs]

    def confirm(self, span: Span) -> None:
        """Note that a span's results are back and sound."""
        run = span.run
        run.confirmed = max(run.confirmed, span.end)
        if span.end == run.prefill_end:
            self._unpublished.discard(span.req)
            self._memory.publish(run.lease, span.end)
            self._memory.save_window(run.lease, span.end - 1)  # where the same prompt, or its next turn, resumes

    def release(self, req: Req, keep: bool = True) -> None:
        """Take `req` out, wherever it is. With `keep`, the cache gets what it has computed."""
        run = self.running.pop(req, None)
        if run is None:
            self.waiting.remove(req)
            return
        if keep:
            self._memory.publish(run.lease, run.confirmed)
            if run.confirmed > run.prefill_end:
                self._memory.save_window(run.lease, run.confirmed)
        self._memory.close(run.lease)
        self._unpublished.discard(req)
        req.run = None
        if self.chunked_req is req:
            self.chunked_req = None

    def retract(self, req: Req) -> None:
        """Send a running request back to wait. None of its rows may be in flight."""
        self.release(req)
        req.retractions += 1
        self.add(req, self._era)

    def _admit(self) -> Iterator[Req]:
        memory = self._memory
        if not memory.has_free_slot:
            return
        for req in self.waiting.candidates():
            path = memory.match(req.content)
            if self._about_to_be_cached(req, len(path)):
                continue
            # A page of room for each running request keeps a newcomer from being retracted at once.
            lease = memory.open(req.content, path, spare_pages=len(self.running))
            if lease is None:
                return  # nobody passes a request that is waiting for memory
            self.waiting.admit(req)
            self.running[req] = req.run = self._planner.start(req, lease)
            self._unpublished.add(req)
            yield req

    def _about_to_be_cached(self, req: Req, matched: int) -> bool:
        """Whether a prefill under way computes the next page that `req` needs, as with samples of one prompt."""
        end = (matched + 1) * self._memory.page_size
        if not self._memory.caching or req.owes_scores or end >= len(req.tokens):
            return False
        start = end - self._memory.page_size
        return any(
            (other.content.salt, other.content.era) == (req.content.salt, req.content.era)
            and other.tokens[start:end] == req.tokens[start:end]
            and other.tokens[:start] == req.tokens[:start]
            for other in self._unpublished
        )

    def _pages_lacking(self, req: Req, rows: int) -> int:
        run = self.running[req]
        return max(self._memory.pages_for(min(run.launched + rows, req.max_len - 1)) - len(run.lease.pages), 0)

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


def _date(req: Req, era: int) -> None:
    if req.content.era != era:
        req.content = Content(req.tokens, req.content.salt, era)
