"""A runner that also takes verify steps: draft, verify, accept and commit, with no wait for the device between."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sgl_engram.batch.forward_batch import ForwardBatch, padding_rows
from sgl_engram.batch.schedule_batch import ForwardMode, ScheduleBatch
from sgl_engram.layers.step import Step
from sgl_engram.model_executor.forwarder import decode_buckets
from sgl_engram.model_executor.memory_plan import MAX_SPECULATING
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_executor.pending_step import PendingStep, SampledTokens, Verified, fetch_routing
from sgl_engram.models.base import Draft, Features
from sgl_engram.sampling.block import Block
from sgl_engram.speculative.ragged import count_kept, lay_out, share_out
from sgl_kernel_ext.graphs import Buckets, capturing
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import Streams
from sgl_kernel_ext.transfer import download, mark, upload

_ROW_BUCKETS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)


class _Buffers:
    """What the phases hand each other, at fixed addresses. Each has room for the largest batch."""

    def __init__(self, requests: int, block: int, padding_slot: int, device: torch.device) -> None:
        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.asked = integers(3, requests)  # slots; the most rows of each; and first in the last, the drafts in all
        self.asked[0] = padding_slot
        self.ids = integers(requests, block + 1)  # each anchor, then its drafts
        self.survival = torch.zeros(requests, block, device=device)
        self.counts = integers(requests)
        self.rows = padding_rows(padding_slot, requests * (block + 1), device)
        self.input_ids = integers(len(self.rows))
        self.tokens = integers(requests, block + 1)


class Speculator:
    """A draft is accepted when it equals the token that the model draws there, so the reply never depends on drafts."""

    def __init__(self, runner: ModelRunner, draft: Draft, block: int, largest_batch: int | None) -> None:
        self._runner, self._draft, self._pools = runner, draft, runner.pools
        self.ngram, self.idle, self.block = runner.ngram, runner.idle, block
        self.most_requests = min(runner.pools.sizes.slots, MAX_SPECULATING, largest_batch or MAX_SPECULATING)
        self._buffers = _Buffers(self.most_requests, block, self._pools.padding_slot, self._pools.device)
        most_rows = len(self._buffers.rows)
        self.row_buckets = [size for size in _ROW_BUCKETS if size < most_rows] + [most_rows]
        self.propose: Callable[[int], None] = functools.partial(self._propose, streams=Streams())
        self._verify_graphs: Buckets[Features] | None = None
        self._commit: Callable[[int], Tensor] = self._accept_and_commit
        if pool := runner.forwarder.graph_pool:
            self._capture(pool)

    @torch.inference_mode()
    def launch(self, batch: ScheduleBatch, catch_up: Callable[[], None] = lambda: None) -> PendingStep:
        if batch.mode is not ForwardMode.VERIFY:
            return self._runner.launch(batch, catch_up)
        runner, buffers, spans, count = self._runner, self._buffers, batch.spans, len(batch.spans)
        self.ask([span.run.allocation.slot for span in spans], [span.end - span.start for span in spans], batch.drafts)
        self.propose(count)
        slots, drafts, counts = buffers.asked[0, :count], buffers.ids[:count, 1:], buffers.counts[:count]
        host_drafts, drafted = download(drafts), mark()
        features = self.verify(count + batch.drafts, max(span.end for span in spans))

        def catch_up_with_drafts() -> list[list[int]]:
            catch_up()
            drafted()
            return host_drafts.tolist()

        # From here on each request has a whole block of rows. Those past its count repeat its last, and never count.
        ranks = torch.arange(self.block + 1, dtype=torch.int32, device=counts.device)
        rows = ((counts.cumsum(0) - counts)[:, None] + ranks.minimum(counts[:, None] - 1)).flatten()
        logits = runner.model.logits(features.hidden[rows]).unflatten(0, (count, -1))
        routed = {
            span.req.id: slice(i * len(ranks), (i + 1) * len(ranks)) for i, span in enumerate(spans) if span.routed
        }
        routing = fetch_routing(features.routing[rows] if routed and features.routing is not None else None, routed)
        block = Block(spans, slots, runner.forwarder.cursors.read(slots)[0][:, None] + 1 + ranks, drafts)
        buffers.tokens[:count] = tokens = runner.sampler(logits, block, catch_up_with_drafts)
        kept = self._commit(count)[:count]
        runner.sampler.penalties.count(tokens, kept, block)
        verified = Verified(*map(download, (kept, counts, buffers.survival[:count])))
        return PendingStep(spans, SampledTokens(block, logits, tokens), routing, verified=verified)

    def ask(self, slots: list[int], most_rows: list[int], drafts: int) -> None:
        """Say which requests the next phases are about."""
        padding = self.most_requests - len(slots)
        asked = [slots + [self._pools.padding_slot] * padding, most_rows + [0] * padding, [drafts] * self.most_requests]
        self._buffers.asked.copy_(upload(asked, torch.int32, self._pools.device))

    def verify(self, rows: int, longest: int) -> Features:
        return self._verify_graphs(rows) if self._verify_graphs else self._verify(rows, longest, Streams())

    @torch.inference_mode()
    def _capture(self, pool: tuple[int, int]) -> None:
        streams, batch_buckets = self._runner.forwarder.graph_streams, decode_buckets(self.most_requests)
        verify = functools.partial(self._verify, longest=self._pools.sizes.longest_sequence, streams=streams)
        with capturing():
            self._verify_graphs = Buckets(verify, self.row_buckets, pool)
            self.propose = Buckets(functools.partial(self._propose, streams=streams), batch_buckets, pool)
            self._commit = Buckets(self._accept_and_commit, batch_buckets, pool)

    def _propose(self, size: int, streams: Streams) -> None:
        runner, buffers = self._runner, self._buffers
        slots, most_rows, drafts = buffers.asked[:, :size]
        positions, anchors = runner.forwarder.cursors.read(slots)
        draws = runner.sampler.draws(slots, positions, filtered=True)

        def draw(logits: Tensor, index: int) -> Tensor:  # with the noise that the model's own draw will have
            return runner.ops.sample(logits, replace(draws, positions=positions + (index + 1))).clamp_min(0)

        guesses, confidence = self._draft(anchors, self._draft_step(slots, positions, streams), draw)
        buffers.ids[:size] = ids = torch.cat([anchors[:, None], guesses], 1)
        buffers.survival[:size] = survival = confidence.sigmoid().nan_to_num(0).cumprod(1)
        buffers.counts[:size] = counts = share_out(survival, most_rows, drafts[0])
        rows, input_ids = lay_out(counts, slots, positions, ids, len(buffers.rows), self._pools.padding_slot)
        buffers.rows.table.copy_(rows.table)
        buffers.input_ids.copy_(input_ids)

    def _draft_step(self, slots: Tensor, positions: Tensor, streams: Streams) -> Step:
        count, last = self._draft.rows, self._pools.sizes.longest_sequence - 1
        before = torch.arange(count, dtype=torch.int32, device=slots.device).expand(len(slots), -1)
        zeros = torch.zeros_like(before)
        # Near the context's end the last rows have no position of their own. Their guesses are never verified.
        fields = [
            (positions[:, None] + before).clamp_max(last),
            slots[:, None].expand(-1, count),
            before,
            before.flip(1),
        ]
        rows = Rows(torch.stack([*fields, zeros, zeros]).flatten(1))
        return Step(ForwardMode.VERIFY, rows, len(rows), self._pools, streams, lambda work: work(last + 1))

    def _verify(self, size: int, longest: int, streams: Streams) -> Features:
        rows, ids = Rows(self._buffers.rows.table[:, :size].contiguous()), self._buffers.input_ids[:size]
        batch = ForwardBatch.uniform(ForwardMode.VERIFY, rows, ids, len(self._runner.model.stages), longest)
        return self._runner.forwarder.run_whole(batch, streams)

    def _accept_and_commit(self, size: int) -> Tensor:
        """Windows and pages need nothing: what rejected drafts wrote lies past the new position."""
        buffers, cursors = self._buffers, self._runner.forwarder.cursors
        slots, ids, tokens = buffers.asked[0, :size], buffers.ids[:size], buffers.tokens[:size]
        kept = count_kept(tokens, ids[:, 1:], buffers.counts[:size])
        self.ngram.update_after_verify(ids, slots, kept)
        last = tokens.gather(1, (kept - 1).clamp_min(0)[:, None])[:, 0]
        cursors.advance(slots, cursors.read(slots)[0] + kept.int(), last.where(kept > 0, 0))
        return kept
