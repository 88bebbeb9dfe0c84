"""The stack: hyper-connected layers of attention and experts, with Engram before some of them."""

import functools

import torch
from torch import Tensor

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
        engrams = {index: self._layers[index].engram for index in config.engram_layer_ids}
        self.engram_tables = {index: engram.table for index, engram in engrams.items() if engram}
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
        config, first, (ids, in_image, embedded) = self._config, self._layers[0], tokens
        streams, targets = torch.stack([embedded] * config.hc_mult, 1), len(config.dspark_target_layer_ids)
        if first.engram:
            streams = first.engram(streams, step.prefetched(), in_image)
        residual = Residual(
            streams,
            self._ops.rms_norm(streams[:, 0], first.attn_hc.norm, self._eps),
            in_image,
            ids.new_empty(len(ids), len(self._layers), config.num_experts_per_tok) if self._keep_routing else None,
            features=embedded.new_empty(len(ids), targets, config.hidden_size) if self._context else None,
        )
        return first.enter(residual, step)

    def _run_layer(self, index: int, entering: Residual, step: Step) -> Residual | Features:
        ops, layer = self._ops, self._layers[index]
        if index + 1 == len(self._layers):
            return self._finish(layer, entering, step)
        following = self._layers[index + 1]
        residual, output, mix = layer.feed_forward(layer.attend(entering, step), step)
        if following.engram is None:
            return following.enter(following.attn_hc.after(residual, output, mix, step), step)
        streams = following.engram(ops.hyper_write(residual.streams, output, mix), step.prefetched(), residual.in_image)
        x = ops.hyper_read(streams, mix, following.attn_hc.norm, self._eps)
        return following.enter(residual._replace(streams=streams, x=x, mix=None), step)

    def _finish(self, last: Layer, entering: Residual, step: Step) -> Features:
        context, features = self._context, entering.features
        stored = step.streams.fork(lambda: context.store(features, step)) if context and features is not None else None
        residual, output, mix = last.feed_forward(last.attend(entering, step), step)
        _, hidden = self._ops.hyper_step(residual.streams, output, mix, self._norm, self._eps)
        if stored:
            stored()
        return Features(hidden, residual.routing)
