"""Sorting routes by expert, and the experts whose weights are bfloat16."""

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import dot_bf16, to_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.reference.plain_moe import SortedRoutes, empty_routes

_SHORT_SCAN, _LONG_SCAN = 256, 4096  # routes that a program looks through at once
_COLUMNS = 1024  # of a program of `zero_experts`

# By the routes in a tile: outputs of `down` (twice those of `up`), inputs in a step, and warps.
_PRODUCTS = {16: (64, 128, 4), 64: (128, 64, 4), 128: (128, 64, 8)}


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["chosen"])
def _count_tiles(
    chosen: tl.tensor, count: int, tiles: tl.tensor, TILE: tl.constexpr, SCAN: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    found, first = tl.zeros([SCAN], tl.int32), 0
    while first < count:
        route = first + tl.arange(0, SCAN)
        found += (tl.load(chosen + route, route < count, other=-1) == tl.program_id(0)).to(tl.int32)
        first += SCAN
    tl.store(tiles + tl.program_id(0), tl.cdiv(tl.sum(found), TILE))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["chosen"])
def _fill_tiles(
    chosen: tl.tensor,
    count: int,
    tiles: tl.tensor,
    routes: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    expert, others = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    pdl_wait(PDL)
    place = TILE * tl.sum(tl.load(tiles + others, others < expert, other=0))
    end, first = place + TILE * tl.load(tiles + expert), 0
    while first < count:
        route = first + tl.arange(0, SCAN)
        mine = tl.load(chosen + route, route < count, other=-1) == expert
        places = place + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(routes + places, route, mine)
        tl.store(owners + places // TILE, expert, mine & (places % TILE == 0))
        place += tl.sum(mine.to(tl.int32))
        first += SCAN
    padding = place + tl.arange(0, TILE)
    tl.store(routes + padding, count, padding < end)
    tl.store(used, end, expert == EXPERTS - 1)


def sort_routes(chosen: Tensor, experts: int) -> SortedRoutes:
    out, tiles, count = empty_routes(chosen, experts), chosen.new_empty(experts), chosen.numel()
    scan, warps = (_SHORT_SCAN, 1) if count <= _SHORT_SCAN else (_LONG_SCAN, 8)
    options = {"TILE": out.routes.shape[1], "SCAN": scan, "num_warps": warps, **pdl_launch()}
    chosen = chosen.contiguous()
    _count_tiles[(experts,)](chosen, count, tiles, **options)
    _fill_tiles[(experts,)](chosen, count, tiles, out.routes, out.experts, out.used, experts, **options)
    return out


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["weights"])
def _product(
    x: tl.tensor,
    x_stride: int,
    matrices: tl.tensor,
    weights: tl.tensor,
    routes: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    out: tl.tensor,
    count: int,
    ROUTES_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Some outputs for a tile of routes: gated and activated, or if there are `weights`, multiplied by them."""
    GATED: tl.constexpr = weights is None
    tile, columns = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_wait(PDL)
    expert = tl.load(owners + tile).to(tl.int64)
    if (tile * TILE < tl.load(used)) & (expert >= 0):
        route = tl.load(routes + tile * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
        starts = x + tl.minimum(route, count - 1) // ROUTES_PER_ROW * x_stride
        matrix = matrices + (expert * (2 * OUTPUTS if GATED else OUTPUTS) + tl.minimum(columns, OUTPUTS - 1)) * INPUTS
        sums, gated = tl.zeros([TILE, COLUMNS], tl.float32), tl.zeros([TILE, COLUMNS], tl.float32)
        for first in range(0, INPUTS, STEP):
            inputs = first + tl.arange(0, STEP)
            values, place = tl.load(starts + inputs, inputs < INPUTS, other=0.0), matrix + inputs[:, None]
            sums = dot_bf16(values, tl.load(place, inputs[:, None] < INPUTS, other=0.0), sums)
            if GATED:
                gated = dot_bf16(values, tl.load(place + OUTPUTS * INPUTS, inputs[:, None] < INPUTS, other=0.0), gated)
        sums *= gated / (1 + tl.exp(-sums)) if GATED else tl.load(weights + route, route < count)
        tl.store(out + route * OUTPUTS + columns, to_bf16(sums), (route < count) & (columns < OUTPUTS))


def plain_experts(x: Tensor, routes: SortedRoutes, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    (tiles, tile), (_, width, inner_width), count = routes.routes.shape, down.shape, weights.numel()
    inner, out = x.new_empty(count, inner_width), x.new_empty(*weights.shape, width)
    columns, step, warps = _PRODUCTS[tile]
    plan, options = (routes.routes, routes.experts, routes.used), {"num_warps": warps, **pdl_launch()}
    _product[triton.cdiv(inner_width, columns // 2), tiles](
        x, x.stride(0), up, None, *plan, inner, count,
        weights.shape[1], width, inner_width, tile, columns // 2, step, **options,
    )  # fmt: skip
    _product[triton.cdiv(width, columns), tiles](
        inner, inner_width, down, weights.contiguous(), *plan, out, count,
        1, inner_width, width, tile, columns, step, **options,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["chosen", "weights"])
def _zero_experts(
    x: tl.tensor,
    x_stride: int,
    chosen: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(TOP_K))
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    zero = tl.load(chosen + row * TOP_K + ranks, ranks < TOP_K, other=-1) >= FIRST
    share = tl.sum(tl.load(weights + row * TOP_K + ranks, zero, other=0.0))
    values = tl.load(x + row * x_stride + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, to_bf16(share * values), columns < WIDTH)


def zero_experts(x: Tensor, chosen: Tensor, weights: Tensor, first: int) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    _zero_experts[len(x), triton.cdiv(width, _COLUMNS)](
        x, x.stride(0), chosen.contiguous(), weights.contiguous(), out, first, chosen.shape[1], width, _COLUMNS,
        **pdl_launch(),
    )  # fmt: skip
    return out
