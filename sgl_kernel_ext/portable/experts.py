"""The routed experts in Triton: weights are dequantised in registers, straight from the checkpoint's layout."""

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import (
    decode_e2m1,
    decode_e8m0,
    dot_bf16,
    round_bf16,
    round_q8,
    to_bf16,
    unpack_nibbles,
)
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.weights import Fp4Experts

_SCAN = tl.constexpr(1024)  # routes or inputs that `_prepare` handles at once
_STEP = tl.constexpr(64)  # inputs per step of a GEMM
_FEW_ROUTES, _MANY_ROUTES = 16, 128  # in a tile
_UP_COLUMNS, _DOWN_COLUMNS = 32, 64


@triton.jit
def _list_routes(chosen: tl.tensor, routes: tl.tensor, expert: tl.tensor, listed: tl.tensor) -> None:
    """Write how many routes chose `expert`, and then those routes."""
    count, first = 0, 0
    while first < routes:
        route = first + tl.arange(0, _SCAN)
        mine = tl.load(chosen + route, route < routes, other=-1) == expert
        tl.store(listed + count + tl.cumsum(mine.to(tl.int32)), route, mine)
        count += tl.sum(mine.to(tl.int32))
        first += _SCAN
    tl.store(listed, count)


@triton.jit(do_not_specialize=["stride", "rows", "lowest", "experts"], do_not_specialize_on_alignment=["x", "chosen"])
def _prepare(
    x: tl.tensor,
    stride: tl.tensor,
    chosen: tl.tensor,
    lists: tl.tensor,
    rounded: tl.tensor,
    rows: tl.tensor,
    lowest: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per expert lists its routes, and one per row rounds it."""
    pdl_wait(PDL)
    program = tl.program_id(0).to(tl.int64)
    if program < experts:
        _list_routes(chosen, rows * TOP_K, lowest + program, lists + program * (rows * TOP_K + 1))
    else:
        row = program - experts
        for first in range(0, HIDDEN, _SCAN):
            column = first + tl.arange(0, _SCAN // 32)[:, None] * 32 + tl.arange(0, 32)
            values = tl.load(x + row * stride + column, column < HIDDEN, other=0.0).to(tl.float32)
            tl.store(rounded + row * HIDDEN + column, to_bf16(round_q8(values)), column < HIDDEN)


@triton.jit
def _multiply(
    sources: tl.tensor, codes: tl.tensor, scales: tl.tensor, outputs: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    """Rows `outputs` of a matrix times the rows that start at `sources`: float32 [outputs, sources]."""
    sums = tl.zeros((outputs.shape[0], sources.shape[0]), tl.float32)
    for first in range(0, INPUTS, _STEP):
        column = first + tl.arange(0, _STEP)[:, None]
        pair = first // 2 + tl.arange(0, _STEP // 2)
        block = first // 32 + tl.arange(0, _STEP // 32)
        inputs = tl.load(sources + column, column < INPUTS, other=0.0)
        packed = tl.load(codes + outputs[:, None] * (INPUTS // 2) + pair, pair < INPUTS // 2, other=0)
        scale = tl.load(scales + outputs[:, None] * (INPUTS // 32) + block, block < INPUTS // 32, other=0)
        blocks = tl.reshape(decode_e2m1(unpack_nibbles(packed)), (outputs.shape[0], _STEP // 32, 32))
        matrix = tl.reshape(blocks * decode_e8m0(scale)[:, :, None], (outputs.shape[0], _STEP))
        sums = dot_bf16(to_bf16(matrix), inputs, sums)
    return sums


@triton.jit
def _own_share(
    lists: tl.tensor, places: tl.tensor | None, routes: tl.tensor, COLUMNS: tl.constexpr, PDL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Waits for the lists. Returns the place of a program's expert, its list of routes, their count, and columns."""
    pdl_wait(PDL)
    expert = tl.program_id(1).to(tl.int64)
    listed = lists + expert * (routes + 1)
    if places is not None:
        expert = tl.load(places + expert).to(tl.int64)
    return expert, listed + 1, tl.load(listed), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _tile_of_routes(
    listed: tl.tensor, count: tl.tensor, first: tl.tensor, ROUTES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The listed routes from `first` on, and which of them exist."""
    place = first + tl.arange(0, ROUTES)
    return tl.load(listed + place, place < count, other=0).to(tl.int64), place < count


@triton.jit(do_not_specialize=["routes"], do_not_specialize_on_alignment=["weights", "places"])
def _up(
    rounded: tl.tensor,
    lists: tl.tensor,
    places: tl.tensor | None,
    weights: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    inner: tl.tensor,
    routes: tl.tensor,
    limit: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    ROUTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One Q8 block of the weighted activations, for all routes of one expert."""
    expert, listed, count, column = _own_share(lists, places, routes, COLUMNS, PDL)
    outputs = expert * 2 * INNER + tl.interleave(column, column + INNER)
    first = 0
    while first < count:
        route, real = _tile_of_routes(listed, count, first, ROUTES)
        first += ROUTES
        sums = round_bf16(_multiply(rounded + route // TOP_K * HIDDEN, codes, scales, outputs, HIDDEN))
        gate, value = tl.split(tl.reshape(tl.trans(sums), (ROUTES, COLUMNS, 2)))
        gate = tl.where(gate > limit, limit, gate)
        value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))
        weighted = round_bf16(tl.load(weights + route)[:, None] * (gate / (1 + tl.exp(-gate)) * value))
        tl.store(inner + route[:, None] * INNER + column, to_bf16(round_q8(weighted)), real[:, None])


@triton.jit(do_not_specialize=["routes"], do_not_specialize_on_alignment=["places"])
def _down(
    inner: tl.tensor,
    lists: tl.tensor,
    places: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    ROUTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Some columns of the output, for all routes of one expert."""
    expert, listed, count, column = _own_share(lists, places, routes, COLUMNS, PDL)
    outputs = expert * HIDDEN + tl.minimum(column, HIDDEN - 1)
    first = 0
    while first < count:
        route, real = _tile_of_routes(listed, count, first, ROUTES)
        first += ROUTES
        sums = tl.trans(_multiply(inner + route * INNER, codes, scales, outputs, INNER))
        tl.store(out + route[:, None] * HIDDEN + column, to_bf16(sums), real[:, None] & (column < HIDDEN))


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Fp4Experts,
    down: Fp4Experts,
    limit: float,
    first: int,
    total: int,
    places: Tensor | None = None,
) -> Tensor:
    (rows, hidden), top_k, routes = x.shape, chosen.shape[1], chosen.numel()
    count, inner_width = len(up.codes if places is None else places), up.codes.shape[1] // 2
    lists = chosen.new_empty(count, routes + 1)
    rounded, inner, out = x.new_empty(rows, hidden), x.new_empty(routes, inner_width), x.new_empty(rows, top_k, hidden)
    tile = _FEW_ROUTES if routes <= 2 * _FEW_ROUTES * total else _MANY_ROUTES
    sizes = {"HIDDEN": hidden, "INNER": inner_width, "ROUTES": tile, **pdl_launch()}
    _prepare[(count + rows,)](
        x, x.stride(0), chosen.contiguous(), lists, rounded, rows, first, count, top_k, hidden, **pdl_launch()
    )
    _up[inner_width // _UP_COLUMNS, count](
        rounded, lists, places, weights.contiguous(), up.codes, up.scales, inner, routes, float(limit), top_k,
        COLUMNS=_UP_COLUMNS, **sizes,
    )  # fmt: skip
    _down[triton.cdiv(hidden, _DOWN_COLUMNS), count](
        inner, lists, places, down.codes, down.scales, out, routes, COLUMNS=_DOWN_COLUMNS, **sizes
    )
    return out
