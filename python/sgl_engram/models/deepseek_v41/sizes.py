"""What can be said of the model before it is built."""

from dataclasses import replace

from sgl_engram.configs.deepseek import DRAFT_PREFIXES
from sgl_engram.configs.deepseek_v41 import VISION_PREFIXES, DeepseekV41Config
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.models.deepseek import sizes as shared
from sgl_engram.models.deepseek.variant import Variant
from sgl_kernel_ext.formats import Q4C, Q8
from sgl_kernel_ext.ops import Shapes

rope_bytes = shared.rope_bytes


def variant_of(config: DeepseekV41Config) -> Variant:
    return Variant(
        window_format=Q8,
        entry_format=Q4C,
        query_norm=False,
        hadamard=False,
        shares_picks=True,
        own_reads=False,
        image_bias=True,
        hash_layers=0,
        draft_inputs=config.dspark_target_layer_ids,
        markov_names=("embed", "head"),
    )


def unused_prefixes(config: DeepseekV41Config) -> tuple[str, ...]:
    return (*(() if config.drafts else DRAFT_PREFIXES), *(() if config.vision else VISION_PREFIXES))


def kernel_shapes(config: DeepseekV41Config, page_size: int, layout: RankLayout) -> Shapes:
    shapes = shared.stack_shapes(config, variant_of(config), page_size, layout)
    engram = [((config.hc_mult + 1) * config.hidden_size, _engram_width(config))] if config.engram_layer_ids else []
    return replace(
        shapes, candidate_block_size=config.candidate_block_size, fp8_matrices=(*shapes.fp8_matrices, *engram)
    )


def scratch_bytes(config: DeepseekV41Config, rows: int, context_len: int, value_bytes: int) -> int:
    """A bound on the activations of one forward."""
    engram = 2 * _engram_width(config) + (2 * config.hc_mult + 1) * config.hidden_size
    prefetched = len(config.engram_layer_ids) * _engram_width(config)  # fetched at the entry, and kept until used
    text = shared.stack_scratch_bytes(config, rows, context_len, value_bytes, engram)
    text += rows * (prefetched * value_bytes + 8 * config.candidate_topk_blocks)
    if (vision := config.vision) is None:
        return text
    patches = vision.max_image_tokens * vision.downsample_ratio**2
    return max(text, patches * 4 * (8 * vision.hidden_size + 3 * vision.intermediate_size))


def _engram_width(config: DeepseekV41Config) -> int:
    return (config.engram_max_ngram_size - 1) * config.engram_n_heads * config.engram_head_dim
