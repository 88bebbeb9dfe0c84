"""Attention straight from the packed records. A program serves some heads of one row, a tile of entries at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.formats import Q8, RecordFormat
from sgl_kernel_ext.portable.formats import (
    decode_e2m1,
    decode_e4m3,
    decode_e8m0,
    dot_bf16,
    rotate,
    round_bf16,
    to_bf16,
    unpack_nibbles,
)
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.reference.attention import Picked
from sgl_kernel_ext.rows import Recent, Rows

_TILE = tl.constexpr(32)


@triton.jit
def _load_bytes(records: tl.tensor, seen: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(records[:, None] + columns, seen[:, None] & (columns < COUNT), other=0)


@triton.jit
def _scaled(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    blocks = tl.reshape(codes, [_TILE, scales.shape[1], codes.shape[1] // scales.shape[1]])
    return to_bf16(tl.reshape(blocks * scales[:, :, None], codes.shape))


@triton.jit
def _load_q8(records: tl.tensor, seen: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[tile] addresses -> [tile, BLOCK] values, which are zero where unseen."""
    codes = _load_bytes(records, seen, WIDTH, BLOCK)
    scales = _load_bytes(records + WIDTH, seen, WIDTH // 32, BLOCK // 32)
    return _scaled(decode_e4m3(codes), decode_e8m0(scales))


@triton.jit
def _load_q4c(records: tl.tensor, seen: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    codes = unpack_nibbles(_load_bytes(records, seen, WIDTH // 2, BLOCK // 2))
    scales = _load_bytes(records + WIDTH // 2, seen, WIDTH // 16, BLOCK // 16)
    return _scaled(decode_e2m1(codes), decode_e4m3(scales))


@triton.jit
def _online_softmax(
    q: tl.tensor,
    entries: tl.tensor,
    seen: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One tile of the online softmax. The first tile holds a fresh record, so `row_max` is finite from then on."""
    logits = dot_bf16(q, tl.trans(entries), tl.zeros([q.shape[0], _TILE], tl.float32))
    logits = tl.where(seen[None, :], logits * WIDTH**-0.5, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    weights, rescale = tl.exp(logits - new_max[:, None]), tl.exp(row_max - new_max)
    acc = dot_bf16(to_bf16(weights), entries, acc * rescale[:, None])
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


@triton.jit(
    do_not_specialize=["field_stride", "page_table_stride"],
    do_not_specialize_on_alignment=["row_table", "page_table", "picks", "sink"],
)
def _attend(
    q: tl.tensor,
    q_stride: int,
    sink: tl.tensor,
    rope: tl.tensor,
    row_table: tl.tensor,
    field_stride: int,
    fresh: tl.tensor,
    fresh_stride: int,
    ring: tl.tensor,
    ring_stride: int,
    out: tl.tensor,
    pool: tl.tensor,
    page_table: tl.tensor,
    page_table_stride: int,
    picks: tl.tensor,
    picks_stride: int,
    PER_PAGE: tl.constexpr,
    TOP_K: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    RING: tl.constexpr,
    ROPE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    columns = tl.arange(0, BLOCK)[None, :]
    inside, features = (heads[:, None] < HEADS) & (columns < WIDTH), heads[:, None] * WIDTH + columns
    sinks = tl.load(sink + heads, heads < HEADS, other=0.0)
    pdl_wait(PDL)
    position, slot = tl.load(row_table + row), tl.load(row_table + field_stride + row).to(tl.int64)
    before, floor = tl.load(row_table + 2 * field_stride + row), tl.load(row_table + 4 * field_stride + row)
    angles, rope_features = rope + position.to(tl.int64) * ROPE, columns - (WIDTH - ROPE)
    query = tl.load(q + row * q_stride + features, inside, other=0.0).to(tl.float32)
    query = to_bf16(rotate(query, angles, rope_features, ROPE, False))

    newest = row
    if BLOCK_ROWS > 0:  # every row of a block sees what its last one would
        first = row - row % BLOCK_ROWS
        position, slot = (
            tl.load(row_table + first) + BLOCK_ROWS - 1,
            tl.load(row_table + field_stride + first).to(tl.int64),
        )
        newest, before, floor = first + BLOCK_ROWS - 1, BLOCK_ROWS - 1, 0

    row_max = tl.full([HEAD_BLOCK], -float("inf"), tl.float32)
    row_sum, acc = tl.zeros([HEAD_BLOCK], tl.float32), tl.zeros([HEAD_BLOCK, BLOCK], tl.float32)
    for start in range(0, WINDOW, _TILE):
        back = start + tl.arange(0, _TILE)
        seen = (back < WINDOW) & (back <= position - floor)
        older = ring + slot * ring_stride + (position - back) % RING * (WIDTH + WIDTH // 32)
        records = tl.where(back <= before, fresh + (newest - back) * fresh_stride, older)
        entries = _load_q8(records, seen, WIDTH, BLOCK)
        row_max, row_sum, acc = _online_softmax(query, entries, seen, row_max, row_sum, acc, WIDTH)
    if TOP_K > 0:
        for start in range(0, TOP_K, _TILE):
            if tl.load(picks + row * picks_stride + start) >= 0:
                ranks = start + tl.arange(0, _TILE)
                pick = tl.load(picks + row * picks_stride + ranks, ranks < TOP_K, other=-1)
                seen = pick >= 0
                page = tl.load(page_table + slot * page_table_stride + pick // PER_PAGE, seen, other=0).to(tl.int64)
                records = pool + (page * PER_PAGE + pick % PER_PAGE) * (WIDTH // 2 + WIDTH // 16)
                entries = _load_q4c(records, seen, WIDTH, BLOCK)
                row_max, row_sum, acc = _online_softmax(query, entries, seen, row_max, row_sum, acc, WIDTH)

    result = round_bf16(acc / (row_sum + tl.exp(sinks - row_max))[:, None])
    tl.store(out + row * (HEADS * WIDTH) + features, to_bf16(rotate(result, angles, rope_features, ROPE, True)), inside)


def _launch(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    picked: Picked | None,
    block_rows: int,
) -> Tensor:
    count, heads, width = q.shape
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    block, head_block = triton.next_power_of_2(width), 16 if heads <= 16 else 32
    strided = [(x, x.stride(0)) for x in (rows.table, recent.fresh, recent.ring)]
    paged: tuple[Tensor | int | None, ...] = (None, None, 0, None, 0, 1, 0)
    if picked:
        pool, table, picks = picked.entries.pool, picked.entries.page_table, picked.picks
        paged = (pool, table, table.stride(0), picks, picks.stride(0), pool.shape[1], picks.shape[1])
    _attend[count, triton.cdiv(heads, head_block)](
        *(q, q.stride(0), sink, rope, *strided[0], *strided[1], *strided[2], out, *paged),
        WINDOW=window + block_rows,
        BLOCK_ROWS=block_rows,
        RING=recent.ring.shape[1],
        ROPE=2 * rope.shape[1],
        HEADS=heads,
        WIDTH=width,
        HEAD_BLOCK=head_block,
        BLOCK=block,
        num_warps=8 if block > 128 else 4,
        num_stages=1,
        **pdl_launch(),
    )
    return out


def attend(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    picked: Picked | None,
    form: RecordFormat = Q8,
    q_eps: float | None = None,
) -> Tensor:
    assert (form, q_eps) == (Q8, None)
    return _launch(q, sink, rope, rows, recent, window, picked, 0)


def attend_block(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    block: int,
    form: RecordFormat = Q8,
    q_eps: float | None = None,
) -> Tensor:
    assert (form, q_eps) == (Q8, None)
    return _launch(q, sink, rope, rows, recent, window, None, block)
