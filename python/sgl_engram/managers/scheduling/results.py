"""Turning a span's results into what its request is told."""

import numpy as np

from sgl_engram.batch.req import Req
from sgl_engram.batch.schedule_batch import Span, SpanResult
from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.protocol.messages import Finish, Output

NOT_FINITE = Finish("error", "The model's logits were not finite, or left no token to draw.")


def ending(req: Req, finish: Finish) -> Output:
    return Output(req.id, cached_tokens=req.cached_tokens or 0, retractions=req.retractions, finish=finish)


def absorb(span: Span, result: SpanResult, routing: RoutingPool | None) -> Output | None:
    """Advance the request by a sound result. None if there is nothing to tell."""
    req = span.req
    if result.prompt_logprobs:
        req.score_from = span.scored.stop
    rows = _new_routing(span, result, routing) if routing and req.route_from is not None else b""
    if result.token is not None:
        req.tokens.append(result.token)
        if req.guide:
            req.guide.accept(result.token)
    finish = None
    if result.token in req.sampling.stop_token_ids:
        finish = Finish("stop")
    elif span.end >= span.run.prefill_end and len(req.tokens) == req.max_len:
        finish = Finish("length")
    if result.token is None and not (result.prompt_logprobs or rows or finish):
        return None
    return Output(
        req.id,
        [] if result.token is None else [result.token],
        [result.logprobs] if result.logprobs else [],
        result.prompt_logprobs,
        rows,
        req.cached_tokens or 0,
        req.retractions,
        finish,
    )


def _new_routing(span: Span, result: SpanResult, routing: RoutingPool) -> bytes:
    """The rows not yet reported, cached ones included. Rows run again after a retraction are not reported again."""
    req, pages = span.req, span.run.lease.pages
    if result.routing is not None:
        routing.write(pages, span.routed.start, result.routing)
    end = min(span.end, req.max_len - 1)  # a sequence's last token is never routed
    if req.route_from is None or req.route_from >= end:
        return b""
    rows, req.route_from = routing.read(pages, req.route_from, end), end
    return rows.astype(np.int32).tobytes()
