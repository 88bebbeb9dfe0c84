"""Copying a hand-off's state out of a prefill server's pools, and into a decode server's, between steps."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sgl_engram.batch.req import Req
from sgl_engram.batch.schedule_batch import Span, SpanResult
from sgl_engram.disaggregation.decode import KVReceiver
from sgl_engram.disaggregation.frames import Piece
from sgl_engram.disaggregation.kv_staging import allocate, pool_pieces, ring_pieces, whole_record
from sgl_engram.disaggregation.prefill import Exported, KVSender
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.protocol.messages import Prefilled
from sgl_engram.sampling.block import Block
from sgl_kernel_ext.transfer import download, mark, upload

_UPLOADED_ASIDE_BYTES = 256 << 20  # more would hold that much of the device's memory at once


class Exporter:
    """On rank 0, which has the gate, and on the others if they hold parts of records that it lacks."""

    def __init__(self, runner: ModelRunner, gate: KVSender | None) -> None:
        self._runner, self._gate = runner, gate
        self._sent: WeakKeyDictionary[Req, int] = WeakKeyDictionary()  # the positions whose entries have left

    def export(self, prefills: list[Span]) -> None:
        """Which pieces are read depends on the batch alone, since every rank must join in each."""
        spec = self._runner.pools.spec
        for span in (span for span in prefills if span.req.sampling.max_new_tokens):
            sent = self._sent.get(span.req, 0)
            written = self._sent[span.req] = max(span.end, span.run.plan.cached, sent)
            rings = ring_pieces(spec, span.end) if span.draws else ()
            export, copies = self._gate.exports.get(span.req.id) if self._gate else None, []
            for piece in (*pool_pieces(spec, sent, written), *rings):
                records = self._read(span.run.allocation.slot, piece)
                if export:
                    copies.append((piece, download(records) if export.staging.type == "cpu" else records))
            if export and copies:
                export.put(Exported(copies, mark()))

    def _read(self, slot: int, piece: Piece) -> Tensor:
        pools = self._runner.pools
        cache, index = pools.locate(slot, piece.name, range(piece.start, piece.stop))
        records = cache[index].contiguous()
        parts = whole_record(pools.spec, piece.name).width // records.shape[-1]
        if parts == 1:
            return records
        held = self._runner.parallel.attention.all_gather(records)
        return held[:: len(held) // parts].transpose(0, 1).flatten(1).contiguous()  # neighbours may hold the same


class Importer:
    """On every rank. Only rank 0 has the gate, and it broadcasts what has arrived."""

    def __init__(self, runner: ModelRunner, gate: KVReceiver | None) -> None:
        self._runner, self._gate = runner, gate
        self._uploads = torch.cuda.Stream() if runner.pools.device.type == "cuda" else None

    @torch.inference_mode()
    def load(self, arrivals: list[tuple[Span, Prefilled]]) -> list[SpanResult]:
        """Leave each request as its prefill would have here, and return that prefill's results."""
        runner, spans = self._runner, [span for span, _ in arrivals]
        for span in spans:
            self._unpack(span)
        runner.ngram.seed(spans)
        runner.sampler.load_params(spans)
        columns = list(zip(*((span.run.allocation.slot, span.end, each.token) for span, each in arrivals), strict=True))
        slots, positions, tokens = upload(columns, torch.int32, runner.pools.device)
        runner.feed_back(tokens[:, None], Block.without_drafts(spans, slots, positions))
        return [SpanResult([prefilled.token], prefilled.logprobs, [], None) for _, prefilled in arrivals]

    def _unpack(self, span: Span) -> None:
        pools = self._runner.pools
        pieces = [*pool_pieces(pools.spec, span.run.plan.cached, span.end), *ring_pieces(pools.spec, span.end)]
        arrived: Iterable[Tensor] = (allocate(pools.spec, piece, pools.device) for piece in pieces)
        if self._gate:
            arrived = self._upload(list(map(self._gate.take(span.req.id).records, pieces)))
        held = {pool.name: pool.columns(pools.spec.share) for pool in pools.spec.pools}
        for piece, records in zip(pieces, arrived, strict=True):
            cache, index = pools.locate(span.run.allocation.slot, piece.name, range(piece.start, piece.stop))
            own = held.get(piece.name, range(records.shape[-1]))
            cache[index] = self._runner.parallel.world.broadcast(records)[..., own.start : own.stop]

    def _upload(self, staged: list[Tensor]) -> Iterable[Tensor]:
        """Beside the step in flight, so that running requests do not wait for the bus; if large, a piece at a time."""
        copies = (records.to(self._runner.pools.device, non_blocking=True) for records in staged)
        if self._uploads is None or sum(records.nbytes for records in staged) > _UPLOADED_ASIDE_BYTES:
            return copies
        with torch.cuda.stream(self._uploads):
            uploaded = list(copies)
        steps = torch.cuda.current_stream()
        steps.wait_stream(self._uploads)
        for records in uploaded:
            records.record_stream(steps)
        return uploaded
