"""Copying a hand-off's state out of a prefill server's pools, and into a decode server's, between steps.

Rank 0 has the connections. All ranks learn of each copy in the step's exchange, so all can join its collectives.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from msgspec import Struct
from torch import Tensor

from sgl_engram.batch.req import Req
from sgl_engram.batch.schedule_batch import Span, SpanResult
from sgl_engram.configs.state import StateSpec
from sgl_engram.disaggregation.decode import KVReceiver
from sgl_engram.disaggregation.kv_staging import Piece, allocate, pool_pieces, ring_pieces, whole_record
from sgl_engram.disaggregation.prefill import KVSender
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.protocol.messages import Prefilled
from sgl_engram.sampling.block import Block
from sgl_kernel_ext.transfer import upload

_SIDE_STREAM_BYTES = 256 << 20  # more would hold that much of the device's memory at once


class KVCopy(Struct, frozen=True, array_like=True):
    """The state of one request's positions from `start` to `stop`."""

    request: int
    group: int
    slot: int
    start: int
    stop: int
    with_rings: bool

    def pieces(self, spec: StateSpec) -> list[Piece]:
        return [*pool_pieces(spec, self.start, self.stop), *(ring_pieces(spec, self.stop) if self.with_rings else ())]


class Exporter:
    def __init__(self, runner: ModelRunner, sender: KVSender | None) -> None:
        self._pools, self._parallel, self._sender = runner.pools, runner.parallel, sender
        self._sent: WeakKeyDictionary[Req, int] = WeakKeyDictionary()  # the positions whose entries have left

    def plan(self, prefills: list[Span]) -> list[KVCopy]:
        """What these chunks will have written."""
        copies, group = [], self._parallel.layout.requests.index
        for span in (span for span in prefills if span.req.sampling.max_new_tokens):
            sent = self._sent.get(span.req, 0)
            written = self._sent[span.req] = max(span.end, span.run.plan.cached, sent)
            copies.append(KVCopy(span.req.id, group, span.run.allocation.slot, sent, written, span.draws))
        return copies

    def export(self, copies: list[KVCopy]) -> None:
        for copy in copies:
            gathered = ((piece.name, self._gather(copy, piece)) for piece in copy.pieces(self._pools.spec))
            if self._sender:
                self._sender.export(copy.request, ((name, each) for name, each in gathered if each is not None))
            else:
                for _ in gathered:  # rank 0 may need this rank's part
                    pass

    def _gather(self, copy: KVCopy, piece: Piece) -> Tensor | None:
        """Brings a piece to rank 0, by way of its group's first rank."""
        layout, records = self._parallel.layout, None
        if copy.group == layout.requests.index:
            records = self._read(copy.slot, piece)
        if layout.attention.index or not copy.group:
            return records
        if records is None:
            records = allocate(self._pools.spec, piece, self._pools.device)
        return self._parallel.dp.broadcast(records, copy.group)

    def _read(self, slot: int, piece: Piece) -> Tensor | None:
        pools = self._pools
        cache = pools.paged[piece.name].pool if piece.name in pools.paged else pools.rings[piece.name]
        parts = whole_record(pools.spec, piece.name).width // cache.shape[-1]
        if parts == 1 and self._parallel.layout.attention.index:
            return None
        cache, index = pools.locate(slot, piece.name, range(piece.start, piece.stop))
        records = cache[index].contiguous()
        if parts == 1:
            return records
        held = self._parallel.attention.all_gather(records)
        return held[:: len(held) // parts].transpose(0, 1).flatten(1).contiguous()  # neighbours may hold the same


class Importer:
    def __init__(self, runner: ModelRunner, receiver: KVReceiver | None) -> None:
        self._runner, self._receiver, self._group = runner, receiver, runner.parallel.layout.requests.index
        self._uploads = torch.cuda.Stream() if runner.pools.device.type == "cuda" else None

    def plan(self, arrivals: list[tuple[Span, Prefilled]]) -> list[KVCopy]:
        """What this server's own cache lacks."""
        return [
            KVCopy(span.req.id, self._group, span.run.allocation.slot, span.run.plan.cached, span.end, True)
            for span, _ in arrivals
        ]

    @torch.inference_mode()
    def load(self, copies: list[KVCopy], arrivals: list[tuple[Span, Prefilled]]) -> list[SpanResult]:
        """Leave each of this group's `arrivals` as its prefill would have here, and return that prefill's results."""
        for copy in copies:
            self._scatter(copy)
        if not arrivals:
            return []
        runner, spans = self._runner, [span for span, _ in arrivals]
        runner.ngram.seed(spans)
        runner.sampler.load_params(spans)
        columns = list(zip(*((span.run.allocation.slot, span.end, each.token) for span, each in arrivals), strict=True))
        slots, positions, tokens = upload(columns, torch.int32, runner.pools.device)
        runner.feed_back(tokens[:, None], Block.without_drafts(spans, slots, positions))
        return [SpanResult([prefilled.token], prefilled.logprobs, [], None) for _, prefilled in arrivals]

    def _scatter(self, copy: KVCopy) -> None:
        pools, parallel = self._runner.pools, self._runner.parallel
        if self._group and not copy.group:
            return
        pieces, ranks = copy.pieces(pools.spec), parallel.world if copy.group else parallel.attention
        arrived: Iterable[Tensor] = (allocate(pools.spec, piece, pools.device) for piece in pieces)
        if self._receiver:
            arrived = self._upload(list(map(self._receiver.take(copy.request).records, pieces)))
        held = {pool.name: pool.columns(pools.spec.share) for pool in pools.spec.pools}
        for piece, records in zip(pieces, map(ranks.broadcast, arrived), strict=True):
            if copy.group == self._group:
                cache, index = pools.locate(copy.slot, piece.name, range(piece.start, piece.stop))
                own = held.get(piece.name, range(records.shape[-1]))
                cache[index] = records[..., own.start : own.stop]

    def _upload(self, staged: list[Tensor]) -> Iterable[Tensor]:
        """Beside the step in flight, so that running requests do not wait for the bus; if large, a piece at a time."""
        copies = (records.to(self._runner.pools.device, non_blocking=True) for records in staged)
        if self._uploads is None or sum(records.nbytes for records in staged) > _SIDE_STREAM_BYTES:
            return copies
        with torch.cuda.stream(self._uploads):
            uploaded = list(copies)
        steps = torch.cuda.current_stream()
        steps.wait_stream(self._uploads)
        for records in uploaded:
            records.record_stream(steps)
        return uploaded
