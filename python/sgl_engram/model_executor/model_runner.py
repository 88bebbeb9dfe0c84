"""Queueing one step on the device, without waiting for it or for the step before it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sgl_engram.batch.forward_batch import ForwardBatch, result_rows
from sgl_engram.batch.schedule_batch import ForwardMode, ScheduleBatch, Span
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.distributed.groups import Parallel
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.forwarder import Forwarder
from sgl_engram.model_executor.image_encodings import ImageEncodings
from sgl_engram.model_executor.memory_plan import SCORED_ROWS_AT_ONCE
from sgl_engram.model_executor.ngram_embedding_manager import NgramEmbeddingManager
from sgl_engram.model_executor.pending_step import PendingStep, SampledTokens, fetch_routing
from sgl_engram.model_loader.updates import WeightUpdater
from sgl_engram.models.base import Model
from sgl_engram.sampling.block import Block
from sgl_engram.sampling.logprobs import Scores
from sgl_engram.sampling.sampler import Sampler
from sgl_kernel_ext.graphs import capturing
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.transfer import upload


class ModelRunner:
    def __init__(
        self, model: Model, config: ModelConfig, pools: StatePools, ops: Ops, parallel: Parallel, updater: WeightUpdater
    ) -> None:
        self.model, self.pools, self.ops, self.parallel, self.updater = model, pools, ops, parallel, updater
        self._device, self._vocab_size, slots = pools.device, config.vocab_size, pools.sizes.slots
        self.ngram = NgramEmbeddingManager.from_model(model, config, pools)
        self.forwarder = Forwarder(model, pools, parallel)
        self.sampler = Sampler(slots, config.vocab_size, ops, self._device)
        self.images = ImageEncodings(model.vision, self._device) if model.vision else None

    @torch.inference_mode()
    def capture_graphs(self, decode_buckets: Sequence[int], prefill_buckets: Sequence[int]) -> None:
        with capturing():
            self.forwarder.capture(decode_buckets, prefill_buckets)

    @torch.inference_mode()
    def launch(
        self,
        batch: ScheduleBatch,
        catch_up: Callable[[], None] = lambda: None,
        on_paged: Callable[[], None] = lambda: None,
    ) -> PendingStep:
        """`catch_up` takes in the step before. It is called after the forward is queued, if a token mask needs it."""
        if batch.mode is ForwardMode.EXTEND:
            return self._extend(batch, catch_up, on_paged)
        return self._decode(batch, catch_up)

    @torch.inference_mode()
    def idle(self) -> None:
        """Stands in for a `launch`, since other data-parallel groups need this rank's experts."""
        self.forwarder.decode([], 1)

    def sample(
        self, hidden: Tensor, spans: list[Span], slots: Tensor, positions: Tensor, catch_up: Callable[[], None]
    ) -> SampledTokens:
        """Draw a token for each span at `positions`, and make it the span's next input."""

        def no_drafts() -> list[list[int]]:
            catch_up()
            return [[]] * len(spans)

        logits, block = self.model.logits(hidden)[:, None], Block.without_drafts(spans, slots, positions)
        tokens = self.sampler(logits, block, no_drafts)
        self.feed_back(tokens, block)
        return SampledTokens(block, logits, tokens)

    def feed_back(self, tokens: Tensor, block: Block) -> None:
        """Make tokens [spans, 1] the spans' next inputs."""
        self.sampler.penalties.count(tokens, None, block)
        self.forwarder.cursors.advance(block.slots, block.positions[:, 0], tokens[:, 0])
        self.ngram.update_after_decode(tokens[:, 0], block.slots, block.positions[:, 0])

    def _decode(self, batch: ScheduleBatch, catch_up: Callable[[], None]) -> PendingStep:
        spans, numbers = batch.spans, [span.run.allocation.slot for span in batch.spans]
        slots = upload(numbers, torch.int32, self._device)
        positions = self.forwarder.cursors.read(slots)[0] + 1
        features = self.forwarder.decode(numbers, max(span.end for span in spans))
        assert features is not None
        routing = fetch_routing(
            features.routing, {span.req.id: slice(i, i + 1) for i, span in enumerate(spans) if span.routed}
        )
        return PendingStep(
            spans, self.sample(features.hidden[: len(spans)], spans, slots, positions, catch_up), routing
        )

    def _extend(self, batch: ScheduleBatch, catch_up: Callable[[], None], on_paged: Callable[[], None]) -> PendingStep:
        tensors = ForwardBatch.extend(batch, self._vocab_size, self._device)
        self.ngram.begin_forward(tensors)
        embedded = self.model.embed(tensors.input_ids)
        if self.images:
            self.images.overlay(embedded, batch.spans)
        features = self.forwarder.extend(tensors, embedded, on_paged)
        if features is None:
            return PendingStep(batch.spans, None, {})

        placed = list(zip(batch.spans, tensors.ends, strict=True))
        routed = {span.req.id: result_rows(span, end, span.routed) for span, end in placed if span.routed}
        scores = {
            span.req.id: self._score(span, features.hidden[result_rows(span, end, span.scored)])
            for span, end in placed
            if span.scored
        }
        drawn = None
        if drawing := [(span, end) for span, end in placed if batch.draws(span)]:
            spans = [span for span, _ in drawing]
            columns = list(zip(*((end - 1, span.run.allocation.slot, span.end) for span, end in drawing), strict=True))
            rows, slots, positions = upload(columns, torch.int32, self._device)
            self.sampler.seat(spans)
            drawn = self.sample(features.hidden[rows], spans, slots, positions, catch_up)
        return PendingStep(batch.spans, drawn, fetch_routing(features.routing, routed), scores)

    def _score(self, span: Span, hidden: Tensor) -> list[Scores]:
        following = upload(span.req.prompt[span.scored.start + 1 : span.scored.stop + 1], torch.int32, self._device)
        tiles = zip(hidden.split(SCORED_ROWS_AT_ONCE), following.split(SCORED_ROWS_AT_ONCE), strict=True)
        asked = [span.req.logprobs] if span.req.logprobs else []
        return [Scores(self.model.logits(tile), ids, asked * len(ids)) for tile, ids in tiles]
