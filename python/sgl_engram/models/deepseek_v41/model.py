"""The stack: hyper-connected layers of attention and experts, with Engram before some of them."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import ForwardMode
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.layers.engram.hasher import EngramHasher
from sgl_engram.layers.engram.layout import EngramLayout
from sgl_engram.layers.rope import rope_table
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import Features, ModelOptions, Stage, Tokens
from sgl_engram.models.deepseek_v41.attention import Attention
from sgl_engram.models.deepseek_v41.dspark import DraftContext, DSpark
from sgl_engram.models.deepseek_v41.layer import Layer, Residual
from sgl_engram.models.deepseek_v41.vision import Vision


class DeepseekV41:
    """A stage ends with the next layer's input and the global KV made from it, since every row needs that much."""

    def __init__(self, config: DeepseekV41Config, options: ModelOptions, weights: Weights) -> None:
        self._ops, self._config, self._keep_routing = weights.ops, config, options.keep_routing
        self._eps = config.rms_norm_eps
        self.engram_hasher = None
        if config.engram_layer_ids:
            layout, pad = EngramLayout.from_config(config), config.engram_pad_token_id
            self.engram_hasher = EngramHasher(layout, options.token_map, pad, options.slots, self._ops, weights.device)
        near, far = (
            rope_table(config.qk_rope_head_dim, theta, yarn, options.context_len, weights.device)
            for theta, yarn in [(config.rope_theta, None), (config.compress_rope_theta, config.rope_scaling)]
        )
        self._embed = weights.plain("embed.weight", "embedding", config.vocab_size, config.hidden_size)
        self.vision = Vision(config.vision, config.hidden_size, weights) if config.vision else None
        self._layers = []
        for index in range(config.num_hidden_layers):
            rope, own = far if config.compress_ratios[index] else near, weights / "layers" / index
            attention = Attention(config, index, rope, options.round_wo_a_input, own / "attn")
            self._layers.append(Layer(config, index, rope, attention, own))
        self._context = DraftContext(config, near, weights / "mtp") if config.draft_context else None
        self.draft = DSpark(config, self, near, options.round_wo_a_input, weights / "mtp") if config.drafts else None
        self._norm = weights.norm("norm", config.hidden_size)
        self._parallel = weights.parallel
        self._head = weights.matrix(["head"], config.vocab_size, config.hidden_size, weights.parallel.layout.attention)
        layer_stages = [functools.partial(self._run_layer, index) for index in range(len(self._layers))]
        self.stages: list[Stage] = [self._begin, *layer_stages]

    def embed(self, ids: Tensor) -> Tensor:
        return self._embed.index_select(0, ids.clamp_max(len(self._embed) - 1))

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._ops.dense(hidden, self._head, out_dtype=torch.float32)
        return self._parallel.attention.all_gather(own).transpose(0, 1).flatten(1)

    def _begin(self, tokens: Tokens, step: Step) -> Residual:
        config, (ids, _, embedded) = self._config, tokens
        targets = len(config.dspark_target_layer_ids)
        residual = Residual(
            torch.stack([embedded] * config.hc_mult, 1),
            embedded,
            tokens.in_image,
            self.engram_hasher(ids, step.rows, step.mode) if self.engram_hasher else None,
            ids.new_empty(len(ids), len(self._layers), config.num_experts_per_tok) if self._keep_routing else None,
            features=embedded.new_empty(len(ids), targets, config.hidden_size) if self._context else None,
        )
        residual, first = self._recall_ahead(residual, step), self._layers[0]
        if gate := first.recall(residual, step):
            residual = residual._replace(streams=gate(residual.streams))
        x = self._ops.rms_norm(residual.streams[:, 0], first.entrance.norm, self._eps)
        return first.enter(residual._replace(x=x), step)

    def _recall_ahead(self, residual: Residual, step: Step) -> Residual:
        """Table rows depend on ids alone, so every lookup starts now whose layer is reached without a break."""
        aside, reached = replace(step, streams=step.streams.background), self._layers[1 : 1 + step.unbroken]
        recalls = {index: gate for index, layer in enumerate(reached, 1) if (gate := layer.recall(residual, aside))}
        may_drop_rows = recalls and step.mode is ForwardMode.EXTEND
        places = torch.arange(len(step.rows), dtype=torch.int32, device=residual.x.device) if may_drop_rows else None
        return residual._replace(recalls=recalls, places=places)

    def _run_layer(self, index: int, entering: Residual, step: Step) -> Residual | Features:
        ops, layer = self._ops, self._layers[index]
        if index + 1 == len(self._layers):
            return self._finish(layer, entering, step)

        # A lookup that has not started yet runs beside this layer, but never across an indexer's graph break.
        following, gate = self._layers[index + 1], (entering.recalls or {}).pop(index + 1, None)
        places = entering.places if gate else None
        gate = gate or (None if layer.has_indexer else following.recall(entering, step))
        attended = layer.attend(entering, step)
        gate = gate or following.recall(entering, step)
        residual, output, mix = layer.feed_forward(attended, step)
        if not gate:
            return following.enter(following.entrance.after(residual, output, mix, step), step)
        streams = gate(ops.hyper_write(residual.streams, output, mix), places)
        x = ops.hyper_read(streams, mix, following.entrance.norm, self._eps)
        return following.enter(residual._replace(streams=streams, x=x, mix=None), step)

    def _finish(self, last: Layer, entering: Residual, step: Step) -> Features:
        context, features = self._context, entering.features
        stored = step.streams.fork(lambda: context.store(features, step)) if context and features is not None else None
        residual, output, mix = last.feed_forward(last.attend(entering, step), step)
        _, hidden = self._ops.hyper_step(residual.streams, output, mix, self._norm, self._eps)
        if stored:
            stored()
        return Features(hidden, residual.routing)
