"""Rotating queries and keys, and writing keys and values to their pages."""

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import to_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.rows import Paged, Rows

_HEADS = tl.constexpr(8)  # of a program


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> None:
    if WIDTH > 0:
        columns = tl.arange(0, triton.next_power_of_2(WIDTH))
        inside = wanted & (columns < WIDTH)
        tl.store(target + columns, tl.load(source + columns, inside), inside)


@triton.jit
def _turn(
    source: tl.tensor,
    target: tl.tensor,
    wanted: tl.tensor,
    angles: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """`source`, `target` and `wanted` are [heads, 1]."""
    _copy(source, target, wanted, HEAD_DIM - 2 * PAIRS)
    pairs = tl.arange(0, triton.next_power_of_2(PAIRS))
    cos, sin = tl.load(angles + 2 * pairs, pairs < PAIRS), tl.load(angles + 2 * pairs + 1, pairs < PAIRS)
    first = HEAD_DIM - 2 * PAIRS + pairs * (2 if INTERLEAVED else 1)
    second, inside = first + (1 if INTERLEAVED else PAIRS), wanted & (pairs < PAIRS)
    x, y = tl.load(source + first, inside).to(tl.float32), tl.load(source + second, inside).to(tl.float32)
    tl.store(target + first, to_bf16(x * cos - y * sin), inside)
    tl.store(target + second, to_bf16(x * sin + y * cos), inside)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["positions", "slots", "write_from"])
def _rotate_and_store(
    q: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    k: tl.tensor,
    k_stride: int,
    k_head_stride: int,
    v: tl.tensor,
    v_stride: int,
    v_head_stride: int,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    write_from: tl.tensor,
    pool: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's first programs take its queries, and the others its KV heads."""
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, _HEADS)[:, None]
    kv_block = tl.program_id(1) - (HEADS + _HEADS - 1) // _HEADS
    pdl_wait(PDL)
    position = tl.load(positions + row)
    angles = rope + position.to(tl.int64) * (2 * PAIRS)
    if kv_block < 0:
        own = tl.program_id(1) * _HEADS + heads
        source, target = q + row * q_stride + own * q_head_stride, out + (row * HEADS + own) * HEAD_DIM
        _turn(source, target, own < HEADS, angles, HEAD_DIM, PAIRS, INTERLEAVED)
    elif position >= tl.load(write_from + row):
        own = kv_block * _HEADS + heads
        page = tl.load(page_table + tl.load(slots + row).to(tl.int64) * table_stride + position // PAGE)
        target = pool + ((page.to(tl.int64) * PAGE + position % PAGE) * KV_HEADS + own) * (HEAD_DIM + VALUES)
        _turn(k + row * k_stride + own * k_head_stride, target, own < KV_HEADS, angles, HEAD_DIM, PAIRS, INTERLEAVED)
        _copy(v + row * v_stride + own * v_head_stride, target + HEAD_DIM, own < KV_HEADS, VALUES)


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor | None, rope: Tensor, interleaved: bool, rows: Rows, paged: Paged
) -> Tensor:
    (count, heads, head_dim), kv_heads = q.shape, k.shape[1]
    out = q.new_empty(q.shape)
    inputs = [value for x in (q, k, k if v is None else v) for value in (x, *x.stride()[:2])]
    places = (rows.positions, rows.slots, rows.write_from, paged.pool, paged.page_table, paged.page_table.stride(0))
    sizes = (heads, kv_heads, head_dim, 0 if v is None else head_dim, rope.shape[1], interleaved, paged.pool.shape[1])
    grid = (count, triton.cdiv(heads, _HEADS.value) + triton.cdiv(kv_heads, _HEADS.value))
    _rotate_and_store[grid](*inputs, rope, *places, out, *sizes, num_warps=2, **pdl_launch())
    return out
