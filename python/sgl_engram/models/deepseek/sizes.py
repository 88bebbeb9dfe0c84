"""What can be said of the shared layers before they are built."""

from sgl_engram.configs.deepseek import DeepseekConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.models.deepseek.indexer import SCORES_AT_ONCE
from sgl_engram.models.deepseek.variant import Variant
from sgl_kernel_ext.ops import Shapes


def stack_shapes(config: DeepseekConfig, variant: Variant, page_size: int, layout: RankLayout) -> Shapes:
    hidden, attended, parts = config.hidden_size, _attended_width(config), layout.attention.count
    inner = config.moe_intermediate_size
    shared = inner // layout.shared_expert(inner // config.scale_block).count
    matrices = [
        (config.q_lora_rank + config.head_dim, hidden),
        (attended // parts, config.q_lora_rank),
        (config.o_lora_rank, attended // config.o_groups),
        (hidden, config.o_groups * config.o_lora_rank // parts),
        (config.index_n_heads * config.index_head_dim, config.q_lora_rank),
        (2 * shared, hidden),
        (hidden, shared),
    ]
    if config.draft_context:
        matrices.append((hidden, len(config.dspark_target_layer_ids) * hidden))
        matrices.append((config.draft_stages * config.head_dim, hidden))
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
        page_size=page_size,
        experts=config.n_routed_experts // layout.ep_size,
        experts_per_token=config.num_experts_per_tok,
        expert_width=inner // layout.expert_width.count,
        fp8_matrices=tuple(matrices),
        input_block=config.scale_block,
        window_format=variant.window_format,
        entry_format=variant.entry_format,
        query_norm=variant.query_norm,
        own_reads=variant.own_reads,
    )


def rope_bytes(config: DeepseekConfig, context_len: int) -> int:
    """Of the two rotary tables."""
    return 2 * context_len * config.qk_rope_head_dim * 4


def stack_scratch_bytes(config: DeepseekConfig, rows: int, entries: int, value_bytes: int, other_part: int) -> int:
    """A bound on the activations of one forward, where a row may score so many `entries`.

    `other_part` is the most values for a row that a part of the family's own holds at once.
    """
    hidden, streams = config.hidden_size, config.hc_mult * config.hidden_size
    attention = 5 * _attended_width(config) // 2  # queries, their results, and those as FP8
    experts = (config.num_experts_per_tok + 1) * (3 * config.moe_intermediate_size + hidden)
    scores = 2 * min(SCORES_AT_ONCE, rows * entries)  # a tile, and the one before it
    values = rows * (2 * streams + 4 * hidden + max(attention, experts, other_part)) + scores
    return values * value_bytes + rows * 8 * config.index_topk


def _attended_width(config: DeepseekConfig) -> int:
    return config.num_attention_heads * config.head_dim
