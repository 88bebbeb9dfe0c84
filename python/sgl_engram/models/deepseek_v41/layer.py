"""A layer: attention, then experts, each hyper-connected to the residual streams."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.layers.engram.memory import EngramMemory
from sgl_engram.layers.moe import MixtureOfExperts
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.deepseek_v41.attention import Attention
from sgl_engram.models.deepseek_v41.compressor import Compressor
from sgl_engram.models.deepseek_v41.indexer import Selection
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
    features: Tensor | None = None  # [rows, target layers, hidden]: what the draft is told of the rows


class Layer:
    def __init__(
        self, config: DeepseekV41Config, index: int, rope: Tensor, attention: Attention, weights: Weights
    ) -> None:
        self._ops, self._eps, self._index = weights.ops, config.rms_norm_eps, index
        has_engram, is_source = index in config.engram_layer_ids, index in config.kv_source_layer_ids
        targets = config.dspark_target_layer_ids
        self._feature = targets.index(index) if index in targets else None
        self.has_indexer = index in config.index_source_layer_ids
        self._engram = EngramMemory(config, index, weights / "engram") if has_engram else None
        self._compressor = Compressor(config, index, rope, weights / "attn") if is_source else None
        self.attn_norm = weights.norm("attn_norm", config.hidden_size)
        self._attn_mix = _hyper_weights(config, "hc_attn", weights)
        self._attention = attention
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
        if residual.features is not None and self._feature is not None:
            torch.mean(streams, 1, out=residual.features[:, self._feature])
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
