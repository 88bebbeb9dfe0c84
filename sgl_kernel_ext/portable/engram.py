"""Engram: hashing, the table gather and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import decode_e4m3, decode_e8m0, to_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.portable.norm import row_options
from sgl_kernel_ext.reference.engram import HashConstants
from sgl_kernel_ext.rows import Rows

_HASHES = 256  # per program
_HISTORY_ROWS = 32
_GATHER_BLOCKS = 64  # of 32 values


@triton.jit
def _look_back(
    ids: tl.tensor, history_end: tl.tensor, before: tl.tensor, back: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The ids `back` positions before those at `ids`."""
    return tl.load(tl.where(back <= before, ids - back, history_end - (back - before)), wanted, other=0)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids", "positions", "slots", "before"])
def _hash(
    ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    before: tl.tensor,
    history: tl.tensor,
    token_map: tl.tensor,
    multipliers: tl.tensor,
    primes: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    count: int,
    VOCABULARY: tl.constexpr,
    PAD: tl.constexpr,
    NGRAM: tl.constexpr,
    LAYERS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows, columns = flat // (LAYERS * COLUMNS), (flat % (LAYERS * COLUMNS)).to(tl.int32)
    inside = rows < count
    sizes = columns % COLUMNS // (COLUMNS // (NGRAM - 1)) + 2
    prime, offset = tl.load(primes + columns), tl.load(offsets + columns)
    factors: tl.tuple = ()
    for back in tl.static_range(NGRAM):
        factors += (tl.load(multipliers + columns // COLUMNS * NGRAM + back, back < sizes, other=0),)
    pdl_wait(PDL)
    position, preceding = tl.load(positions + rows, inside, other=0), tl.load(before + rows, inside, other=0)
    history_end = history + (tl.load(slots + rows, inside, other=0) + 1) * (NGRAM - 1)
    hashes, visible = tl.zeros([BLOCK], tl.int64), inside
    for back in tl.static_range(NGRAM):
        tokens = _look_back(ids + rows, history_end, preceding, back, inside)
        visible &= (back <= position) & (tokens < VOCABULARY)
        hashes ^= tl.load(token_map + tl.maximum(tokens, 0), visible, other=PAD) * factors[back]
    tl.store(out + flat, hashes % prime + offset, inside)


def engram_hash(ids: Tensor, rows: Rows, history: Tensor, constants: HashConstants) -> Tensor:
    out = constants.primes.new_empty(len(ids), *constants.primes.shape)
    inputs = (ids, rows.positions, rows.slots, rows.before, history)
    tables = (constants.token_map, constants.multipliers, constants.primes, constants.offsets)
    sizes = (len(constants.token_map), constants.pad, constants.multipliers.shape[1], *constants.primes.shape)
    grid = (triton.cdiv(out.numel(), _HASHES),)
    _hash[grid](*inputs, *tables, out, len(ids), *sizes, _HASHES, num_warps=_HASHES // 32, **pdl_launch())
    return out


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids", "slots", "before", "after"])
def _advance(
    ids: tl.tensor,
    slots: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    history: tl.tensor,
    count: int,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    back = tl.arange(0, triton.next_power_of_2(LENGTH))[None, :]
    pdl_wait(PDL)
    wanted = (tl.load(after + rows, rows < count, other=1) == 0) & (back < LENGTH)
    history_end = history + (tl.load(slots + rows, rows < count, other=0) + 1) * LENGTH
    tokens = _look_back(ids + rows, history_end, tl.load(before + rows, rows < count, other=0), back, wanted)
    tl.debug_barrier()  # the history shifts in place
    tl.store(history_end - 1 - back, tokens, wanted)


def engram_advance(ids: Tensor, rows: Rows, history: Tensor) -> None:
    fields = (rows.slots, rows.before, rows.after)
    grid = (triton.cdiv(len(ids), _HISTORY_ROWS),)
    _advance[grid](ids, *fields, history, len(ids), history.shape[1], _HISTORY_ROWS, **pdl_launch())


@triton.jit(do_not_specialize=["row_stride", "count"], do_not_specialize_on_alignment=["table_rows"])
def _gather(
    codes: tl.tensor,
    scales: tl.tensor,
    table_rows: tl.tensor,
    row_stride: int,
    out: tl.tensor,
    count: int,
    CODE_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    items, block, features = blocks // (DIM // 32), blocks % (DIM // 32), tl.arange(0, 32)[None, :]
    inside = items < count
    pdl_wait(PDL)
    wanted = tl.load(table_rows + items // COLUMNS * row_stride + items % COLUMNS, inside)
    factors = decode_e8m0(tl.load(scales + wanted * SCALE_STRIDE + block, inside))
    values = decode_e4m3(tl.load(codes + (wanted * CODE_STRIDE + block * 32)[:, None] + features, inside[:, None]))
    tl.store(out + blocks[:, None] * 32 + features, values * factors[:, None], inside[:, None])


def engram_gather(codes: Tensor, scales: Tensor, table_rows: Tensor, dtype: torch.dtype) -> Tensor:
    """`codes` and `scales` may have strided rows, and may each lie in pinned host memory."""
    columns, dim, count = table_rows.shape[1], codes.shape[1], table_rows.numel()
    out = table_rows.new_empty(len(table_rows), columns * dim, dtype=dtype)
    sizes = (codes.stride(0), scales.stride(0), columns, dim, _GATHER_BLOCKS)
    grid = (triton.cdiv(out.numel(), 32 * _GATHER_BLOCKS),)
    _gather[grid](codes, scales, table_rows, table_rows.stride(0), out, count, *sizes, **pdl_launch())
    return out


@triton.jit(do_not_specialize_on_alignment=["in_image"])
def _gate(
    streams: tl.tensor,
    projected: tl.tensor,
    projected_stride: int,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    in_image: tl.tensor,
    eps: float,
    out: tl.tensor,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    vector, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, copy, inside = vector // COPIES, vector % COPIES, columns < WIDTH
    q = tl.load(q_weight + copy * WIDTH + columns, inside, other=0.0)
    k = tl.load(k_weight + copy * WIDTH + columns, inside, other=0.0)
    pdl_wait(PDL)
    projected += row * projected_stride + columns
    stream = tl.load(streams + vector * WIDTH + columns, inside, other=0.0).to(tl.float32)
    key = tl.load(projected + copy * WIDTH, inside, other=0.0).to(tl.float32)
    value = tl.load(projected + COPIES * WIDTH, inside)
    blocked = tl.load(in_image + row)
    # In this order the kernel needs 80 registers rather than 127, so half as many rows again are in flight.
    scale = tl.rsqrt(tl.sum(stream * stream) * (1.0 / WIDTH) + eps)
    scale *= tl.rsqrt(tl.sum(key * key) * (1.0 / WIDTH) + eps) * WIDTH**-0.5
    similarity = tl.sum(stream * (q.to(tl.float32) * k.to(tl.float32)) * key) * scale
    root = tl.sqrt(tl.maximum(tl.abs(similarity), 1e-6))
    gate = tl.where(blocked, 0.0, tl.sigmoid(tl.where(similarity.to(tl.int32, bitcast=True) < 0, -root, root)))
    tl.store(out + vector * WIDTH + columns, to_bf16(stream + gate * value.to(tl.float32)), inside)


def engram_gate(
    streams: Tensor, projected: Tensor, q_weight: Tensor, k_weight: Tensor, in_image: Tensor, eps: float
) -> Tensor:
    rows, copies, width = streams.shape
    out = streams.new_empty(streams.shape)
    inputs = (streams.contiguous(), projected, projected.stride(0), q_weight, k_weight, in_image)
    _gate[(rows * copies,)](*inputs, eps, out, copies, **row_options(width, per_warp=2048), **pdl_launch())
    return out
