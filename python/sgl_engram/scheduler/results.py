"""Turning a span's results into what its request is told."""

from dataclasses import replace

from sgl_engram.batch.req import Req
from sgl_engram.batch.schedule_batch import Span, SpanResult
from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.protocol.messages import Finish, Output

NOT_FINITE = Finish("error", "The model's logits or KV were not finite, or left no token to draw.")


def final_output(req: Req, finish: Finish) -> Output:
    return _output(req, SpanResult([], [], [], None), b"", finish)


def settle(span: Span, result: SpanResult) -> tuple[Span, SpanResult]:
    """A generating span's true rows, which end where one-by-one decoding would stop, and their results alone."""
    req, run = span.req, span.run
    if span.is_prefill or span.start + 1 == span.end == len(req.tokens):  # or one row, with no rejected draft before it
        return span, result
    stops = (index for index, token in enumerate(result.tokens, 1) if token in req.sampling.stop_token_ids)
    count = next(stops, len(result.tokens))
    if count < len(result.tokens):
        routing = None if result.routing is None else result.routing[:count]
        result = replace(result, tokens=result.tokens[:count], logprobs=result.logprobs[:count], routing=routing)
    run.launched -= span.end - span.start - count
    return Span(req, run, len(req.tokens) - 1, len(req.tokens) - 1 + count), result


def absorb(span: Span, result: SpanResult, routing: RoutingPool | None) -> Output | None:
    """Advance the request by a sound, settled result. None if there is nothing to tell."""
    req, tokens = span.req, result.tokens
    if result.prompt_logprobs:
        req.score_from = span.scored.stop
    rows = _new_routing(span, result, routing) if routing and req.route_from is not None else b""
    req.tokens.extend(tokens)
    if req.guide:
        for token in tokens:
            req.guide.accept(token)
    if result.drafted:
        req.verifies += 1
        req.verified_tokens += len(tokens)
        req.verified_drafts += result.drafted.verified
    finish = None
    if tokens and tokens[-1] in req.sampling.stop_token_ids:
        finish = Finish("stop")
    elif span.end >= span.run.prefill_end and len(req.tokens) == req.max_len:
        finish = Finish("length")
    if not (tokens or result.prompt_logprobs or rows or finish):
        return None
    return _output(req, result, rows, finish)


def _output(req: Req, result: SpanResult, routing: bytes, finish: Finish | None) -> Output:
    return Output(
        req.id,
        token_ids=result.tokens,
        logprobs=result.logprobs,
        prompt_logprobs=result.prompt_logprobs,
        routing=routing,
        finish=finish,
        cached_tokens=req.cached_tokens or 0,
        retractions=req.retractions,
        verifies=req.verifies,
        verified_tokens=req.verified_tokens,
        verified_drafts=req.verified_drafts,
        queue_seconds=req.queue_seconds,
    )


def _new_routing(span: Span, result: SpanResult, routing: RoutingPool) -> bytes:
    """The rows not yet reported, cached ones included. Rows run again after a retraction are not reported again."""
    req, pages = span.req, span.run.allocation.pages
    if result.routing is not None and (routed := span.routed):
        routing.write(pages, routed.start, result.routing[-len(routed) :])
    end = min(span.end, req.max_len - 1)  # a sequence's last token is never routed
    if req.route_from is None or req.route_from >= end:
        return b""
    rows, req.route_from = routing.read(pages, req.route_from, end), end
    return rows
