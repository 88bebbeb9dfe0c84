"""The indexer on Hopper. Picks beyond the CUDA kernel's limits go to Triton, which agrees exactly."""

import torch
from torch import Tensor

from sgl_kernel_ext.hopper.device import multiprocessors
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.portable import indexer as portable
from sgl_kernel_ext.reference.indexer import Candidates
from sgl_kernel_ext.rows import Paged, Rows

_SCORES = {32 * sets: Library.of("index_scores.cu", SETS=sets) for sets in (1, 2)}  # by heads
_PICKS = Library("index_picks.cu")
_BLOCK = 8  # entries that are copied together, and scores that are loaded together
_MAX_COLUMNS = 1 << 21
_MAX_ENTRIES = 1024
_MAX_BLOCKS = 2048
_HELD_COLUMNS = 8192  # by each block of a cluster


def index_scores(
    queries: Tensor, weights: Tensor, rows: Rows, keys: Paged, columns: int, candidates: Candidates | None
) -> Tensor:
    scores = portable.empty_scores(queries, columns)
    _SCORES[queries.shape[1]].launch(
        "index_scores",
        queries=queries.contiguous(),
        weights=weights,
        row_table=rows.table,
        pool=keys.pool,
        page_table=keys.page_table,
        ratio=keys.ratio,
        candidates=candidates.blocks if candidates else None,
        scores=scores,
        sms=multiprocessors(queries.device),
    )
    return scores


def _can_pick(scores: Tensor) -> bool:
    return scores.stride(0) % _BLOCK == 0 and scores.data_ptr() % 16 == 0 and scores.shape[1] <= _MAX_COLUMNS


def _pick(scores: Tensor, rows: Rows, ratio: int, count: int, candidates: Candidates | None, as_blocks: bool) -> Tensor:
    picks = scores.new_empty(len(rows), count, dtype=torch.int32)
    spare = multiprocessors(scores.device) // len(rows)
    cluster = next((size for size in (8, 4, 2) if size <= spare and size // 2 * _HELD_COLUMNS < scores.shape[1]), 1)
    _PICKS.launch(
        "index_picks",
        scores=scores,
        positions=rows.positions,
        ratio=ratio,
        candidates=candidates.blocks if candidates else None,
        picks=picks,
        as_blocks=as_blocks,
        cluster=cluster,
    )
    return picks


def pick_entries(scores: Tensor, rows: Rows, ratio: int, count: int, candidates: Candidates | None) -> Tensor:
    if count > _MAX_ENTRIES or not _can_pick(scores):
        return portable.pick_entries(scores, rows, ratio, count, candidates)
    return _pick(scores, rows, ratio, count, candidates, as_blocks=False)


def pick_blocks(scores: Tensor, rows: Rows, ratio: int, size: int, count: int) -> Tensor:
    if count > _MAX_BLOCKS or not _can_pick(scores):
        return portable.pick_blocks(scores, rows, ratio, size, count)
    return _pick(scores, rows, ratio, count, candidates=None, as_blocks=True)


def pick_libraries(shapes: Shapes) -> list[Library]:
    return [_PICKS] if shapes.index_topk and shapes.candidate_block_size in (0, _BLOCK) else []


def score_libraries(shapes: Shapes) -> list[Library]:
    fits = pick_libraries(shapes) and shapes.index_heads in _SCORES and shapes.index_dim == 128
    fits = fits and shapes.page_size.bit_count() == 1
    return [_SCORES[shapes.index_heads]] if fits else []
