"""A request as the scheduler tracks it."""

import time
from array import array
from dataclasses import dataclass

from sgl_engram.batch.row_plan import RowPlan
from sgl_engram.grammar.guide import Guide
from sgl_engram.mem_cache.kv_cache_manager import Allocation
from sgl_engram.mem_cache.radix_cache import CacheKey
from sgl_engram.protocol.messages import Generate, Image

_FIRST_IMAGE_ID = 1 << 30


@dataclass(slots=True)
class Run:
    """A request's stay in memory, from an admission to its end or retraction."""

    allocation: Allocation
    plan: RowPlan
    prefill_end: int
    routed_from: int | None  # the page edge from which its routing is captured
    launched: int  # rows from this position on have not gone to the runner, or were rejected drafts
    confirmed: int  # rows below this position are cached, or their results are back

    @property
    def prefilling(self) -> bool:
        return self.launched < self.prefill_end


class Req:
    def __init__(self, request: Generate, arrival: int, guide: Guide | None = None) -> None:
        self.id, self.priority, self.arrival = request.id, request.priority, arrival
        self.sampling, self.logprobs = request.sampling, request.logprobs
        self.images, self.guide = request.images, guide
        self.prompt = array("i", request.input_ids.data)
        self.tokens = self.prompt[:]  # what the model is fed: the prompt, then the output that has reached the host
        for image in self.images:
            self.tokens[image.start : image.start + image.length] = _stand_in_ids(image)
        self.cache_key = CacheKey(self.tokens, request.cache_salt)
        self.prompt_len = len(self.tokens)
        self.max_len = self.prompt_len + self.sampling.max_new_tokens
        self.run: Run | None = None
        self.cached_tokens: int | None = None  # settled by the first admission
        self.queued_at, self.queue_seconds = time.monotonic(), 0.0  # for reports alone
        self.retractions = 0
        self.batch_index, self.round, self.overtaken = request.batch_index, 0, 0  # for the waiting queue
        self.verifies = self.verified_tokens = self.verified_drafts = 0
        self.survival: list[float] | None = None  # of its latest drafts

        # The first rows whose results are still owed. They outlast a retraction, so nothing is reported twice.
        self.score_from = self.logprobs.prompt_start if self.logprobs else None
        self.route_from = request.routing_start
        self.keep_all = self.owes_scores or self.route_from is not None
        self.prefilled = request.prefilled
        if self.prefilled:  # the prompt's results came with its state
            self.cached_tokens, self.score_from = self.prefilled.cached_tokens, None
            self.route_from = self.route_from if self.route_from is None else max(self.route_from, self.prompt_len)

    @property
    def owes_scores(self) -> bool:
        return self.score_from is not None and self.score_from < self.prompt_len - 1

    @property
    def scores_per_row(self) -> int:
        """Its top and named logprobs."""
        return self.logprobs.top + len(self.logprobs.token_ids) if self.logprobs else 0

    @property
    def guided(self) -> bool:
        return self.guide is not None and self.guide.active


def _stand_in_ids(image: Image) -> "array[int]":
    """Ids past any vocabulary that spell the image's digest, so that cached pages are known by its content."""
    words = array("i", [_FIRST_IMAGE_ID | word % _FIRST_IMAGE_ID for word in array("I", image.digest)])
    return (words * image.length)[: image.length]
