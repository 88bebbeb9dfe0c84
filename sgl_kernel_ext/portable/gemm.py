"""A bfloat16 GEMM whose order of summation depends on the weight's shape alone.

K is cut into segments. The tensor cores sum each one from its start, and the segments are then added in turn: by one
program if there are enough rows to fill the GPU, and otherwise after split-K. The weights are always the MMA's first
operand. Hopper's two kinds of MMA give the same bits; later GPUs get one kind, from 64 outputs in every tile.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import dot_bf16, to_bf16
from sgl_kernel_ext.portable.launch import chip, loop_bound, pdl_launch, pdl_wait

_MIN_SEGMENT = 512
_SPLIT_PROGRAMS = 256  # that segments should give one row
_ENOUGH_PROGRAMS = 128  # to do without split-K
_BAND = tl.constexpr(16)  # tiles of rows that stay in the L2 cache while the weights pass
_ELEMENTS = 512  # of a program that sums splits


class _Tiling(NamedTuple):
    outputs: int
    rows: int
    depth: int
    warps: int
    stages: int

    def tiles(self, rows: int, outputs: int) -> int:
        return -(-rows // self.rows) * -(-outputs // self.outputs)


_PRELOADED = _Tiling(64, 16, _MIN_SEGMENT, warps=4, stages=1)  # has its weights before its predecessors end
_FEW = _Tiling(64, 16, 128, warps=4, stages=4)
_NARROW = _Tiling(64, 64, 128, warps=4, stages=3)
_SOME = _Tiling(128, 64, 64, warps=4, stages=4)
_MANY = _Tiling(128, 128, 64, warps=8, stages=4)
_MANY_UNSEGMENTED = _Tiling(256, 128, 64, warps=8, stages=3)  # one accumulator leaves room for more outputs


@triton.jit
def place_tile(row_count: int, outputs: int, OUTPUTS: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row and the first output of the tile that the grid's first axis numbers."""
    band_tiles = _BAND * tl.cdiv(outputs, OUTPUTS)
    top, in_band = tl.program_id(0) // band_tiles * _BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(row_count, ROWS) - top, _BAND)
    return (top + in_band % height) * ROWS, in_band // height * OUTPUTS


@triton.jit
def _store(out: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(out, to_bf16(values) if out.dtype.element_ty == tl.bfloat16 else values, mask)


@triton.jit(do_not_specialize=["row_count", "segment_steps", "steps"])
def _gemm(
    x: tl.tensor,
    row_stride: int,
    weight: tl.tensor,
    out: tl.tensor,
    row_count: int,
    inputs: int,
    outputs: int,
    segment_steps: int,
    steps: int,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRELOAD: tl.constexpr,
    SEGMENTED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (tiles, splits), and `out` is [rows, splits, outputs]."""
    top, left = place_tile(row_count, outputs, OUTPUTS, ROWS)
    rows, own = (top + tl.arange(0, ROWS)).to(tl.int64), left + tl.arange(0, OUTPUTS)
    split, rows, own = tl.program_id(1), rows[None, :], own[:, None]
    x += rows * row_stride
    weight += tl.minimum(own, outputs - 1).to(tl.int64) * inputs
    total, sums = tl.zeros([OUTPUTS, ROWS], tl.float32), tl.zeros([OUTPUTS, ROWS], tl.float32)
    if not PRELOAD:
        pdl_wait(PDL)
    for step in range(1 if PRELOAD else loop_bound(steps)):
        columns = (split * steps + step) * DEPTH + tl.arange(0, DEPTH)
        weights = tl.load(weight + columns, columns < inputs, other=0.0)
        if PRELOAD:
            pdl_wait(PDL)
        values = tl.load(x + columns[:, None], (columns[:, None] < inputs) & (rows < row_count), other=0.0)
        sums = dot_bf16(weights, values, sums)
        if SEGMENTED:
            if (step + 1) % segment_steps == 0:
                total += sums
                sums = tl.zeros_like(sums)
    out += (rows * tl.num_programs(1) + split) * outputs + own
    _store(out, total if SEGMENTED else sums, (rows < row_count) & (own < outputs))


@triton.jit
def sum_splits(
    partials: tl.tensor, columns: tl.tensor, outputs: int, splits: int, MAX_SPLITS: tl.constexpr
) -> tl.tensor:
    """Some columns of one row's `partials` [splits, outputs], added in turn. Zero past the last output."""
    total = tl.zeros(columns.shape, tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        total += tl.load(partials + split * outputs + columns, (columns < outputs) & (split < splits), other=0.0)
    return total


@triton.jit
def _reduce(
    partials: tl.tensor, out: tl.tensor, outputs: int, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    total = sum_splits(partials + row * SPLITS * outputs, columns, outputs, SPLITS, SPLITS)
    _store(out + row * outputs + columns, total, columns < outputs)


@functools.cache
def _segment_length(outputs: int, inputs: int) -> int:
    wanted = max(_SPLIT_PROGRAMS // triton.cdiv(outputs, _FEW.outputs), 1)
    return int(max(triton.cdiv(inputs, wanted * _FEW.depth) * _FEW.depth, _MIN_SEGMENT))


@functools.cache
def segment_count(outputs: int, inputs: int) -> int:
    return int(triton.cdiv(inputs, _segment_length(outputs, inputs)))


@functools.cache
def _preloaded_tilings() -> list[_Tiling]:
    up_to_hopper = chip().major <= 9
    return [_PRELOADED._replace(outputs=32), _PRELOADED] if up_to_hopper else [_PRELOADED]


def _tiling(rows: int, outputs: int, segments: int, can_preload: bool) -> _Tiling:
    for preloaded in _preloaded_tilings() if can_preload else ():
        if preloaded.tiles(rows, outputs) * segments <= _SPLIT_PROGRAMS:
            return preloaded
    if rows <= _FEW.rows:
        return _FEW
    if outputs <= _NARROW.outputs:
        return _NARROW
    if rows <= _SOME.rows:
        return _SOME
    return _MANY if segments > 1 or rows <= _MANY.rows else _MANY_UNSEGMENTED


def plan(rows: int, outputs: int, inputs: int, preload: bool = False) -> tuple[_Tiling, int]:
    """The tiling, and the number of splits."""
    segments = segment_count(outputs, inputs)
    can_preload = preload and segments > 1 and _segment_length(outputs, inputs) == _PRELOADED.depth
    tiling = _tiling(rows, outputs, segments, can_preload)
    splits = tiling.stages == 1 or tiling == _NARROW or tiling.tiles(rows, outputs) < _ENOUGH_PROGRAMS
    return tiling, segments if splits else 1


def split_gemm(x: Tensor, weight: Tensor, dtype: torch.dtype, *, preload: bool = False) -> Tensor:
    """[rows, inputs] by a weight [outputs, inputs] -> [rows, splits, outputs], for `sum_splits`.

    Several splits are float32, and a single one `dtype`. `preload` allows reading the weight before earlier kernels
    end, so none of them may write it.
    """
    rows, (outputs, inputs) = len(x), weight.shape
    tiling, splits = plan(rows, outputs, inputs, preload)
    segments = segment_count(outputs, inputs)
    segment_steps = triton.cdiv(min(_segment_length(outputs, inputs), inputs), tiling.depth)
    out = x.new_empty(rows, splits, outputs, dtype=dtype if splits == 1 else torch.float32)
    _gemm[tiling.tiles(rows, outputs), splits](
        *(x, x.stride(0), weight, out, rows, inputs, outputs, segment_steps, segments // splits * segment_steps),
        *(tiling.outputs, tiling.rows, tiling.depth),
        PRELOAD=tiling.stages == 1,
        SEGMENTED=splits < segments,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_launch(),
    )
    return out


def gemm(x: Tensor, weight: Tensor, dtype: torch.dtype, *, preload: bool = False) -> Tensor:
    """`split_gemm`, summed: [rows, outputs]."""
    partials = split_gemm(x, weight, dtype, preload=preload)
    rows, splits, outputs = partials.shape
    if splits == 1:
        return partials[:, 0]
    out = x.new_empty(rows, outputs, dtype=dtype)
    _reduce[rows, triton.cdiv(outputs, _ELEMENTS)](partials, out, outputs, splits, _ELEMENTS, **pdl_launch())
    return out
