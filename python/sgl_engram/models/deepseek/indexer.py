"""The indexer, which picks the compressed entries that its layer attends to, and in V4.1 the next few too."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.configs.deepseek import DeepseekConfig, index_pool
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.deepseek.variant import Variant
from sgl_kernel_ext.reference.indexer import Candidates

SCORES_AT_ONCE = 1 << 27  # rows are scored in tiles, so that scratch memory does not grow as chunk times context


class Selection(NamedTuple):
    picks: Tensor | None  # int32 [rows, index_topk]
    blocks: Tensor | None  # int32 [own rows, candidate_topk_blocks]; zeros unless a context has more blocks


class CandidateBlocks(NamedTuple):
    """One indexer, the source, may pick blocks of entries, to which those after it then keep."""

    size: int
    most: int
    is_source: bool


_NO_CANDIDATES = CandidateBlocks(0, 0, is_source=False)


class Indexer:
    def __init__(
        self,
        config: DeepseekConfig,
        variant: Variant,
        layer: int,
        rope: Tensor,
        weights: Weights,
        candidates: CandidateBlocks = _NO_CANDIDATES,
    ) -> None:
        self._ops, self._config, self._rope, self._hadamard = weights.ops, config, rope, variant.hadamard
        self._pool, self._candidates = index_pool(config.kv_source(layer)), candidates
        self._wq_b = weights.fp8({"wq_b": config.index_n_heads * config.index_head_dim}, config.q_lora_rank)
        self._weights_proj = weights.matrix(["weights_proj"], config.index_n_heads, config.hidden_size)

    def weigh_heads(self, x: Tensor, step: Step) -> Callable[[], Tensor]:
        """It needs only this rank's rows of x, so it can start long before the queries."""
        return step.streams.fork(lambda: self._ops.dense(x, self._weights_proj))

    def __call__(
        self,
        weights: Callable[[], Tensor],
        blocks: Tensor | None,
        low_rank_q: Tensor,
        await_keys: Callable[[], None],
        step: Step,
    ) -> Callable[[], Selection]:
        """Start to pick for this rank's rows, within an earlier layer's candidate `blocks` if there are any."""
        ops = self._ops
        q = ops.linear(step.division.own(low_rank_q), self._wq_b).unflatten(1, (self._config.index_n_heads, -1))
        # Beside the next GEMM, each of this kernel's dependent loads would queue behind that one's weights.
        queries = ops.index_queries(q, self._rope, step.own_rows(), self._hadamard)

        def pick() -> Selection:
            await_keys()
            picks, candidates = step.with_longest(functools.partial(self._select, step, blocks), queries, weights())
            assert picks is not None
            return Selection(step.division.gather(picks), candidates)

        return step.decode_streams.fork(pick)  # a stage graph breaks in it, which only the main stream can do

    def _select(self, step: Step, blocks: Tensor | None, longest: int, queries: Tensor, weights: Tensor) -> Selection:
        rows, keys = step.own_rows(), step.pools.paged[self._pool]
        ops, config, entries = self._ops, self._config, longest // keys.ratio
        size, count, is_source = self._candidates
        narrowing = entries > size * count  # otherwise every block is a candidate
        within = blocks if narrowing else None
        if is_source and not narrowing:  # later padding rows may find these in a graph's buffer
            blocks = rows.table.new_zeros(len(rows), count)
        if entries <= config.index_topk:  # everything is picked, whatever it scores
            every = torch.arange(config.index_topk, dtype=torch.int32, device=queries.device)
            return Selection(every.where(every < keys.visible(rows)[:, None], -1), blocks)

        columns = entries if within is None else size * count
        tile, picks, picked_blocks = max(1, SCORES_AT_ONCE // columns), [], []
        for part in (slice(start, start + tile) for start in range(0, len(rows), tile)):
            candidates = None if within is None else Candidates(within[part], size)
            scores = ops.index_scores(queries[part], weights[part], rows[part], keys, columns, candidates)
            picks.append(ops.pick_entries(scores, rows[part], keys.ratio, config.index_topk, candidates))
            if is_source and narrowing:
                picked_blocks.append(ops.pick_blocks(scores, rows[part], keys.ratio, size, count))
        return Selection(_joined(picks), _joined(picked_blocks) if picked_blocks else blocks)


def _joined(tiles: list[Tensor]) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles)
