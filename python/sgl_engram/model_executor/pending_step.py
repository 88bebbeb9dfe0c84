"""A step's results on their way to the host."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import Drafted, Span, SpanResult
from sgl_engram.mem_cache.routing_pool import Routing
from sgl_engram.protocol.messages import TokenLogprobs
from sgl_engram.sampling.block import Block
from sgl_engram.sampling.logprobs import OutputScores, Scores
from sgl_engram.speculative.speculator import Verified
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.rows import NEVER
from sgl_kernel_ext.transfer import download, mark, upload


class SampledTokens:
    """A block's tokens [spans, width], and their logprobs for the spans that report them."""

    def __init__(self, ops: Ops, block: Block, logits: Tensor, tokens: Tensor) -> None:
        self._spans, self._tokens = block.spans, download(tokens)
        rows = [row for row, span in enumerate(block.spans) if span.req.logprobs]
        self._scores = None
        if rows:
            index = upload(rows, torch.int64, tokens.device)
            reqs = [block.spans[row].req for row in rows for _ in range(tokens.shape[1])]
            self._scores = OutputScores(ops, logits[index].flatten(0, 1), tokens[index].flatten(), reqs)

    def read(self) -> dict[int, tuple[list[int], list[TokenLogprobs]]]:
        """By request id."""
        scores = iter(self._scores.read() if self._scores else [])
        return {
            span.req.id: (tokens, [next(scores) for _ in tokens] if span.req.logprobs else [])
            for span, tokens in zip(self._spans, self._tokens.tolist(), strict=True)
        }


def fetch_routing(routing: Tensor, rows: dict[int, slice]) -> dict[int, Routing]:
    if not rows:
        return {}
    host = download(routing.short()).numpy()  # which is sliced many times faster
    return {req_id: host[own] for req_id, own in rows.items()}


@dataclass(frozen=True)
class PendingStep:
    """Every tensor here is a host copy, made before this object, that is filled once `wait` returns."""

    spans: list[Span]
    sampled: list[SampledTokens]
    non_finite: Tensor  # by slot: the first of its rows whose KV was not finite
    checks: tuple[Callable[[], None], ...]  # each raises if the finished step cannot be trusted
    routing: dict[int, Routing]  # by request id, as is the next
    prompt_logprobs: dict[int, list[Scores]] = field(default_factory=dict)
    verified: Verified | None = None  # of the first spans
    wait_until_nearly_done: Callable[[], None] = lambda: None
    on_arrival: Callable[[], None] = lambda: None
    _arrival: Callable[[], None] = field(default_factory=mark)

    def wait(self) -> list[SpanResult]:
        self._arrival()
        self.on_arrival()
        for check in self.checks:
            check()
        sampled = {req_id: own for block in self.sampled for req_id, own in block.read().items()}
        results, non_finite = [], self.non_finite.tolist()
        for span, (kept, drafted) in zip(self.spans, self._acceptances(), strict=False):
            req_id = span.req.id
            tokens, logprobs = sampled.get(req_id) or ([], [])
            if kept is not None:  # rejected drafts do not count
                tokens, logprobs = tokens[:kept], logprobs[:kept]
            finite = non_finite[span.run.allocation.slot] >= (kept or NEVER) and (not tokens or min(tokens) >= 0)
            scored = []
            if req_id in self.prompt_logprobs:
                scored = [row for scores in self.prompt_logprobs[req_id] for row in scores.read()]
                finite &= all(math.isfinite(row.logprob) for row in scored)
            routing = self.routing[req_id][:kept] if req_id in self.routing else None
            results.append(SpanResult(tokens, logprobs, scored, routing, finite, drafted))
        return results

    def _acceptances(self) -> Iterable[tuple[int | None, Drafted | None]]:
        if self.verified:
            for kept, tried, survival in zip(*(column.tolist() for column in self.verified), strict=True):
                yield kept, Drafted(survival, tried - 1)
        yield from itertools.repeat((None, None))
