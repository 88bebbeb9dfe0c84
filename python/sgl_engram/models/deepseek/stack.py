"""The stack: hyper-connected layers of attention and experts, with Engram before any that have it."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sgl_engram.configs.deepseek import DeepseekConfig
from sgl_engram.layers.engram.engram import Engram
from sgl_engram.layers.engram.hasher import EngramHasher
from sgl_engram.layers.engram.tables.readers import Table
from sgl_engram.layers.rope import rope_table
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import Features, ModelOptions, Stage, Tokens
from sgl_engram.models.deepseek.dspark import DraftContext, DSpark
from sgl_engram.models.deepseek.hyper_connections import DIVIDED_FIELDS, Reader, Residual
from sgl_engram.models.deepseek.layer import Layer
from sgl_engram.models.deepseek.variant import Variant


class Stack:
    """A stage ends with the next layer's input and the global KV made from it, since every row needs that much."""

    divided_fields = DIVIDED_FIELDS
    engram_hasher: EngramHasher | None = None
    vision: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self,
        config: DeepseekConfig,
        variant: Variant,
        options: ModelOptions,
        weights: Weights,
        load_layer: Callable[[int, Tensor, Weights], Layer],
    ) -> None:
        """`load_layer` takes a layer's index, its rotary table and its weights."""
        self._ops, self._config, self._variant, self._keep_routing = weights.ops, config, variant, options.keep_routing
        weights = weights.in_blocks(config.scale_block)
        near, far = (
            rope_table(config.qk_rope_head_dim, theta, yarn, options.context_len, weights.device)
            for theta, yarn in [(config.rope_theta, None), (config.compress_rope_theta, config.rope_scaling)]
        )
        self._embed = weights.plain("embed.weight", "embedding", config.vocab_size, config.hidden_size)
        self._layers = [
            load_layer(index, far if config.compress_ratios[index] else near, weights / "layers" / index)
            for index in range(config.num_hidden_layers)
        ]
        self._context = DraftContext(config, variant, near, weights / "mtp") if config.draft_context else None
        self.draft = None
        if config.drafts:
            self.draft = DSpark(config, variant, self, near, options.round_wo_a_input, weights / "mtp")
        self._reader = Reader.of_head(config, variant, weights)
        self._parallel = weights.parallel
        self._head = weights.matrix(["head"], config.vocab_size, config.hidden_size, weights.parallel.layout.attention)
        layer_stages = [functools.partial(self._run_layer, index) for index in range(len(self._layers))]
        self.stages: list[Stage] = [self._begin, *layer_stages]
        self.engram_tables: Mapping[int, Table] = {}

    def embed(self, ids: Tensor) -> Tensor:
        return self._embed.index_select(0, ids.clamp_max(len(self._embed) - 1))

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._ops.dense(hidden, self._head, out_dtype=torch.float32)
        return self._parallel.attention.all_gather(own).transpose(0, 1).flatten(1)

    def _begin(self, tokens: Tokens, step: Step) -> Residual:
        config, first, (ids, in_image, embedded) = self._config, self._layers[0], tokens
        streams = torch.stack([step.division.own(embedded)] * config.hc_mult, 1)
        targets = len(self._variant.draft_inputs)
        if first.engram:
            streams = _add_engram(first.engram, streams, in_image, step)
        routed = (len(ids), len(self._layers), config.num_experts_per_tok)
        residual = first.attn_hc.first(streams, in_image)._replace(
            ids=ids if self._variant.hash_layers else None,
            routing=ids.new_empty(routed) if self._keep_routing else None,
            features=embedded.new_empty(len(streams), targets, config.hidden_size) if self._context else None,
        )
        return self._enter(0, residual, step)

    def _enter(self, index: int, entering: Residual, step: Step) -> Residual:
        """What every row needs of a layer, whether or not it goes on to run it."""
        self._layers[index].attention.enter(entering.x, step)
        self._keep_features(index, entering.streams, entering.features)
        return entering

    def _keep_features(self, index: int, streams: Tensor, features: Tensor | None) -> None:
        if features is not None and index in (inputs := self._variant.draft_inputs):
            torch.mean(streams, 1, out=features[:, inputs.index(index)])

    def _run_layer(self, index: int, entering: Residual, step: Step) -> Residual | Features:
        ops, layer = self._ops, self._layers[index]
        if index + 1 == len(self._layers):
            return self._finish(layer, entering, step)
        following = self._layers[index + 1]
        residual, output, mix = layer.feed_forward(layer.attend(entering, step), step)
        if following.engram is None:
            return self._enter(index + 1, following.attn_hc.after(residual, output, mix, step), step)
        written = ops.hyper_write(residual.streams, output.total(ops), mix)
        del output  # the experts' outputs would add to Engram's peak of memory
        streams = _add_engram(following.engram, written, residual.in_image, step)
        x = ops.hyper_read(streams, mix, following.attn_hc.norm, self._config.rms_norm_eps)
        return self._enter(index + 1, residual._replace(streams=streams, x=x, mix=None), step)

    def _finish(self, last: Layer, entering: Residual, step: Step) -> Features:
        """The draft's context is stored beside the last layer, unless it needs what that layer makes."""
        store = functools.partial(self._store_context, entering.features, step)
        at_hand = entering.features is not None and len(self._layers) not in self._variant.draft_inputs
        stored = step.streams.fork(store) if at_hand else store
        residual, output, mix = last.feed_forward(last.attend(entering, step), step)
        streams, hidden = self._reader.step(residual.streams, output, mix)
        self._keep_features(len(self._layers), streams, entering.features)
        stored()
        return Features(step.division.gather(hidden), residual.routing)

    def _store_context(self, features: Tensor | None, step: Step) -> None:
        if self._context and features is not None:
            self._context.store(features, step)


def _add_engram(engram: Engram, streams: Tensor, in_image: Tensor, step: Step) -> Tensor:
    return engram(streams, step.division.own(step.prefetched()), step.division.own(in_image))
