"""The routed experts on the FP8 tensor cores, which apply no block scales.

So each input row takes one scale, that of its largest Q8 block. Scales are powers of two, so the rounding is Q8's for
every value that is at least 2^-13 of the row's peak, and a smaller one is off by less than 2^-17 of the peak.
`expert_layout` does the like for weights.

The tensor cores keep about 14 bits of a sum. That adds next to nothing to the error against float32, but it tips some
activations to their other FP8 neighbour, which puts a result about 1% from the reference's. In return, a route's
result has the same bits in any batch.
"""

import functools
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_kernel_ext.hopper.build import load
from sgl_kernel_ext.hopper.device import aligned, multiprocessors
from sgl_kernel_ext.hopper.expert_layout import STEP, StripedExperts
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Shapes


class _Tiling(NamedTuple):
    """The macros of experts.cu, which explains them."""

    TILE_ROUTES: int
    WARPS: int
    RING_STAGES: int


_SPREAD = _Tiling(TILE_ROUTES=8, WARPS=4, RING_STAGES=12)  # slower for its size, but reaches more multiprocessors
_NARROW = _Tiling(TILE_ROUTES=32, WARPS=8, RING_STAGES=5)
_WIDE = _Tiling(TILE_ROUTES=176, WARPS=8, RING_STAGES=5)
_MAX_NARROW_MEAN = 24  # routes per expert; above it, many experts would need a second narrow tile
_LEAST_HIDDEN = 1024  # a smaller model would not repay the compiling
_TILE_HEADER = 4  # integers before a tile's routes, and before the first tile


@functools.cache
def _libraries(hidden: int, inner: int) -> dict[_Tiling, Any]:
    """All are built together, so that none is compiled while serving."""
    tilings = (_SPREAD, _NARROW, _WIDE)
    return {tiling: load("experts.cu", HIDDEN=hidden, INNER=inner, **tiling._asdict()) for tiling in tilings}


def _tiling(routes: float, up: StripedExperts) -> _Tiling:
    """For the number of routes that these experts can expect."""
    count, _, strips, _ = up.codes.shape
    if routes * ceil(strips / _SPREAD.WARPS) <= multiprocessors(up.codes.device):
        return _SPREAD
    return _NARROW if routes <= _MAX_NARROW_MEAN * count else _WIDE


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: StripedExperts,
    down: StripedExperts,
    limit: float,
    first: int,
    total: int,
) -> Tensor:
    (rows, hidden), top_k, routes = x.shape, chosen.shape[1], chosen.numel()
    out = x.new_empty(rows, top_k, hidden)
    if routes == 0:
        return out
    x, count = aligned(x), len(up.codes)
    tiling = _tiling(routes * count / total, up)
    tiles = min(routes, count + routes // tiling.TILE_ROUTES)
    plan = chosen.new_empty(_TILE_HEADER + tiles * (_TILE_HEADER + tiling.TILE_ROUTES))
    codes = x.new_empty(max(rows * up.codes.shape[1], routes * down.codes.shape[1]) * STEP, dtype=torch.uint8)
    scales, inner = x.new_empty(routes, 2), x.new_empty(routes, down.inputs)
    inputs = (x, x.stride(0), chosen.contiguous(), weights.contiguous())
    matrices = (up.codes, up.scales, down.codes, down.scales)
    sizes = (rows, top_k, first, count, tiles, multiprocessors(x.device))
    library = _libraries(hidden, down.inputs)[tiling]
    library.launch("experts", *inputs, *matrices, float(limit), *sizes, plan, codes, scales, inner, out)
    return out


def libraries(shapes: Shapes) -> list[Library]:
    if not shapes.quantised or shapes.hidden < _LEAST_HIDDEN:
        return []
    widths = {"HIDDEN": shapes.hidden, "INNER": shapes.expert_width}
    return [Library.of("experts.cu", **widths, **tiling._asdict()) for tiling in (_SPREAD, _NARROW, _WIDE)]
