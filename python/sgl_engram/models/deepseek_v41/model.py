"""DeepSeek-V4.1: a few layers compress and pick for all the others, some have Engram, and prompts may hold images."""

from torch import Tensor

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.layers.engram.engram import Engram
from sgl_engram.layers.engram.hasher import EngramHasher
from sgl_engram.layers.engram.layout import EngramLayout
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import ModelOptions
from sgl_engram.models.deepseek.attention import Attention
from sgl_engram.models.deepseek.indexer import CandidateBlocks, Indexer
from sgl_engram.models.deepseek.layer import Layer
from sgl_engram.models.deepseek.stack import Stack
from sgl_engram.models.deepseek_v41.compressor import Compressor
from sgl_engram.models.deepseek_v41.sizes import variant_of
from sgl_engram.models.deepseek_v41.vision import Vision


class DeepseekV41(Stack):
    def __init__(self, config: DeepseekV41Config, options: ModelOptions, weights: Weights) -> None:
        variant = variant_of(config)

        def load_layer(index: int, rope: Tensor, own: Weights) -> Layer:
            attn, compressor, indexer = own / "attn", None, None
            if index in config.kv_source_layer_ids:
                compressor = Compressor(config, index, rope, attn)
            if index in config.index_source_layer_ids:
                is_source = index == config.candidate_source_layer_id
                candidates = CandidateBlocks(config.candidate_block_size, config.candidate_topk_blocks, is_source)
                indexer = Indexer(config, variant, index, rope, attn / "indexer", candidates)
            attention = Attention(config, variant, index, rope, options.round_wo_a_input, attn, compressor, indexer)
            engram = _engram(config, index, own / "engram") if index in config.engram_layer_ids else None
            return Layer(config, variant, index, attention, own, engram)

        if config.engram_layer_ids:
            layout, pad = EngramLayout.from_config(config), config.engram_pad_token_id
            self.engram_hasher = EngramHasher(
                layout, options.token_map, pad, options.slots, weights.ops, weights.device
            )
        if config.vision:
            self.vision = Vision(config.vision, config.hidden_size, weights)
        super().__init__(config, variant, options, weights, load_layer)
        engrams = {index: self._layers[index].engram for index in config.engram_layer_ids}
        self.engram_tables = {index: engram.table for index, engram in engrams.items() if engram}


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
