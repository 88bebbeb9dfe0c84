"""The routed experts on the FP8 tensor cores, which apply no block scales.

So each input row takes one scale, that of its largest Q8 block. Scales are powers of two, so the rounding is Q8's for
every value that is at least 2^-13 of the row's peak, and a smaller one is off by less than 2^-17 of the peak.
`expert_layout` does the like for weights.

Every tiling adds a route's inputs in the same order: 128 at a time on the tensor cores, and those sums in float32.
"""

from math import ceil
from typing import NamedTuple

from torch import Tensor

from sgl_kernel_ext.hopper.device import aligned, multiprocessors
from sgl_kernel_ext.hopper.expert_layout import STEP, StripedExperts
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.reference.expert_cache import Arrivals


class _Tiling(NamedTuple):
    """The macros of experts.cu, which explains them."""

    TILE_ROUTES: int
    WARPS: int
    PIPELINE_STAGES: int


_SPREAD = _Tiling(TILE_ROUTES=8, WARPS=4, PIPELINE_STAGES=12)  # slower for its size, but reaches more SMs
_NARROW = _Tiling(TILE_ROUTES=32, WARPS=8, PIPELINE_STAGES=5)
_WIDE = _Tiling(TILE_ROUTES=128, WARPS=8, PIPELINE_STAGES=6)
_MAX_NARROW_MEAN = 24  # routes per expert; above it, many experts would need a second narrow tile
_MIN_HIDDEN = 1024  # a smaller model would not repay the compiling
_RECORD = 4  # integers in each Tile and Route of csrc/experts_*.cuh, and before the first tile
_MAX_TOP_K = 32  # a warp holds a row's slots


def _library(hidden: int, inner: int, tiling: _Tiling) -> Library:
    return Library.of("experts.cu", HIDDEN=hidden, INNER=inner, **tiling._asdict())


def _tiling(routes: float, count: int, up: StripedExperts) -> _Tiling:
    """For the number of routes that `count` experts can expect."""
    if routes * ceil(up.codes.shape[2] / _SPREAD.WARPS) <= multiprocessors(up.codes.device):
        return _SPREAD
    return _NARROW if routes <= _MAX_NARROW_MEAN * count else _WIDE


def _arriving(arrivals: Arrivals | None) -> dict[str, Tensor | None]:
    names = ["copies", *(f"recorded_{gemm}_{part}" for gemm in ("up", "down") for part in ("strips", "factors"))]
    if arrivals is None:
        return dict.fromkeys(names)
    records = (each.view(len(each), -1) for each in arrivals.records)
    return dict(zip(names, [arrivals.copies.contiguous(), *records], strict=True))


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: StripedExperts,
    down: StripedExperts,
    limit: float,
    first: int,
    total: int,
    places: Tensor | None = None,
    arrivals: Arrivals | None = None,
) -> Tensor:
    (rows, hidden), top_k, routes = x.shape, chosen.shape[1], chosen.numel()
    out = x.new_empty(rows, top_k, hidden)
    if routes == 0:
        return out
    x, count = aligned(x), len(up.codes if places is None else places)
    tiling = _tiling(routes * count / total, count, up)
    tiles = min(routes, count + routes // tiling.TILE_ROUTES)
    slots = routes + 7 * min(routes, count)  # each expert's start at a multiple of 8
    _library(hidden, down.inputs, tiling).launch(
        "experts",
        x=x,
        chosen=chosen.contiguous().flatten(),
        weights=weights.contiguous().flatten(),
        places=places,
        up_strips=up.codes,
        up_factors=up.scales,
        down_strips=down.codes,
        down_factors=down.scales,
        **_arriving(arrivals),
        plan=chosen.new_empty((1 + tiles) * _RECORD),
        slots=chosen.new_empty(routes),
        codes=up.codes.new_empty(max(up.codes.shape[1], down.codes.shape[1]), slots, STEP),
        routes=chosen.new_empty(slots, _RECORD),
        inner=x.new_empty(routes, down.inputs),
        out=out,
        first_expert=first,
        tiles=tiles,
        multiprocessors=multiprocessors(x.device),
        limit=limit,
    )
    return out


def libraries(shapes: Shapes) -> list[Library]:
    if not shapes.quantised or shapes.hidden < _MIN_HIDDEN or shapes.experts_per_token > _MAX_TOP_K:
        return []
    return [_library(shapes.hidden, shapes.expert_width, tiling) for tiling in (_SPREAD, _NARROW, _WIDE)]
