"""An index source's indexer, which picks the compressed entries that its layer and the next few attend to."""

from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config, index_pool
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.reference.indexer import Candidates
from sgl_kernel_ext.rows import Paged, Rows

SCORES_AT_ONCE = 1 << 28  # rows are scored in tiles, so that scratch memory does not grow as chunk times context


class Selection(NamedTuple):
    picks: Tensor | None  # int32 [rows, index_topk]
    blocks: Tensor | None  # int32 [rows, candidate_topk_blocks]; written only if some context exceeds that many blocks


class Indexer:
    def __init__(self, config: DeepseekV41Config, layer: int, rope: Tensor, weights: Weights) -> None:
        self._ops, self._config, self._rope = weights.ops, config, rope
        self._pool = index_pool(config.kv_source(layer))
        self._names_candidates = layer == config.candidate_source_layer_id
        self._wq_b = weights.fp8({"wq_b": config.index_n_heads * config.index_head_dim}, config.q_lora_rank)
        self._weights_proj = weights.matrix(["weights_proj"], config.index_n_heads, config.hidden_size)

    def __call__(self, x: Tensor, low_rank_q: Tensor, blocks: Tensor | None, step: Step) -> Selection:
        """Pick for x [rows, hidden], within an earlier layer's candidate `blocks` if there are any."""
        ops, config, rows, keys = self._ops, self._config, step.rows, step.pools.paged[self._pool]
        q = ops.linear(low_rank_q, self._wq_b).unflatten(1, (config.index_n_heads, -1))
        queries, weights = ops.index_queries(q, self._rope, rows), ops.dense(x, self._weights_proj, False)
        picks = x.new_empty(len(x), config.index_topk, dtype=torch.int32)
        if self._names_candidates:
            blocks = picks.new_empty(len(x), config.candidate_topk_blocks)

        def pick(longest: int) -> None:
            self._pick(queries, weights, rows, keys, longest // keys.ratio, picks, blocks)

        step.with_longest(pick)
        return Selection(picks, blocks)

    def _pick(
        self,
        queries: Tensor,
        weights: Tensor,
        rows: Rows,
        keys: Paged,
        entries: int,
        picks: Tensor,
        blocks: Tensor | None,
    ) -> None:
        """Fill `picks`, and `blocks` if this layer names them, given that no row sees more than `entries`."""
        ops, config = self._ops, self._config
        size, count = config.candidate_block_size, config.candidate_topk_blocks
        if entries <= config.index_topk:  # everything is picked, whatever it scores
            every = torch.arange(config.index_topk, dtype=torch.int32, device=picks.device)
            picks.copy_(every.where(every < keys.visible(rows)[:, None], -1))
            return
        if entries <= size * count:  # every block is a candidate
            blocks = None
        within = None if self._names_candidates else blocks
        columns = entries if within is None else size * count
        tile = max(1, SCORES_AT_ONCE // columns)
        for part in (slice(start, start + tile) for start in range(0, len(rows), tile)):
            candidates = None if within is None else Candidates(within[part], size)
            scores = ops.index_scores(queries[part], weights[part], rows[part], keys, columns, candidates)
            picks[part] = ops.pick_entries(scores, rows[part], keys.ratio, config.index_topk, candidates)
            if blocks is not None and self._names_candidates:
                blocks[part] = ops.pick_blocks(scores, rows[part], keys.ratio, size, count)
