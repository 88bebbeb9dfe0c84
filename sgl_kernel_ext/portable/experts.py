"""The routed experts: each expert's routes are listed, and a program multiplies one tile of such a list."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.expert_cache import copy_experts
from sgl_kernel_ext.portable.formats import to_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.portable.packed_gemm import Tiling, multiply, pitch, stage
from sgl_kernel_ext.reference.expert_cache import Arrivals
from sgl_kernel_ext.weights import Fp4Experts

_SCAN = tl.constexpr(1024)  # routes or inputs that `_prepare` handles at once
_ACTIVATIONS = tl.constexpr(1024)  # of a program
_TILINGS = {  # by the most routes to an expert, on average
    6: Tiling(64, 8, 256, 4, 4),
    16: Tiling(128, 16, 256, 4, 3),
    96: Tiling(128, 64, 128, 4, 4),
    176: Tiling(128, 128, 128, 8, 4),
    math.inf: Tiling(128, 256, 128, 8, 3),
}


@triton.jit
def _list_routes(chosen: tl.tensor, routes: tl.tensor, expert: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """Write the routes that chose `expert`, and return their count."""
    count, first = 0, 0
    while first < routes:
        route = first + tl.arange(0, _SCAN)
        mine = tl.load(chosen + route, route < routes, other=-1) == expert
        tl.store(listed + count + tl.cumsum(mine.to(tl.int32)) - 1, route, mine)
        count += tl.sum(mine.to(tl.int32))
        first += _SCAN
    return count


@triton.jit(do_not_specialize=["routes", "lowest", "experts"], do_not_specialize_on_alignment=["chosen"])
def _prepare(
    x: tl.tensor,
    stride: int,
    chosen: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    staged: tl.tensor,
    routes: int,
    lowest: int,
    experts: int,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per expert lists its routes, and the others stage the rows."""
    PARTS: tl.constexpr = triton.cdiv(HIDDEN, _SCAN)
    program = tl.program_id(0)
    pdl_wait(PDL)
    if program < experts:
        listed = lists + program.to(tl.int64) * routes
        tl.store(counts + program, _list_routes(chosen, routes, lowest + program, listed))
    else:
        row = ((program - experts) // PARTS).to(tl.int64)
        columns = (program - experts) % PARTS * _SCAN + tl.arange(0, _SCAN)[None, :]
        values = tl.load(x + row * stride + columns, columns < HIDDEN, other=0.0)
        stage(values, staged + row * pitch(HIDDEN), columns, HIDDEN, BLOCK, 4, RUN)


@triton.jit
def _multiply_tile(
    staged: tl.tensor,
    staged_size: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    ROUTES_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    real = tl.arange(0, ROWS) < count
    routes = tl.load(listed + tl.arange(0, ROWS), real, other=0)
    columns = tl.program_id(0) % triton.cdiv(WIDTH, OUTPUTS) * OUTPUTS + tl.arange(0, OUTPUTS)
    outputs = tl.minimum(columns, WIDTH - 1)
    codes, scales = codes + outputs * (INPUTS // 2), scales + outputs * (INPUTS // 32)
    # Offsets of 32 bits keep the loop short, and Triton gives the size 64 only if it needs them.
    starts = (routes // ROUTES_PER_ROW).to(staged_size.dtype) * pitch(INPUTS)
    sums = multiply(codes, scales, (staged, starts, real), 4, INPUTS, ROWS, DEPTH, RUN, staged)
    tl.store(out + routes.to(tl.int64) * WIDTH + columns[:, None], sums, real & (columns[:, None] < WIDTH))


@triton.jit(do_not_specialize=["staged_size", "routes"], do_not_specialize_on_alignment=["places"])
def _grouped_gemm(
    staged: tl.tensor,
    staged_size: int,
    counts: tl.tensor,
    lists: tl.tensor,
    places: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    routes: int,
    EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Tiles of routes are numbered through all experts' lists, and programs past the last one end at once."""
    experts, tile = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.program_id(0) // triton.cdiv(WIDTH, OUTPUTS)
    pdl_wait(PDL)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, other=0), ROWS)
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32)).to(tl.int64)
    if expert < EXPERTS:
        first = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
        listed, count = lists + expert * routes + first, tl.load(counts + expert) - first
        place = expert if places is None else tl.load(places + expert).to(tl.int64)
        tensors = (
            staged,
            staged_size,
            listed,
            count,
            codes + place * (WIDTH * INPUTS // 2),
            scales + place * (WIDTH * INPUTS // 32),
        )
        if ROWS >= 128 and count <= ROWS // 4:
            _multiply_tile(*tensors, out, ROUTES_PER_ROW, WIDTH, INPUTS, RUN, OUTPUTS, ROWS // 4, DEPTH)
        elif ROWS >= 64 and count <= ROWS // 2:
            _multiply_tile(*tensors, out, ROUTES_PER_ROW, WIDTH, INPUTS, RUN, OUTPUTS, ROWS // 2, DEPTH)
        else:
            _multiply_tile(*tensors, out, ROUTES_PER_ROW, WIDTH, INPUTS, RUN, OUTPUTS, ROWS, DEPTH)


@triton.jit(do_not_specialize_on_alignment=["weights"])
def _activate(
    both: tl.tensor,
    weights: tl.tensor,
    limit: float,
    staged: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Stage the weighted SwiGLU of `both` [routes, 2 * INNER]. Routes to absent experts hold anything."""
    PARTS: tl.constexpr = triton.cdiv(INNER, _ACTIVATIONS)
    route = (tl.program_id(0) // PARTS).to(tl.int64)
    columns = tl.program_id(0) % PARTS * _ACTIVATIONS + tl.arange(0, _ACTIVATIONS)[None, :]
    pdl_wait(PDL)
    gate = tl.load(both + route * (2 * INNER) + columns, columns < INNER, other=0.0).to(tl.float32)
    value = tl.load(both + route * (2 * INNER) + INNER + columns, columns < INNER, other=0.0).to(tl.float32)
    gate = tl.where(gate > limit, limit, gate)
    value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))
    weighted = to_bf16(tl.load(weights + route) * (gate / (1 + tl.exp(-gate)) * value))
    stage(weighted, staged + route * pitch(INNER), columns, INNER, BLOCK, 4, RUN)


def plan(mean: float) -> Tiling:
    """For the number of routes that an expert can expect."""
    return next(tiling for most, tiling in _TILINGS.items() if mean <= most).fitted(4)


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
    arrivals: Arrivals | None = None,
) -> Tensor:
    if arrivals:
        arrivals.copy_into(up, down, copy_experts)
    (rows, hidden), top_k, routes = x.shape, chosen.shape[1], chosen.numel()
    count, inner = len(up.codes if places is None else places), up.codes.shape[1] // 2
    counts, lists = chosen.new_empty(count), chosen.new_empty(count, routes)
    tiling = plan(routes / total)

    def options(inputs: int) -> dict[str, Any]:
        return {"RUN": tiling.run(inputs), **pdl_launch()}

    def gemm(staged: Tensor, routes_per_row: int, weight: Fp4Experts, inputs: int) -> Tensor:
        width = weight.codes.shape[1]
        out, tiles = x.new_empty(routes, width), min(routes, count + routes // tiling.ROWS)
        _grouped_gemm[(tiles * -(-width // tiling.OUTPUTS),)](
            *(staged, staged.numel(), counts, lists, places, weight.codes, weight.scales, out, routes),
            *(count, routes_per_row, width, inputs),
            **tiling._asdict() | options(inputs),
        )
        return out

    staged, activations = x.new_empty(rows, pitch(hidden)), x.new_empty(routes, pitch(inner))
    _prepare[(count + rows * -(-hidden // _SCAN.value),)](
        x,
        x.stride(0),
        chosen.contiguous(),
        counts,
        lists,
        staged,
        routes,
        first,
        count,
        hidden,
        up.input_block,
        **options(hidden),
    )
    _activate[(routes * -(-inner // _ACTIVATIONS.value),)](
        *(gemm(staged, top_k, up, hidden), weights.contiguous(), float(limit), activations, inner, down.input_block),
        num_warps=2,
        **options(inner),
    )
    return gemm(activations, 1, down, inner).view(rows, top_k, hidden)
