"""Queueing one step on the device, without waiting for it or for the step before it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_engram.batch.forward_batch import ForwardBatch, result_rows
from sgl_engram.batch.schedule_batch import ForwardMode, ScheduleBatch, Span
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.distributed.groups import Parallel
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.cursors import Cursors
from sgl_engram.model_executor.decode_graphs import Decoded, DecodeGraphs
from sgl_engram.model_executor.forward import run_directly, run_stages
from sgl_engram.model_executor.image_encodings import ImageEncodings
from sgl_engram.model_executor.memory_plan import SCORED_ROWS_AT_ONCE
from sgl_engram.model_executor.ngram_embedding_manager import NgramEmbeddingManager
from sgl_engram.model_executor.pending_step import PendingStep
from sgl_engram.model_executor.prefill_graphs import PrefillGraphs
from sgl_engram.models.base import Features, Model
from sgl_engram.sampling.logprobs import Scores
from sgl_engram.sampling.sampler import Sampler
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.streams import Lanes, SideStreams
from sgl_kernel_ext.transfer import download, upload


@dataclass(frozen=True)
class Forwarded:
    """What a forward leaves for sampling and reporting."""

    logits: Tensor | None  # float32 [drawing spans, vocabulary]
    next_positions: Tensor  # int32 [drawing spans]
    hidden: Tensor | None  # of the last stage's rows, as is `routing`
    routing: Tensor | None
    ends: Sequence[int]  # for each span, one past its last row in those


class ModelRunner:
    def __init__(self, model: Model, config: ModelConfig, pools: StatePools, ops: Ops, parallel: Parallel) -> None:
        self.model, self.pools, self.ops, self.parallel = model, pools, ops, parallel
        self._device, self._vocab_size = pools.device, config.vocab_size
        slots = pools.sizes.slots
        self.ngram = NgramEmbeddingManager.from_model(model, config, slots, self._device)
        self.cursors = Cursors(slots, len(model.stages), self._device)
        self._sampler = Sampler(slots, config.vocab_size, ops, self._device)
        self._images = ImageEncodings(model.vision, self._device) if model.vision else None
        self._run_extend = run_directly(model, pools, ForwardMode.EXTEND, Lanes())
        self._decode_graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self, decode_buckets: Sequence[int], prefill_buckets: Sequence[int]) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if prefill_buckets:
                self._run_extend = PrefillGraphs(self.model, self.pools, prefill_buckets, pool).run_stage
            if decode_buckets:
                # A graph outlives the batch that it was captured on, so it gets the longest context there can be.
                decode = functools.partial(self._decode, longest=self.pools.sizes.longest_sequence, lanes=SideStreams())
                self._decode_graphs = DecodeGraphs(decode, decode_buckets, self.pools.padding_slot, pool)
        stream.synchronize()
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def launch(self, batch: ScheduleBatch, catch_up: Callable[[], None] = lambda: None) -> PendingStep:
        """`catch_up` takes in the step before. It is called after the forward is queued, if a token mask needs it."""
        spans = batch.spans
        drawing = [index for index, span in enumerate(spans) if batch.draws(span)]
        forwarded = self.forward(batch, drawing)
        tokens, logprobs = None, None
        reporting = [row for row, index in enumerate(drawing) if spans[index].req.logprobs]
        if forwarded.logits is not None:
            if any(spans[index].req.guided for index in drawing):
                catch_up()
            tokens = self.sample(forwarded.logits, [spans[index] for index in drawing], forwarded.next_positions)
            if reporting:
                rows = upload(reporting, torch.int64, self._device)
                asked = [params for index in drawing if (params := spans[index].req.logprobs)]
                logprobs = Scores(forwarded.logits[rows], tokens[rows], asked)
        return PendingStep(
            spans,
            drawing,
            None if tokens is None else download(tokens),
            [drawing[row] for row in reporting],
            logprobs,
            self._score_prompts(spans, forwarded),
            self._capture_routing(spans, forwarded),
            torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None,
        )

    @torch.inference_mode()
    def idle(self) -> None:
        """Stands in for a `launch`, since other data-parallel groups need this rank's experts."""
        if self.parallel.layout.dp_size > 1:
            self._forward_decode([], 1)

    def forward(self, batch: ScheduleBatch, drawing: list[int]) -> Forwarded:
        spans = batch.spans
        if batch.mode is ForwardMode.DECODE:
            decoded = self._forward_decode([span.run.lease.slot for span in spans], max(span.end for span in spans))
            assert decoded is not None
            return Forwarded(decoded.logits, decoded.next_positions, None, decoded.routing, range(1, len(spans) + 1))

        tensors = ForwardBatch.extend(batch, self._vocab_size, self._device)
        _, common = self._agree(True, [len(stage.rows) for stage in tensors.stages])
        self.ngram.begin_forward(tensors)
        embedded = self.model.embed(tensors.input_ids)
        if self._images:
            self._images.overlay(embedded, spans)
        features = run_stages(tensors.in_step_with(common, self.pools.padding_slot), embedded, self._run_extend)
        hidden, routing = features or (None, None)
        places = [[tensors.ends[index] - 1 for index in drawing], [spans[index].end for index in drawing]]
        last_rows, next_positions = upload(places, torch.int32, self._device)
        logits = self.model.logits(hidden[last_rows]) if drawing and hidden is not None else None
        return Forwarded(logits, next_positions, hidden, routing, tensors.ends)

    def sample(self, logits: Tensor, spans: Sequence[Span], positions: Tensor) -> Tensor:
        """Draw the tokens at `positions`, and make them the spans' next inputs."""
        tokens = self._sampler(logits, spans, positions)
        slots = upload([span.run.lease.slot for span in spans], torch.int64, self._device)
        self.cursors.advance(slots, positions, tokens)
        self.ngram.update_after_decode(tokens, slots, positions)
        return tokens

    def _agree(self, extends: bool, rows: list[int]) -> tuple[bool, list[int]]:
        """Whether any data-parallel group extends in this step, and the most rows that any has in each stage."""
        if self.parallel.layout.dp_size == 1:
            return extends, rows
        own = [extends, *rows, *[0] * (len(self.model.stages) - len(rows))]
        any_extends, *common = map(max, zip(*self.parallel.host.gather_integers(own), strict=True))
        return bool(any_extends), common

    def _forward_decode(self, slots: list[int], longest: int) -> Decoded | None:
        beside_extend, common = self._agree(False, [len(slots)] * len(self.model.stages))
        if not common[0]:
            return None
        if self._decode_graphs and not beside_extend and self._decode_graphs.fits(common[0]):
            return self._decode_graphs(slots, common[0])
        batch = self.cursors.decode_batch(
            upload(slots or [self.pools.padding_slot], torch.int32, self._device), longest
        )
        # Stage by stage, as an extend runs, so that every group's collectives have the same sizes.
        batch = batch.in_step_with(common, self.pools.padding_slot)
        features = run_stages(batch, self.model.embed(batch.input_ids), self._run_extend)
        return self._decoded(batch, features) if features else None

    def _decode(self, slots: Tensor, longest: int, lanes: Lanes) -> Decoded:
        batch = self.cursors.decode_batch(slots, longest)
        features = run_stages(
            batch, self.model.embed(batch.input_ids), run_directly(self.model, self.pools, batch.mode, lanes)
        )
        assert features is not None
        return self._decoded(batch, features)

    def _decoded(self, batch: ForwardBatch, features: Features) -> Decoded:
        return Decoded(self.model.logits(features.hidden), features.routing, batch.stages[0].rows.positions + 1)

    def _score_prompts(self, spans: list[Span], forwarded: Forwarded) -> dict[int, list[Scores]]:
        scores = {}
        for index, span in enumerate(spans):
            if (params := span.req.logprobs) and (scored := span.scored) and forwarded.hidden is not None:
                hidden = forwarded.hidden[result_rows(span, forwarded.ends[index], scored)]
                following = upload(span.req.prompt[scored.start + 1 : scored.stop + 1], torch.int32, self._device)
                tiles = zip(hidden.split(SCORED_ROWS_AT_ONCE), following.split(SCORED_ROWS_AT_ONCE), strict=True)
                scores[index] = [Scores(self.model.logits(tile), ids, [params] * len(ids)) for tile, ids in tiles]
        return scores

    def _capture_routing(self, spans: list[Span], forwarded: Forwarded) -> dict[int, Tensor]:
        if forwarded.routing is None or not (wanted := [index for index, span in enumerate(spans) if span.routed]):
            return {}
        routing = download(forwarded.routing.short())
        return {
            index: routing[result_rows(spans[index], forwarded.ends[index], spans[index].routed)] for index in wanted
        }
