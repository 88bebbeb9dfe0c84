"""The stack: hyper-connected layers of attention and experts, with Engram before some of them."""

import functools
from collections.abc import Callable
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
from sgl_engram.models.deepseek_v41.vision import Vision
from sgl_kernel_ext.reference.hyper import HyperWeights


class Residual(NamedTuple):
    """What enters a sublayer."""

    streams: Tensor  # [rows, copies, hidden]
    x: Tensor  # [rows, hidden]: its input, read from the streams and normalised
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
        self.has_indexer = index in config.index_source_layer_ids
        self._engram = EngramMemory(config, index, weights / "engram") if has_engram else None
        self._compressor = Compressor(config, index, rope, weights / "attn") if is_source else None
        self.attn_norm = weights.norm("attn_norm", config.hidden_size)
        self._attn_mix = _hyper_weights(config, "hc_attn", weights)
        self._attention = Attention(config, index, rope, options.round_wo_a_input, weights / "attn")
        self._ffn_norm = weights.norm("ffn_norm", config.hidden_size)
        self._ffn_mix = _hyper_weights(config, "hc_ffn", weights)
        self._moe = MixtureOfExperts(config, weights / "ffn")

    def recall(self, residual: Residual, step: Step) -> Callable[[Tensor], Tensor] | None:
        """If the layer has Engram: start its lookup, and return what applies it to the streams."""
        if self._engram is None or residual.table_rows is None:
            return None
        return self._engram.recall(residual.table_rows, residual.in_image, step)

    def enter(self, residual: Residual, streams: Tensor, x: Tensor, step: Step) -> Residual:
        if self._compressor:
            self._compressor(x, step)
        return residual._replace(streams=streams, x=x)

    def attend(self, entering: Residual, step: Step) -> Residual:
        """The first sublayer. A sublayer's mix is not needed until it is over, so it is computed beside it."""
        mix = step.lanes.fork(lambda: self._ops.hyper_mix(entering.streams, self._attn_mix))
        output, selection = self._attention(entering.x, Selection(entering.picks, entering.blocks), step)
        streams, x = self._ops.hyper_step(entering.streams, output, mix(), self._ffn_norm, self._eps)
        return entering._replace(streams=streams, x=x, picks=selection.picks, blocks=selection.blocks)

    def feed_forward(self, entering: Residual, step: Step) -> tuple[Residual, Tensor, Tensor]:
        """The second sublayer. Its output and mix are returned for the caller to write to the streams."""
        mix = step.lanes.fork(lambda: self._ops.hyper_mix(entering.streams, self._ffn_mix))
        output, chosen = self._moe(entering.x, entering.in_image, step)
        if entering.routing is not None:
            entering.routing[:, self._index] = chosen
        return entering, output, mix()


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
        self._layers = [
            Layer(config, index, far if config.compress_ratios[index] else near, options, weights / "layers" / index)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = weights.norm("norm", config.hidden_size)
        self._parallel = weights.parallel
        self._head = weights.matrix(["head"], config.vocab_size, config.hidden_size, weights.parallel.layout.attention)
        self._first_mix = torch.eye(1, (2 + config.hc_mult) * config.hc_mult).to(weights.device)  # reads stream 0
        layer_stages = [functools.partial(self._run_layer, index) for index in range(len(self._layers))]
        self.stages: list[Stage] = [self._begin, *layer_stages]

    def embed(self, ids: Tensor) -> Tensor:
        return self._embed.index_select(0, ids.clamp_max(len(self._embed) - 1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._parallel.attention.gather(self._ops.dense(hidden, self._head, True)).transpose(0, 1).flatten(1)

    def _begin(self, tokens: Tokens, step: Step) -> Residual:
        config, (ids, _, embedded) = self._config, tokens
        residual = Residual(
            embedded[:, None].repeat(1, config.hc_mult, 1),
            embedded,
            tokens.in_image,
            self.engram_hasher(ids, step.rows, step.mode) if self.engram_hasher else None,
            ids.new_empty(len(ids), len(self._layers), config.num_experts_per_tok) if self._keep_routing else None,
        )
        first, mix = self._layers[0], self._first_mix.repeat(len(ids), 1)
        gate = first.recall(residual, step)
        streams = gate(residual.streams) if gate else residual.streams
        return first.enter(residual, streams, self._ops.hyper_read(streams, mix, first.attn_norm, self._eps), step)

    def _run_layer(self, index: int, entering: Residual, step: Step) -> Residual | Features:
        ops, layer = self._ops, self._layers[index]
        if index + 1 == len(self._layers):
            residual, output, mix = layer.feed_forward(layer.attend(entering, step), step)
            return Features(ops.hyper_step(residual.streams, output, mix, self._norm, self._eps)[1], residual.routing)

        # The next layer's table rows are fetched beside this one, but never across an indexer's graph break.
        following = self._layers[index + 1]
        gate = None if layer.has_indexer else following.recall(entering, step)
        attended = layer.attend(entering, step)
        gate = gate or following.recall(entering, step)
        residual, output, mix = layer.feed_forward(attended, step)
        if gate:
            streams = gate(ops.hyper_write(residual.streams, output, mix))
            x = ops.hyper_read(streams, mix, following.attn_norm, self._eps)
        else:
            streams, x = ops.hyper_step(residual.streams, output, mix, following.attn_norm, self._eps)
        return following.enter(residual, streams, x, step)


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
