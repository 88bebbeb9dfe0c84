"""A layer: attention, then experts, each hyper-connected to the residual streams."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.layers.engram.engram import Engram
from sgl_engram.layers.moe import MixtureOfExperts, MoeSizes
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.deepseek_v41.attention import Attention
from sgl_engram.models.deepseek_v41.compressor import Compressor
from sgl_engram.models.deepseek_v41.indexer import Selection
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.hyper import HyperWeights


class Residual(NamedTuple):
    """What enters a sublayer."""

    streams: Tensor  # [rows, copies, hidden]
    x: Tensor  # [rows, hidden]: its input, read from the streams and normalised
    in_image: Tensor
    routing: Tensor | None = None
    picks: Tensor | None = None
    blocks: Tensor | None = None
    features: Tensor | None = None  # [rows, target layers, hidden]: the draft's inputs
    mix: Tensor | None = None  # the sublayer's, if it was made along with the streams


@dataclass(frozen=True)
class HyperConnection:
    """How a sublayer reads the residual streams, and how it mixes its output back into them."""

    ops: Ops
    norm: Tensor
    eps: float
    weights: HyperWeights

    def after(self, residual: Residual, output: Tensor, mix: Tensor, step: Step) -> Residual:
        """Write the `output` of the sublayer before, which has that `mix`, and read this one's input."""
        if not step.decoding:  # many rows are bound by passes over the streams, and this saves one
            streams, x, own = self.ops.hyper_advance(residual.streams, output, mix, self.norm, self.eps, self.weights)
            return residual._replace(streams=streams, x=x, mix=own)
        streams, x = self.ops.hyper_step(residual.streams, output, mix, self.norm, self.eps)
        return residual._replace(streams=streams, x=x, mix=None)

    def mix(self, entering: Residual, step: Step) -> Callable[[], Tensor]:
        """A sublayer's mix is not needed until it is over, so unless it is at hand it is computed beside it."""
        if (made := entering.mix) is not None:
            return lambda: made
        return step.streams.fork(lambda: self.ops.hyper_mix(entering.streams, self.weights))


class Layer:
    def __init__(
        self, config: DeepseekV41Config, index: int, rope: Tensor, attention: Attention, weights: Weights
    ) -> None:
        self._index = index
        has_engram, is_source = index in config.engram_layer_ids, index in config.kv_source_layer_ids
        targets = config.dspark_target_layer_ids
        self._feature = targets.index(index) if index in targets else None
        self.engram = _engram(config, index, weights / "engram") if has_engram else None
        self._compressor = Compressor(config, index, rope, weights / "attn") if is_source else None
        self.attn_hc = _hyper_connection(config, "attn", weights)
        self._attention = attention
        self._ffn_hc = _hyper_connection(config, "ffn", weights)
        self._moe = MixtureOfExperts(_moe_sizes(config), weights / "ffn")

    def enter(self, entering: Residual, step: Step) -> Residual:
        """What every row needs of this layer, whether or not it goes on to run it."""
        if self._compressor:
            self._compressor(entering.x, step)
        if entering.features is not None and self._feature is not None:
            torch.mean(entering.streams, 1, out=entering.features[:, self._feature])
        return entering

    def attend(self, entering: Residual, step: Step) -> Residual:
        """The first sublayer."""
        mix = self.attn_hc.mix(entering, step)
        output, (picks, blocks) = self._attention(entering.x, Selection(entering.picks, entering.blocks), step)
        return self._ffn_hc.after(entering._replace(picks=picks, blocks=blocks), output, mix(), step)

    def feed_forward(self, entering: Residual, step: Step) -> tuple[Residual, Tensor, Tensor]:
        """The second sublayer. Its output and mix are returned for the caller to write to the streams."""
        mix = self._ffn_hc.mix(entering, step)
        output, chosen = self._moe(entering.x, entering.in_image, step)
        if entering.routing is not None:
            entering.routing[:, self._index] = chosen
        return entering, output, mix()


def _engram(config: DeepseekV41Config, layer: int, weights: Weights) -> Engram:
    return Engram(
        weights,
        table_rows=config.engram_num_embeddings[config.engram_layer_ids.index(layer)],
        columns=(config.engram_max_ngram_size - 1) * config.engram_n_heads,
        dim=config.engram_head_dim,
        copies=config.hc_mult,
        hidden=config.hidden_size,
        eps=config.rms_norm_eps,
    )


def _hyper_connection(config: DeepseekV41Config, sublayer: str, weights: Weights) -> HyperConnection:
    norm, outputs = weights.norm(f"{sublayer}_norm", config.hidden_size), (2 + config.hc_mult) * config.hc_mult
    mixing = HyperWeights(
        weights.float32(f"hc_{sublayer}_fn", "matrix", outputs, config.hc_mult * config.hidden_size),
        weights.float32(f"hc_{sublayer}_base", "offset", outputs),
        weights.float32(f"hc_{sublayer}_scale", "gain", 3),
        config.hc_sinkhorn_iters,
        config.hc_eps,
        config.rms_norm_eps,
    )
    return HyperConnection(weights.ops, norm, config.rms_norm_eps, mixing)


def _moe_sizes(config: DeepseekV41Config) -> MoeSizes:
    return MoeSizes(
        hidden=config.hidden_size,
        inner=config.moe_intermediate_size,
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        routed_scale=config.routed_scaling_factor,
        swiglu_limit=config.swiglu_limit,
    )
