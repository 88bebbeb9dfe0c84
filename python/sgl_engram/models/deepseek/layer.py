"""A layer: attention, then experts, each hyper-connected to the residual streams."""

from torch import Tensor

from sgl_engram.configs.deepseek import DeepseekConfig
from sgl_engram.layers.engram.engram import Engram
from sgl_engram.layers.moe import MixtureOfExperts, MoeSizes
from sgl_engram.layers.partial_sum import PartialSum
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.deepseek.attention import Attention
from sgl_engram.models.deepseek.hyper_connections import HyperConnection, Residual
from sgl_engram.models.deepseek.indexer import Selection
from sgl_engram.models.deepseek.variant import Variant


class Layer:
    def __init__(
        self,
        config: DeepseekConfig,
        variant: Variant,
        index: int,
        attention: Attention,
        weights: Weights,
        engram: Engram | None = None,
    ) -> None:
        self._index, self._hash_layers = index, variant.hash_layers
        self.engram, self.attention = engram, attention
        self.attn_hc = HyperConnection.of_sublayer(config, variant, "attn", weights)
        self._ffn_hc = HyperConnection.of_sublayer(config, variant, "ffn", weights)
        self._moe = MixtureOfExperts(_moe_sizes(config, variant, index), weights / "ffn")

    def attend(self, entering: Residual, step: Step) -> Residual:
        """The first sublayer."""
        mix = self.attn_hc.mix(entering, step)
        output, (picks, blocks) = self.attention(entering.x, Selection(entering.picks, entering.blocks), step)
        return self._ffn_hc.after(entering._replace(picks=picks, blocks=blocks), output, mix(), step)

    def feed_forward(self, entering: Residual, step: Step) -> tuple[Residual, PartialSum, Tensor]:
        """The second sublayer. Its output and mix are returned for the caller to write to the streams."""
        mix = self._ffn_hc.mix(entering, step)
        output, chosen = self._moe(entering.x, entering.in_image, entering.ids, step)
        if entering.routing is not None:
            entering.routing[:, self._index] = chosen
        return entering if self._index + 1 < self._hash_layers else entering._replace(ids=None), output, mix()


def _moe_sizes(config: DeepseekConfig, variant: Variant, index: int) -> MoeSizes:
    is_draft = index >= config.num_hidden_layers
    experts, top_k = config.draft_experts if is_draft else (config.n_routed_experts, config.num_experts_per_tok)
    return MoeSizes(
        hidden=config.hidden_size,
        inner=config.moe_intermediate_size,
        experts=experts,
        top_k=top_k,
        routed_scale=config.routed_scaling_factor,
        swiglu_limit=config.swiglu_limit,
        image_bias=variant.image_bias,
        hashed_tokens=config.vocab_size if index < variant.hash_layers else 0,
    )
