"""What can be said of the model before it is built."""

from sgl_engram.configs.deepseek_v41 import DRAFT_PREFIXES, VISION_PREFIXES, DeepseekV41Config
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.models.deepseek_v41.indexer import SCORES_AT_ONCE
from sgl_kernel_ext.ops import Shapes


def unused_prefixes(config: DeepseekV41Config) -> tuple[str, ...]:
    return (*(() if config.drafts else DRAFT_PREFIXES), *(() if config.vision else VISION_PREFIXES))


def kernel_shapes(config: DeepseekV41Config, page_size: int, layout: RankLayout) -> Shapes:
    hidden, attended, parts = config.hidden_size, _attended_width(config), layout.attention.count
    shared = config.moe_intermediate_size // layout.tp_size
    matrices = [
        (config.q_lora_rank + config.head_dim, hidden),
        (attended // parts, config.q_lora_rank),
        (config.o_lora_rank, attended // config.o_groups),
        (hidden, config.o_groups * config.o_lora_rank // parts),
        (config.index_n_heads * config.index_head_dim, config.q_lora_rank),
        (2 * shared, hidden),
        (hidden, shared),
    ]
    if config.engram_layer_ids:
        matrices.append(((config.hc_mult + 1) * hidden, _engram_width(config)))
    if config.draft_context:
        matrices.append((hidden, len(config.dspark_target_layer_ids) * hidden))
        matrices.append((config.num_nextn_predict_layers * config.head_dim, hidden))
    return Shapes(
        hidden=hidden,
        streams=config.hc_mult,
        heads=config.num_attention_heads // parts,
        head_dim=config.head_dim,
        rope_dim=config.qk_rope_head_dim,
        window=config.sliding_window,
        index_heads=config.index_n_heads,
        index_dim=config.index_head_dim,
        index_topk=config.index_topk,
        candidate_block_size=config.candidate_block_size,
        page_size=page_size,
        experts=config.n_routed_experts // layout.ep_size,
        experts_per_token=config.num_experts_per_tok,
        expert_width=config.moe_intermediate_size // layout.expert_width.count,
        fp8_matrices=tuple(matrices),
    )


def rope_bytes(config: DeepseekV41Config, context_len: int) -> int:
    """Of the two rotary tables."""
    return 2 * context_len * config.qk_rope_head_dim * 4


def scratch_bytes(config: DeepseekV41Config, rows: int, context_len: int, value_bytes: int) -> int:
    """A bound on the activations of one forward."""
    hidden, streams = config.hidden_size, config.hc_mult * config.hidden_size
    sublayers = (
        5 * _attended_width(config) // 2,  # queries, their results, and those as FP8
        (config.num_experts_per_tok + 1) * (3 * config.moe_intermediate_size + hidden),
        2 * _engram_width(config) + 2 * streams + hidden,
    )
    selections = 8 * (config.index_topk + config.candidate_topk_blocks)
    scores = 2 * min(SCORES_AT_ONCE, rows * context_len)  # a tile, and the one before it
    prefetched = len(config.engram_layer_ids) * _engram_width(config)  # fetched at the entry, and kept until used
    text = (rows * (2 * streams + 4 * hidden + prefetched + max(sublayers)) + scores) * value_bytes + rows * selections
    if (vision := config.vision) is None:
        return text
    patches = vision.max_image_tokens * vision.downsample_ratio**2
    return max(text, patches * 4 * (8 * vision.hidden_size + 3 * vision.intermediate_size))


def _attended_width(config: DeepseekV41Config) -> int:
    return config.num_attention_heads * config.head_dim


def _engram_width(config: DeepseekV41Config) -> int:
    return (config.engram_max_ngram_size - 1) * config.engram_n_heads * config.engram_head_dim
