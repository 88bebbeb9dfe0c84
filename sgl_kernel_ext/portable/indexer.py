"""The indexer in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.formats import Q4I
from sgl_kernel_ext.portable.formats import dot_bf16, hadamard, rotate, round_bf16, round_q4i, to_bf16
from sgl_kernel_ext.portable.launch import loop_bound, pdl_launch, pdl_wait
from sgl_kernel_ext.portable.packed_gemm import Tiling, byte_shifts, mma_order, weight_tile
from sgl_kernel_ext.portable.unpack import SHRINK
from sgl_kernel_ext.reference.indexer import Candidates
from sgl_kernel_ext.rows import Paged, Rows

_QUERY_BLOCKS = 32  # quantisation blocks that one program rounds
_SCORE_TILE = 128
_SCORE_PROGRAMS = 2048  # few rows are split among about this many
_PICK_TILE = 1024


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _index_queries(
    q: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCKS: tl.constexpr,
    HADAMARD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    starts = (tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]) * 32
    within = tl.arange(0, 32)[None, :]
    inside = starts < HEADS * DIM
    x = tl.load(q + row * q_stride + starts + within, inside, other=0.0).to(tl.float32)
    angles = rope + tl.load(positions + row).to(tl.int64) * ROPE
    rotated = rotate(x, angles, starts % DIM - (DIM - ROPE) + within, ROPE, False)
    if HADAMARD:
        rotated = tl.reshape(hadamard(tl.reshape(rotated, [BLOCKS * 32 // DIM, DIM])), x.shape)
    tl.store(out + row * (HEADS * DIM) + starts + within, to_bf16(round_q4i(rotated)), inside)


def index_queries(q: Tensor, rope: Tensor, rows: Rows, hadamard: bool = False) -> Tensor:
    count, heads, dim = q.shape
    out = q.new_empty(q.shape)
    q = q.flatten(1)
    grid = (count, triton.cdiv(heads * dim, _QUERY_BLOCKS * Q4I.block))
    _index_queries[grid](
        q,
        rope,
        rows.positions,
        out,
        q.stride(0),
        heads,
        dim,
        2 * rope.shape[1],
        _QUERY_BLOCKS,
        hadamard,
        **pdl_launch(),
    )
    return out


@triton.jit
def _seen_columns(visible: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """SIZE is that of a candidate block, or 0. Candidates end in the newest block, which may be partly seen."""
    if SIZE:
        columns -= SIZE - 1 - (visible + SIZE - 1) % SIZE
    return tl.minimum(visible, columns)


@triton.jit
def _entries(columns: tl.tensor, blocks: tl.tensor, mask: tl.tensor | None, SIZE: tl.constexpr) -> tl.tensor:
    if SIZE:
        columns = tl.maximum(tl.load(blocks + columns // SIZE, mask), 0) * SIZE + columns % SIZE
    return columns


@triton.jit(
    do_not_specialize=["weights_stride", "table_stride", "blocks_stride", "scores_stride", "columns", "ratio"],
    do_not_specialize_on_alignment=["weights", "positions", "slots", "blocks", "pool"],
)
def _index_scores(
    queries: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pool: tl.tensor,
    page_table: tl.tensor,
    blocks: tl.tensor,
    scores: tl.tensor,
    weights_stride: tl.tensor,
    table_stride: tl.tensor,
    blocks_stride: tl.tensor,
    scores_stride: tl.tensor,
    columns: tl.tensor,
    ratio: tl.tensor,
    PER_PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    RECORD: tl.constexpr = DIM // 2 + DIM // 32
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    seen = _seen_columns((tl.load(positions + row) + 1) // ratio, columns, SIZE)
    first = tl.program_id(1) * TILE
    if first < seen:
        heads, features = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED_DIM)
        mask = (heads[:, None] < HEADS) & (features < DIM)
        query = tl.load(queries + (row * HEADS + heads[:, None]) * DIM + features, mask, other=0.0)
        query, shifts = tl.trans(mma_order(query, 4, RUN)), byte_shifts(queries)
        weight = tl.load(weights + row * weights_stride + heads, heads < HEADS, other=0.0)
        weight = round_bf16(weight.to(tl.float32) * (HEADS * DIM) ** -0.5) * SHRINK
        pages = page_table + tl.load(slots + row).to(tl.int64) * table_stride
        for start in range(loop_bound(first), loop_bound(seen), loop_bound(tl.num_programs(1) * TILE)):
            own = start + tl.arange(0, TILE)
            entries = _entries(tl.minimum(own, seen - 1), blocks + row * blocks_stride, None, SIZE)
            places = tl.load(pages + entries // PER_PAGE).to(tl.int64) * PER_PAGE + entries % PER_PAGE
            records = pool + places * RECORD
            keys = weight_tile(records, records + DIM // 2, 0, shifts, 4, DIM, PADDED_DIM, RUN, RECORD & -RECORD)
            dots = dot_bf16(keys, query, tl.zeros([TILE, PADDED_HEADS], tl.float32))
            summed = tl.sum(tl.maximum(dots, 0.0) * weight[None, :], 1)
            tl.store(scores + row * scores_stride + own, to_bf16(summed), own < seen)


def empty_scores(queries: Tensor, columns: int) -> Tensor:
    """[rows, columns], with rows that start at multiples of 32 bytes so that kernels can move them in vectors."""
    return queries.new_empty(len(queries), triton.cdiv(columns, 16) * 16)[:, :columns]


def index_scores(
    queries: Tensor, weights: Tensor, rows: Rows, keys: Paged, columns: int, candidates: Candidates | None
) -> Tensor:
    count, heads, dim = queries.shape
    scores = empty_scores(queries, columns)
    blocks, size = (candidates.blocks, candidates.size) if candidates else (rows.positions, 0)
    grid = (count, min(triton.cdiv(columns, _SCORE_TILE), triton.cdiv(_SCORE_PROGRAMS, count)))
    _index_scores[grid](
        *(queries.contiguous(), weights, rows.positions, rows.slots, keys.pool, keys.page_table, blocks, scores),
        *(weights.stride(0), keys.page_table.stride(0), blocks.stride(0), scores.stride(0)),
        *(columns, keys.ratio, keys.pool.shape[1]),
        HEADS=heads,
        DIM=dim,
        PADDED_HEADS=max(16, triton.next_power_of_2(heads)),
        PADDED_DIM=max(128, triton.next_power_of_2(dim)),
        SIZE=size,
        TILE=_SCORE_TILE,
        RUN=Tiling(_SCORE_TILE, 16, 128, 4, 1).run(dim),
        num_stages=1,  # pipelined, it takes twice as long
        **pdl_launch(),
    )
    return scores


@triton.jit
def _radix_keys(scores: tl.tensor, items: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """16-bit integers in the order of the items' scores. An item is a column, or if BLOCK, a block of that many."""
    if BLOCK:
        within = tl.arange(0, triton.next_power_of_2(BLOCK))[None, :]
        mask = (items[:, None] < total - 1) & (within < BLOCK)
        members = tl.load(scores + items[:, None] * BLOCK + within, mask, other=0.0).to(tl.float32)
        members = tl.where(within < BLOCK, members, -float("inf"))
        values = tl.where(tl.max((members != members).to(tl.int32), 1) > 0, 0.0, tl.max(members, 1))
    else:
        values = tl.load(scores + items, items < total, other=0.0).to(tl.float32)
    bits = tl.where(tl.abs(values) > 0, values, 0.0).to(tl.int32, bitcast=True) >> 16  # NaN and -0 count as 0
    keys = tl.where(bits < 0, ~bits, bits + 0x8000)
    if BLOCK:
        keys = tl.where(items == total - 1, 0xFFFF, keys)
    return keys


@triton.jit
def _find_threshold(
    scores: tl.tensor, total: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The key of the `count`-th best item, a byte at a time, and how many items with that key are picked."""
    threshold = total * 0
    for shift in tl.static_range(8, -1, -8):
        bins = tl.zeros((256,), tl.int32)
        start = total * 0
        while start < total:
            items = start + tl.arange(0, TILE)
            digits = (_radix_keys(scores, items, total, BLOCK) ^ threshold) >> shift
            bins += tl.histogram(digits & 0xFF, 256, mask=(items < total) & (digits < 256))
            start += TILE
        higher = tl.cumsum(bins, 0, reverse=True) < count
        threshold += (255 - tl.sum(higher.to(tl.int32))) << shift
        count -= tl.sum(tl.where(higher, bins, 0))
    return threshold, count


@triton.jit(
    do_not_specialize=["scores_stride", "blocks_stride", "columns", "ratio", "count"],
    do_not_specialize_on_alignment=["scores", "positions", "blocks"],
)
def _pick(
    scores: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    picks: tl.tensor,
    scores_stride: tl.tensor,
    blocks_stride: tl.tensor,
    columns: tl.tensor,
    ratio: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    scores, blocks, picks = scores + row * scores_stride, blocks + row * blocks_stride, picks + row * count
    total = _seen_columns((tl.load(positions + row) + 1) // ratio, columns, SIZE)
    if BLOCK:
        total = tl.cdiv(total, BLOCK)
    start = total * 0
    if total <= count:
        while start < count:
            items = start + tl.arange(0, TILE)
            entries = _entries(items, blocks, items < total, SIZE)
            tl.store(picks + items, tl.where(items < total, entries, -1), items < count)
            start += TILE
    else:
        threshold, ties = _find_threshold(scores, total, count, BLOCK, TILE)
        while start < total:
            items = start + tl.arange(0, TILE)
            keys = tl.where(items < total, _radix_keys(scores, items, total, BLOCK), -1)
            tied = (keys == threshold).to(tl.int32)
            picked = (keys > threshold) | ((keys == threshold) & (tl.cumsum(tied, 0) <= ties))
            tl.store(picks + tl.cumsum(picked.to(tl.int32), 0) - 1, _entries(items, blocks, picked, SIZE), picked)
            picks += tl.sum(picked.to(tl.int32))
            ties -= tl.sum(tied)
            start += TILE


def _launch_pick(
    scores: Tensor, rows: Rows, ratio: int, count: int, candidates: Candidates | None, block: int
) -> Tensor:
    picks = scores.new_empty(len(rows), count, dtype=torch.int32)
    blocks, size = (candidates.blocks, candidates.size) if candidates else (rows.positions, 0)
    _pick[(len(rows),)](
        *(scores, rows.positions, blocks, picks, scores.stride(0), blocks.stride(0), scores.shape[1], ratio, count),
        SIZE=size,
        BLOCK=block,
        TILE=_PICK_TILE,
        num_warps=8,
        **pdl_launch(),
    )
    return picks


def pick_entries(scores: Tensor, rows: Rows, ratio: int, count: int, candidates: Candidates | None) -> Tensor:
    return _launch_pick(scores, rows, ratio, count, candidates, block=0)


def pick_blocks(scores: Tensor, rows: Rows, ratio: int, size: int, count: int) -> Tensor:
    return _launch_pick(scores, rows, ratio, count, candidates=None, block=size)
