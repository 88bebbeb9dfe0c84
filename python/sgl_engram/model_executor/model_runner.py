"""Queueing one step on the device, without waiting for it or for the step before it."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgl_engram.batch.cursors import Cursors
from sgl_engram.batch.forward_batch import DecodeInputs, ForwardBatch, padding_rows, result_offsets
from sgl_engram.batch.schedule_batch import ScheduleBatch, Span, StepShape
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.distributed.groups import LONE, Parallel
from sgl_engram.mem_cache.routing_pool import Routing
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.decode_graphs import DecodeGraphs
from sgl_engram.model_executor.device_plan import MAX_SPECULATING, SCORED_ROWS_AT_ONCE
from sgl_engram.model_executor.expert_meter import ExpertMeter
from sgl_engram.model_executor.image_encodings import ImageEncodings
from sgl_engram.model_executor.layer_by_layer import Embed, LayerByLayer
from sgl_engram.model_executor.ngram_embedding_manager import NgramEmbeddingManager
from sgl_engram.model_executor.pending_step import PendingStep, SampledTokens, fetch_routing
from sgl_engram.model_executor.stage_graphs import StageGraphs
from sgl_engram.model_executor.stages import run_stages
from sgl_engram.model_executor.tail_event import TailEvent
from sgl_engram.model_loader.updates import WeightUpdater
from sgl_engram.models.base import Features, Model
from sgl_engram.sampling.block import Block
from sgl_engram.sampling.logprobs import Scores
from sgl_engram.sampling.sampler import Sampler
from sgl_engram.speculative.speculator import Proposal, Speculator
from sgl_kernel_ext.graphs import capturing
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import SideStreams, Streams
from sgl_kernel_ext.transfer import download, mark, upload


@dataclass(frozen=True)
class ForwardOutput:
    batch: ScheduleBatch
    logits: list[tuple[Block, Tensor]] = field(default_factory=list)  # each [spans, width, vocabulary]
    routing: dict[int, Routing] = field(default_factory=dict)  # by request id, as is the next
    prompt_logprobs: dict[int, list[Scores]] = field(default_factory=dict)
    host_drafts: Callable[[], list[list[int]]] = list  # waits for them, if a grammar needs them


class ModelRunner:
    def __init__(
        self,
        model: Model,
        config: ModelConfig,
        pools: StatePools,
        ops: Ops,
        parallel: Parallel,
        updater: WeightUpdater,
        max_graph_batch: int | None,
    ) -> None:
        self.model, self.pools, self.ops, self.parallel, self.updater = model, pools, ops, parallel, updater
        self._device, self._vocab_size, slots = pools.device, config.vocab_size, pools.sizes.slots
        self.ngram = NgramEmbeddingManager.from_model(model, config, pools)
        self.cursors = Cursors(slots, self._device)
        self.sampler = Sampler(slots, config.vocab_size, ops, self._device)
        self.images = ImageEncodings(model.vision, self._device) if model.vision else None
        self.speculator = None
        if model.draft:
            requests, commit = min(slots, MAX_SPECULATING, max_graph_batch or slots), self.ngram.update_after_verify
            self.speculator = Speculator(
                model.draft, config.drafts, requests, pools, self.cursors, self.sampler, ops, commit
            )
        self.dividing = parallel.attention if model.divided_fields else LONE  # who shares a stage of many rows
        self.graph_pool: tuple[int, int] | None = None
        self.decode_graphs: DecodeGraphs | None = None
        self.stage_graphs: StageGraphs | None = None
        self.layer_by_layer: LayerByLayer | None = None  # if experts are cached
        self._tail = TailEvent(self._device)
        self.expert_meter = ExpertMeter()
        self._loans = contextlib.ExitStack()  # of the memory that a step's features lie in

    @torch.inference_mode()
    def capture_graphs(self, decode_buckets: Sequence[int], stage_buckets: Sequence[int]) -> None:
        """Either kind is left out if it has no buckets."""
        with capturing():
            self.graph_pool, streams = (pool := torch.cuda.graph_pool_handle()), SideStreams(deferred=True)
            if stage_buckets:
                self.stage_graphs = StageGraphs(self.model, self.pools, stage_buckets, pool, streams, self.dividing)
            if decode_buckets:
                buckets = sorted({*decode_buckets, *(self.speculator.row_buckets if self.speculator else ())})
                self.decode_graphs = DecodeGraphs(self.model, self.pools, buckets, pool, streams, self._tail)
                if self.speculator:
                    self.speculator.capture(pool, streams)
        self.updater.on_layout_change = lambda: self._capture_again(decode_buckets, stage_buckets)

    def _capture_again(self, decode_buckets: Sequence[int], stage_buckets: Sequence[int]) -> None:
        self.decode_graphs = self.stage_graphs = None
        if self.speculator:
            self.speculator.reset()
        gc.unfreeze()  # the old graphs are in reference cycles, and the new ones need their memory
        gc.collect()
        self.capture_graphs(decode_buckets, stage_buckets)
        gc.freeze()

    @torch.inference_mode()
    def forward(self, batch: ScheduleBatch, shape: StepShape) -> ForwardOutput:
        """An idle data-parallel group passes an empty batch, since it still joins every collective."""
        with self._loans:
            return self._forward(batch, shape)

    def _forward(self, batch: ScheduleBatch, shape: StepShape) -> ForwardOutput:
        batch, proposal = self.ngram.prepare_for_forward(batch), self._propose(batch, shape)
        host_drafts = _fetch_drafts(proposal) if proposal and batch.needs_masks else list
        decodes = proposal.inputs if proposal else self._decode_inputs(batch.decodes)
        if batch.prefills:
            features = self._forward_mixed(batch, decodes, shape)
        elif decodes:
            features = self.forward_decodes(decodes, max(span.end for span in batch.decodes), shape)
            if not proposal:
                self.ngram.update_after_forward(decodes.ids, decodes.rows)
        else:
            padding = padding_rows(self.pools.padding_slot, 1, self._device)
            self.forward_decodes(DecodeInputs(padding, torch.zeros_like(padding.slots)), 1, shape)
            features = None
        if features is None:
            return ForwardOutput(batch)

        decode_rows = proposal.whole_blocks() if proposal else slice(len(batch.decodes))
        offsets = result_offsets(batch)
        return ForwardOutput(
            batch,
            self._logits(features.hidden, self._decode_block(batch, decodes, proposal), decode_rows, offsets),
            _routing(features.routing, batch.decodes, decode_rows, offsets),
            {span.req.id: self._score(span, features.hidden, offset) for span, offset in offsets if span.scored},
            host_drafts,
        )

    def forward_decodes(self, inputs: DecodeInputs, longest: int, shape: StepShape) -> Features | None:
        """The first rows of the result are those of `inputs`."""
        graphs = self.decode_graphs
        if graphs and not shape.prefilling and shape.rows[0] <= graphs.buckets[-1]:
            return graphs.run(inputs, shape.rows[0])
        batch = ForwardBatch.decode(inputs, len(self.model.stages), longest)
        return self._run_stages(batch, lambda part: self.model.embed(batch.input_ids[part]), shape)

    @torch.inference_mode()
    def sample(self, output: ForwardOutput) -> PendingStep:
        """Draw each span's tokens, and make the last of them its next input."""
        sampled, verified = [], None
        for block, logits in output.logits:
            if self.speculator and block.drafts.shape[1]:
                tokens, logits = self.sampler(logits, block, output.host_drafts())
                accepted = self.speculator.accept(tokens)
                self.sampler.penalties.count(tokens, accepted.kept, block)
                verified = accepted.download()
            else:
                tokens, logits = self.sampler(logits, block)
                self.feed_back(tokens, block)
            sampled.append(SampledTokens(self.ops, block, logits, tokens))
        spans = output.batch.spans
        return PendingStep(
            spans,
            sampled,
            self.pools.take_non_finite(),
            (self.updater.check_files, self.parallel.check_sums),
            output.routing,
            output.prompt_logprobs,
            verified,
            self._tail.wait,
            self.expert_meter.fetch(),
        )

    def feed_back(self, tokens: Tensor, block: Block) -> None:
        """Make tokens [spans, 1] the spans' next inputs."""
        self.sampler.penalties.count(tokens, None, block)
        self.cursors.advance(block.slots, block.positions[:, 0], tokens[:, 0])
        self.ngram.update_after_decode(tokens[:, 0], block.slots, block.positions[:, 0])

    def _propose(self, batch: ScheduleBatch, shape: StepShape) -> Proposal | None:
        """A group with no drafts of its own still runs the draft's experts for the others."""
        if not (self.speculator and shape.drafting):
            return None
        spans = batch.decodes if batch.drafts else []
        slots, max_rows = [span.run.allocation.slot for span in spans], [span.end - span.start for span in spans]
        proposal = self.speculator.propose(slots, max_rows, batch.drafts, shape.drafting)
        return proposal if spans else None

    def _decode_inputs(self, spans: list[Span]) -> DecodeInputs | None:
        if not spans:
            return None
        slots = upload([span.run.allocation.slot for span in spans], torch.int32, self._device)
        positions, ids = self.cursors.read(slots)
        return DecodeInputs(Rows.build(positions=positions, slots=slots), ids)

    def _forward_mixed(self, batch: ScheduleBatch, decodes: DecodeInputs | None, shape: StepShape) -> Features | None:
        tensors = ForwardBatch.mixed(batch, decodes, self._vocab_size, self._device)
        self.ngram.load_history(tensors.engram_history, batch.prefills)

        def embed(part: slice) -> Tensor:
            embedded = self.model.embed(tensors.input_ids[part])
            if self.images:
                self.images.overlay(embedded, batch.prefills, batch.decode_rows - part.start)
            return embedded

        features = self._run_stages(tensors, embed, shape)
        certain = slice(batch.decode_rows if batch.drafts else 0, None)
        self.ngram.update_after_forward(tensors.input_ids[certain], tensors.stages[0].rows[certain])
        return features

    def _run_stages(self, batch: ForwardBatch, embed: Embed, shape: StepShape) -> Features | None:
        batch, decoding = batch.padded_to(shape, self.pools.padding_slot), not shape.prefilling
        if self.layer_by_layer and self.layer_by_layer.covers(shape):
            return self._loans.enter_context(self.layer_by_layer.run(batch, embed, self._tail))
        model, pools, embedded = self.model, self.pools, embed(slice(0, None))
        graphs = None if decoding and not self.decode_graphs else self.stage_graphs  # --disable-decode-cuda-graph
        return run_stages(
            model,
            pools,
            batch,
            embedded,
            Streams(),
            self._tail,
            decoding=decoding,
            graphs=graphs,
            dividing=self.dividing,
        )

    def _decode_block(
        self, batch: ScheduleBatch, decodes: DecodeInputs | None, proposal: Proposal | None
    ) -> Block | None:
        if proposal:
            ranks = torch.arange(1, proposal.drafts.shape[1] + 2, dtype=torch.int32, device=self._device)
            positions = self.cursors.read(proposal.slots)[0][:, None] + ranks
            return Block(batch.decodes, proposal.slots, positions, proposal.drafts)
        return Block.without_drafts(batch.decodes, decodes.rows.slots, decodes.rows.positions + 1) if decodes else None

    def _logits(
        self, hidden: Tensor, decoding: Block | None, decode_rows: Tensor | slice, offsets: list[tuple[Span, int]]
    ) -> list[tuple[Block, Tensor]]:
        """For the decodes, and for the prefills that end here. The head is read once for both."""
        blocks = [(decoding, hidden[decode_rows])] if decoding else []
        if ending := [(span, offset) for span, offset in offsets if span.draws]:
            spans = [span for span, _ in ending]
            each = [(span.end - 1 + offset, span.run.allocation.slot, span.end) for span, offset in ending]
            rows, slots, positions = upload(list(zip(*each, strict=True)), torch.int32, self._device)
            self.sampler.load_params(spans)
            blocks.append((Block.without_drafts(spans, slots, positions), hidden[rows]))
        if not blocks:
            return []
        parts = [rows for _, rows in blocks]
        logits = self.model.logits(parts[0] if len(parts) == 1 else torch.cat(parts)).split(list(map(len, parts)))
        return [(block, own.unflatten(0, block.positions.shape)) for (block, _), own in zip(blocks, logits)]

    def _score(self, span: Span, hidden: Tensor, offset: int) -> list[Scores]:
        first, end = span.scored.start, span.scored.stop
        hidden = hidden[first + offset : end + offset]
        following = upload(span.req.prompt[first + 1 : end + 1], torch.int32, self._device)
        tiles = zip(hidden.split(SCORED_ROWS_AT_ONCE), following.split(SCORED_ROWS_AT_ONCE), strict=True)
        asked = [span.req.logprobs] if span.req.logprobs else []
        return [Scores(self.ops, self.model.logits(tile), ids, asked * len(ids)) for tile, ids in tiles]


def _fetch_drafts(proposal: Proposal) -> Callable[[], list[list[int]]]:
    """Queued before the verify, so that masks are made while that runs."""
    drafts, arrived = download(proposal.drafts), mark()

    def wait() -> list[list[int]]:
        arrived()
        return drafts.tolist()

    return wait


def _routing(
    routing: Tensor | None, decodes: list[Span], decode_rows: Tensor | slice, offsets: list[tuple[Span, int]]
) -> dict[int, Routing]:
    if routing is None:
        return {}
    rows = {span.req.id: slice(span.routed.start + at, span.end + at) for span, at in offsets if span.routed}
    fetched = fetch_routing(routing, rows)
    if routed := [(index, span) for index, span in enumerate(decodes) if span.routed]:
        width = len(routing := routing[decode_rows]) // len(decodes)
        fetched |= fetch_routing(routing, {span.req.id: slice(i * width, (i + 1) * width) for i, span in routed})
    return fetched
