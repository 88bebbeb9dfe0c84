"""Runners that also move state between the pools and a gate."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import ForwardMode, ScheduleBatch, Span, SpanResult
from sgl_engram.disaggregation.decode import DecodeGate
from sgl_engram.disaggregation.parcel import allocate, pool_pieces, ring_pieces
from sgl_engram.disaggregation.prefill import Exported, PrefillGate
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_executor.runner import Pending, Runner
from sgl_engram.protocol.messages import Prefilled
from sgl_engram.sampling.block import Block
from sgl_kernel_ext.transfer import download, mark, upload


class Exporter:
    """On rank 0 alone, since every rank holds all of a sequence's state."""

    def __init__(self, runner: ModelRunner, gate: PrefillGate, staging: torch.device) -> None:
        self._runner, self._gate, self._staging = runner, gate, staging
        self.ngram, self.idle = runner.ngram, runner.idle

    def launch(self, batch: ScheduleBatch, catch_up: Callable[[], None]) -> Pending:
        """The pages leave as soon as they are written, while the late layers still compute."""
        pending = self._runner.launch(batch, catch_up, on_paged=lambda: self._export(batch, with_rings=False))
        self._export(batch, with_rings=True)
        return pending

    def _export(self, batch: ScheduleBatch, with_rings: bool) -> None:
        pools = self._runner.pools
        for span in batch.spans:
            if (export := self._gate.exports.get(span.req.id)) is None or not span.req.sampling.max_new_tokens:
                continue
            written = max(span.end, span.run.plan.cached, export.sent)
            pieces = [
                *pool_pieces(pools.spec, export.sent, written),
                *(ring_pieces(pools.spec, span.end) if with_rings and batch.draws(span) else ()),
            ]
            export.sent, copies = written, []
            for piece in (piece for piece in pieces if piece.name in export.wanted):
                cache, index = pools.locate(span.run.lease.slot, piece.name, range(piece.start, piece.stop))
                records = cache[index].contiguous()
                copies.append((piece, download(records) if self._staging.type == "cpu" else records))
            if copies:
                self._gate.queue(export, Exported(copies, mark()))


@dataclass(frozen=True)
class _Imported:
    arrivals: list[tuple[Span, Prefilled]]
    others: Pending | None

    @property
    def spans(self) -> list[Span]:
        return [span for span, _ in self.arrivals] + (self.others.spans if self.others else [])

    def wait(self) -> list[SpanResult]:
        known = [SpanResult([prefilled.token], prefilled.logprobs, [], None) for _, prefilled in self.arrivals]
        return known + (self.others.wait() if self.others else [])


class Importer:
    """On every rank. Only rank 0 has the gate, and it broadcasts what has arrived."""

    def __init__(self, runner: ModelRunner, stepper: Runner, gate: DecodeGate | None) -> None:
        self._runner, self._stepper, self._gate = runner, stepper, gate
        self.ngram, self.idle = runner.ngram, runner.idle
        self._uploads = torch.cuda.Stream() if runner.pools.device.type == "cuda" else None

    def launch(self, batch: ScheduleBatch, catch_up: Callable[[], None]) -> Pending:
        arrivals = [(span, span.run.prefilled) for span in batch.spans if span.run.prefilled]
        if batch.mode is not ForwardMode.EXTEND or not arrivals:
            return self._stepper.launch(batch, catch_up)
        self._seat(arrivals)
        resumed = replace(batch, spans=[span for span in batch.spans if not span.run.prefilled])
        others = self.ngram.prepare_for_forward(resumed, batch.chunked_req) if resumed.spans else None
        return _Imported(arrivals, self._stepper.launch(others, catch_up) if others else None)

    @torch.inference_mode()
    def _seat(self, arrivals: list[tuple[Span, Prefilled]]) -> None:
        runner, spans = self._runner, [span for span, _ in arrivals]
        for span in spans:
            self._unpack(span)
        self.ngram.seed(spans)
        runner.sampler.seat(spans)
        columns = list(zip(*((span.run.lease.slot, span.end, each.token) for span, each in arrivals), strict=True))
        slots, positions, tokens = upload(columns, torch.int32, runner.pools.device)
        runner.feed_back(tokens[:, None], Block.without_drafts(spans, slots, positions))

    def _unpack(self, span: Span) -> None:
        pools = self._runner.pools
        pieces = [*pool_pieces(pools.spec, span.run.plan.cached, span.end), *ring_pieces(pools.spec, span.end)]
        if self._gate:
            arrived = self._upload(list(map(self._gate.take(span.req.id).records, pieces)))
        else:
            arrived = [allocate(pools.spec, piece, pools.device) for piece in pieces]
        for piece, records in zip(pieces, arrived, strict=True):
            cache, index = pools.locate(span.run.lease.slot, piece.name, range(piece.start, piece.stop))
            cache[index] = self._runner.parallel.world.broadcast(records)

    def _upload(self, staged: list[Tensor]) -> list[Tensor]:
        """Beside the step in flight, so that running requests do not wait for the bus."""
        if self._uploads is None:
            return staged
        with torch.cuda.stream(self._uploads):
            uploaded = [records.to(self._runner.pools.device, non_blocking=True) for records in staged]
        steps = torch.cuda.current_stream()
        steps.wait_stream(self._uploads)
        for records in uploaded:
            records.record_stream(steps)
        return uploaded
