"""What can be said of the model before it is built."""

from dataclasses import replace

from sgl_engram.configs.deepseek import DRAFT_PREFIXES
from sgl_engram.configs.deepseek_v4 import COARSE, FINE, DeepseekV4Config
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.models.deepseek import sizes as shared
from sgl_engram.models.deepseek.variant import Variant
from sgl_kernel_ext.formats import MixedFormat
from sgl_kernel_ext.ops import Shapes

rope_bytes = shared.rope_bytes


def variant_of(config: DeepseekV4Config) -> Variant:
    kv = MixedFormat(kept=config.qk_rope_head_dim)
    return Variant(
        window_format=kv,
        entry_format=kv,
        query_norm=True,
        hadamard=True,
        shares_picks=False,
        own_reads=True,
        image_bias=False,
        hash_layers=min(config.num_hash_layers, config.num_hidden_layers),
        draft_inputs=tuple(layer + 1 for layer in config.dspark_target_layer_ids),  # what leaves the targets
        markov_names=("markov_w1", "markov_w2"),
    )


def unused_prefixes(config: DeepseekV4Config) -> tuple[str, ...]:
    """A preview's MTP layer has the same prefix as DSpark's stages."""
    return () if config.drafts else DRAFT_PREFIXES


def kernel_shapes(config: DeepseekV4Config, page_size: int, layout: RankLayout) -> Shapes:
    shapes = shared.stack_shapes(config, variant_of(config), page_size, layout)
    return replace(shapes, unpicked_ratio=COARSE if config.layers_of(COARSE) else 0)


def scratch_bytes(config: DeepseekV4Config, rows: int, context_len: int, value_bytes: int) -> int:
    """A bound on the activations of one forward."""
    compressors = 16 * (config.head_dim + config.index_head_dim) // value_bytes  # values and gates, in float32
    index_queries = 2 * config.index_n_heads * config.index_head_dim  # made while attention's exist
    features = len(config.dspark_target_layer_ids) * config.hidden_size * config.draft_context
    stack = shared.stack_scratch_bytes(config, rows, context_len // FINE, value_bytes, compressors)
    return stack + rows * (index_queries + features) * value_bytes
