"""The stack: hyper-connected layers of attention and experts, with Engram before some of them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.layers.engram.hasher import EngramHasher
from sgl_engram.layers.engram.layout import EngramLayout
from sgl_engram.layers.engram.memory import EngramMemory
from sgl_engram.layers.moe import MixtureOfExperts
from sgl_engram.layers.rope import rope_table
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import Features, ModelOptions, Stage, Tokens
from sgl_engram.models.deepseek_v41.attention import Attention
from sgl_engram.models.deepseek_v41.compressor import Compressor
from sgl_engram.models.deepseek_v41.indexer import Selection
from sgl_kernel_ext.reference.hyper import HyperWeights


class Residual(NamedTuple):
    """What enters a layer."""

    streams: Tensor  # [rows, copies, hidden]
    x: Tensor  # [rows, hidden]: its attention's input, read from the streams and normalised
    in_image: Tensor
    table_rows: Tensor | None
    routing: Tensor | None
    picks: Tensor | None = None
    blocks: Tensor | None = None


class Layer:
    def __init__(
        self, config: DeepseekV41Config, index: int, rope: Tensor, options: ModelOptions, weights: Weights
    ) -> None:
        self._ops, self._eps, self._index = weights.ops, config.rms_norm_eps, index
        has_engram, is_source = index in config.engram_layer_ids, index in config.kv_source_layer_ids
        self.engram = EngramMemory(config, index, weights / "engram") if has_engram else None
        self.compressor = Compressor(config, index, rope, weights / "attn") if is_source else None
        self.attn_norm = weights.norm("attn_norm", config.hidden_size)
        self._attn_mix = _hyper_weights(config, "hc_attn", weights)
        self._attention = Attention(config, index, rope, options.round_wo_a_input, weights / "attn")
        self._ffn_norm = weights.norm("ffn_norm", config.hidden_size)
        self._ffn_mix = _hyper_weights(config, "hc_ffn", weights)
        self._moe = MixtureOfExperts(config, weights / "ffn")

    def __call__(self, entering: Residual, step: Step) -> tuple[Residual, Tensor, Tensor]:
        """Run both sublayers. Returns the residual before the second's output is written, that output and its mix."""
        ops = self._ops
        # A sublayer's mix is first needed after the sublayer, so it is computed beside it.
        mix = step.lanes.fork(lambda: ops.hyper_mix(entering.streams, self._attn_mix))
        output, selection = self._attention(entering.x, Selection(entering.picks, entering.blocks), step)
        streams, x = ops.hyper_step(entering.streams, output, mix(), self._ffn_norm, self._eps)

        mix = step.lanes.fork(lambda: ops.hyper_mix(streams, self._ffn_mix))
        output, chosen = self._moe(x, entering.in_image, step.lanes)
        if entering.routing is not None:
            entering.routing[:, self._index] = chosen
        return entering._replace(streams=streams, picks=selection.picks, blocks=selection.blocks), output, mix()


class DeepseekV41:
    """A stage ends with the next layer's input and the global KV made from it, since every row needs that much."""

    def __init__(self, config: DeepseekV41Config, options: ModelOptions, weights: Weights) -> None:
        self._ops, self._config, self._keep_routing = weights.ops, config, options.keep_routing
        self.engram_hasher = None
        if config.engram_layer_ids:
            layout, pad = EngramLayout.from_config(config), config.engram_pad_token_id
            self.engram_hasher = EngramHasher(layout, options.token_map, pad, options.slots, self._ops, weights.device)
        near, far = (
            rope_table(config.qk_rope_head_dim, theta, yarn, options.context_len, weights.device)
            for theta, yarn in [(config.rope_theta, None), (config.compress_rope_theta, config.rope_scaling)]
        )
        self._embed = weights.plain("embed.weight", "embedding", config.vocab_size, config.hidden_size)
        self._layers = [
            Layer(config, index, far if config.compress_ratios[index] else near, options, weights / "layers" / index)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = weights.norm("norm", config.hidden_size)
        self._head = weights.matrix(["head"], config.vocab_size, config.hidden_size)
        self._first_mix = torch.eye(1, (2 + config.hc_mult) * config.hc_mult).to(weights.device)  # reads stream 0
        layer_stages = [functools.partial(self._run_layer, index) for index in range(len(self._layers))]
        self.stages: list[Stage] = [self._embed_tokens, *layer_stages]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.dense(hidden, self._head, True)

    def _embed_tokens(self, tokens: Tokens, step: Step) -> Residual:
        config, ids = self._config, tokens.ids
        embedded = self._embed.index_select(0, ids)
        residual = Residual(
            embedded[:, None].repeat(1, config.hc_mult, 1),
            embedded,
            tokens.in_image,
            self.engram_hasher(ids, step.rows, step.mode) if self.engram_hasher else None,
            ids.new_empty(len(ids), len(self._layers), config.num_experts_per_tok) if self._keep_routing else None,
        )
        return self._enter(self._layers[0], residual, None, self._first_mix.repeat(len(ids), 1), step)

    def _run_layer(self, index: int, entering: Residual, step: Step) -> Residual | Features:
        residual, output, mix = self._layers[index](entering, step)
        if index + 1 < len(self._layers):
            return self._enter(self._layers[index + 1], residual, output, mix, step)
        _, hidden = self._ops.hyper_step(residual.streams, output, mix, self._norm, self._config.rms_norm_eps)
        return Features(hidden, residual.routing)

    def _enter(self, layer: Layer, residual: Residual, output: Tensor | None, mix: Tensor, step: Step) -> Residual:
        """Write the last sublayer's `output`, if there was one, and take the streams up to `layer`'s attention."""
        ops, eps, streams = self._ops, self._config.rms_norm_eps, residual.streams
        if output is not None and layer.engram is None:
            streams, x = ops.hyper_step(streams, output, mix, layer.attn_norm, eps)
        else:
            if output is not None:
                streams = ops.hyper_write(streams, output, mix)
            if layer.engram and residual.table_rows is not None:
                streams = layer.engram(streams, residual.table_rows, residual.in_image)
            x = ops.hyper_read(streams, mix, layer.attn_norm, eps)
        if layer.compressor:
            layer.compressor(x, step)
        return residual._replace(streams=streams, x=x)


def _hyper_weights(config: DeepseekV41Config, name: str, weights: Weights) -> HyperWeights:
    outputs = (2 + config.hc_mult) * config.hc_mult
    return HyperWeights(
        weights.float32(f"{name}_fn", "matrix", outputs, config.hc_mult * config.hidden_size),
        weights.float32(f"{name}_base", "offset", outputs),
        weights.float32(f"{name}_scale", "gain", 3),
        config.hc_sinkhorn_iters,
        config.hc_eps,
        config.rms_norm_eps,
    )
