"""DeepSeek-V4: each layer compresses its own input, and picks its own entries if they are fine ones."""

from torch import Tensor

from sgl_engram.configs.deepseek_v4 import FINE, DeepseekV4Config
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import ModelOptions
from sgl_engram.models.deepseek.attention import Attention
from sgl_engram.models.deepseek.indexer import Indexer
from sgl_engram.models.deepseek.layer import Layer
from sgl_engram.models.deepseek.stack import Stack
from sgl_engram.models.deepseek_v4.compressor import Compressor
from sgl_engram.models.deepseek_v4.sizes import variant_of


class DeepseekV4(Stack):
    def __init__(self, config: DeepseekV4Config, options: ModelOptions, weights: Weights) -> None:
        variant = variant_of(config)

        def load_layer(index: int, rope: Tensor, own: Weights) -> Layer:
            attn, ratio = own / "attn", config.compress_ratios[index]
            compressor = Compressor(config, variant, index, rope, attn) if ratio else None
            indexer = Indexer(config, variant, index, rope, attn / "indexer") if ratio == FINE else None
            attention = Attention(config, variant, index, rope, options.round_wo_a_input, attn, compressor, indexer)
            return Layer(config, variant, index, attention, own)

        super().__init__(config, variant, options, weights, load_layer)
