"""Attention over a layer's own window and the picked entries of its KV source."""

from torch import Tensor

from sgl_engram.configs.deepseek_v41 import DRAFT_CONTEXT, WINDOWS, DeepseekV41Config, kv_pool
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.deepseek_v41.indexer import Indexer, Selection
from sgl_kernel_ext.reference.attention import HeadProjection, Picked
from sgl_kernel_ext.rows import Recent


class Attention:
    def __init__(
        self, config: DeepseekV41Config, layer: int, rope: Tensor, round_output: bool, weights: Weights
    ) -> None:
        self._ops, self._config, self._layer, self._rope = weights.ops, config, layer, rope
        self._pool = kv_pool(config.kv_source(layer)) if any(config.compress_ratios[layer : layer + 1]) else None
        heads, dim, groups = config.num_attention_heads, config.head_dim, config.o_groups
        self._wq_a_wkv = weights.fp8({"wq_a": config.q_lora_rank, "wkv": dim}, config.hidden_size)
        self._q_norm, self._kv_norm = weights.norm("q_norm", config.q_lora_rank), weights.norm("kv_norm", dim)
        self._group, own = weights.parallel.attention, weights.parallel.layout.attention
        self._wq_b = weights.fp8({"wq_b": heads * dim}, config.q_lora_rank, rows=own)
        self._sink = weights.float32("attn_sink", "gain", heads, rows=own)
        wo_a = weights.fp8({"wo_a": groups * config.o_lora_rank}, heads * dim // groups, rows=own)
        wo_b = weights.fp8({"wo_b": config.hidden_size}, groups * config.o_lora_rank, columns=own)
        self._wo = HeadProjection(groups // own.count, wo_a, wo_b, round_output)
        is_source = layer in config.index_source_layer_ids
        self._indexer = Indexer(config, layer, rope, weights / "indexer") if is_source else None

    def __call__(self, x: Tensor, selection: Selection, step: Step) -> tuple[Tensor, Selection]:
        """[rows, hidden] -> the same, and the selection that the next layer inherits."""
        ops, config, rows, indexer = self._ops, self._config, step.rows, self._indexer
        low_rank_q, kv = ops.linear(x, self._wq_a_wkv).split([config.q_lora_rank, config.head_dim], 1)
        non_finite = step.pools.non_finite if self._layer < config.num_hidden_layers else None  # a draft only guesses
        fresh = ops.window_records(kv, self._kv_norm, config.rms_norm_eps, self._rope, rows, non_finite=non_finite)
        low_rank_q = ops.rms_norm(low_rank_q, self._q_norm, config.rms_norm_eps)
        picking = indexer and step.streams.fork(lambda: indexer(x, low_rank_q, selection.blocks, step))
        q = ops.linear(low_rank_q, self._wq_b).unflatten(1, (-1, config.head_dim))
        if picking:
            selection = picking()
        return self._group.all_reduce(self._attend(q, fresh, selection.picks, step)), selection

    def _attend(self, q: Tensor, fresh: Tensor, picks: Tensor | None, step: Step) -> Tensor:
        recent = Recent(fresh, step.pools.rings[WINDOWS][self._layer])
        picked = Picked(step.pools.paged[self._pool], picks) if self._pool and picks is not None else None
        window = self._config.sliding_window
        output = self._ops.attend_and_project(q, self._sink, self._rope, step.rows, recent, window, picked, self._wo)
        self._ops.store_recent(recent, step.rows)
        return output


class DraftAttention(Attention):
    """Draft stages are numbered after the layers. Their windows come from the backbone; their own rows are not kept."""

    def _attend(self, q: Tensor, fresh: Tensor, _picks: Tensor | None, step: Step) -> Tensor:
        config = self._config
        recent = Recent(fresh, step.pools.rings[DRAFT_CONTEXT][self._layer - config.num_hidden_layers])
        attended = self._ops.attend_block(
            q, self._sink, self._rope, step.rows, recent, config.sliding_window, config.dspark_block_size
        )
        return self._ops.project_heads(attended, self._wo)
