"""Linear layers on the FP8 tensor cores.

Those apply no block scales, so both operands take one scale per chunk of 128 inputs, as V4 does. V4.1 has one per 32.
Scales are powers of two, so this changes none of its values that is at least 2^-13 of the largest under the same scale,
and moves smaller ones by less than 2^-16 of that largest value. Sums are float32 from one chunk to the next, and
anchored (csrc/linear_anchor.cuh), so a row has the same bits under every plan.
"""

import functools
import logging
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgl_kernel_ext.formats import E4M3_MAX, Q8, BlockFormat, decode_e4m3, decode_e8m0
from sgl_kernel_ext.hopper.device import aligned, multiprocessors
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.portable import linear as portable
from sgl_kernel_ext.weights import Fp8Weight, lasting_empty

logger = logging.getLogger(__name__)

_LIBRARY = Library("linear.cu")
_TILE = 128  # outputs of a tile, and inputs of a chunk
_WARPS = 8  # that multiply in a block
_BAND = BlockFormat(bits=8, block=Q8.block * _TILE, least_peak=E4M3_MAX * 2.0**-126, power_of_two=True)
# Relative to a 32 x 32 block's peak, which e4m3 itself holds to 2^-4. Scales that differ by up to 2^11 stay within it.
_MAX_BLOCK_ERROR = 2.0**-6
_MAX_INPUT = 240.0  # over its chunk's stored scale (csrc/linear_input.cuh), with room for the rounding of sums
_RAW_ROWS, _RAW_CHUNKS = 8, 24  # the most input that a block of the narrow kernel quantises by itself
_RAW_ROW_CHUNKS = 64  # and the most that its cluster does
_MAX_SPLITS = 8  # the largest cluster that every Hopper GPU schedules
_MIN_SPLIT_CHUNKS = 24  # with over 64 rows, a shorter K does not repay the sum of the splits
_MAX_SPLIT_ROWS = 256  # with more, stream-K is faster
_STEP_US = {128: 0.58, 256: 0.93}  # of the wide kernel, by the rows of a patch
_PATCH_STEPS = 1.3  # what starting and storing a patch cost
_HANDOVER_STEPS = 3.5  # and leaving or adding its sums under stream-K


@dataclass(frozen=True)
class TiledWeight(Fp8Weight):
    """The layout of csrc/linear.cuh: codes [tiles, chunks, 128, 128], and float32 scales [tiles, chunks, 4]."""

    bounds: Tensor  # float32 [tiles, 4]: the most that a chunk adds to one of 32 outputs, at an input scale of 1
    outputs: int
    inputs: int

    def values(self) -> Tensor:
        values = decode_e4m3(_swizzle(self.codes)) * self.scales.repeat_interleave(Q8.block, -1)[..., None]
        return values.transpose(1, 2).flatten(2).flatten(0, 1)[: self.outputs, : self.inputs]


def _swizzle(tiles: Tensor) -> Tensor:
    """[..., 128, 128]: exchange each row's 16-byte pieces as the tensor cores expect. Its own inverse."""
    index = torch.arange(_TILE, device=tiles.device)
    return tiles.gather(-1, (index ^ (index[:, None] % 8 * 16)).expand_as(tiles))


def _tiles(values: Tensor) -> Tensor:
    """[outputs, inputs] -> [tiles, chunks, 128, 128], padded with zeros."""
    padded = pad(values, (0, -values.shape[1] % _TILE, 0, -values.shape[0] % _TILE))
    return padded.reshape(len(padded) // _TILE, _TILE, -1, _TILE).transpose(1, 2)


def _block_peaks(tiles: Tensor) -> Tensor:
    return tiles.reshape(-1, Q8.block, _TILE // Q8.block, Q8.block).abs().amax((1, 3))


def prepare_fp8(weight: Fp8Weight) -> Fp8Weight:
    """Tile a weight, unless a 32 x 32 block is too faint for its neighbours' scale: the portable kernel takes those."""
    codes, scales, bounds = [], [], []
    slab = 16 * _TILE  # bounds the memory that float32 values take
    for part in map(Fp8Weight, weight.codes.split(slab), weight.scales.split(slab // Q8.block)):
        tiles = _tiles(part.values())
        part_codes, part_scales = _BAND.quantize(tiles.flatten(2))
        rounded = _BAND.dequantize(part_codes, part_scales).view(tiles.shape)
        if not (_block_peaks(rounded - tiles) <= _MAX_BLOCK_ERROR * _block_peaks(tiles)).all():
            logger.warning("A %d x %d weight has too uneven scales for the fast kernels.", *weight.codes.shape)
            return weight
        codes.append(_swizzle(part_codes.view(tiles.shape)))
        scales.append(decode_e8m0(part_scales))
        bounds.append(_MAX_INPUT * rounded.abs().sum(-1).unflatten(-1, (-1, Q8.block)).amax((1, 3)))
    outputs, inputs = weight.codes.shape
    return TiledWeight(
        _joined(codes), _joined(scales), _joined(bounds), outputs, inputs, input_block=weight.input_block
    )


def _joined(slabs: list[Tensor]) -> Tensor:
    first = slabs[0]
    return torch.cat(slabs, out=lasting_empty((sum(map(len, slabs)), *first.shape[1:]), first.dtype, first.device))


class _Plan(NamedTuple):
    block_rows: int
    splits: int  # of K, in the narrow kernel; 0 chooses the wide one
    workers: int  # the narrow kernel's clusters for every `block_rows` rows, or the most blocks of the wide one
    stream_k: bool = False  # in the wide one


def _wide_us(plan: _Plan, rows: int, tiles: int, steps: int) -> float:
    """An estimate of the wide kernel's time, which follows csrc/linear_schedule.cuh."""
    down, rest = divmod(rows + -rows % 64, plan.block_rows)
    step_us, low = _STEP_US[plan.block_rows], (rest + 128) / (plan.block_rows + 128) if rest else 0
    patch_us = (steps + _PATCH_STEPS) * step_us
    if plan.stream_k:
        waves = (down + low) * tiles / plan.workers
        return waves * patch_us + (1 + max(1, 1 / waves)) * _HANDOVER_STEPS * step_us
    full, waves = ceil(down * tiles / plan.workers), ceil((down + (rest > 0)) * tiles / plan.workers)
    return (full + low * (waves - full)) * patch_us


@functools.lru_cache(4096)
def _plan(rows: int, tiles: int, steps: int, processors: int) -> _Plan:
    if rows <= 64:
        block_rows = next(size for size in (8, 16, 32, 64) if rows <= size)
        splits = max(1, min(processors // tiles, steps, _MAX_SPLITS))
        return _Plan(block_rows, splits, ceil(tiles / ceil(tiles / processors)))
    for block_rows in (64, 128):
        patches = ceil(rows / block_rows) * tiles
        if 2 * patches <= processors and rows <= _MAX_SPLIT_ROWS and steps >= _MIN_SPLIT_CHUNKS:
            # Such a block wants an SM to itself, and clusters of more than two reach only about seven in eight SMs.
            return _Plan(block_rows, min(max(2, processors * 7 // 8 // patches), _MAX_SPLITS), tiles)
    plans = [_Plan(block_rows, 0, processors, stream_k) for stream_k in (False, True) for block_rows in _STEP_US]
    return min(plans, key=lambda plan: _wide_us(plan, rows, tiles, steps))


@dataclass(frozen=True)
class QuantizedInput:
    """Room for a GEMM's input, which the kernel that makes that input may fill (see csrc/linear_input.cuh)."""

    memory: Tensor
    rows: int
    padded_rows: int
    groups: int
    terms: int = 1

    @classmethod
    def empty(cls, rows: int, groups: int, weight: TiledWeight, terms: int = 1) -> Self:
        # Any kernel that might serve so many rows finds whole blocks of them.
        padded_rows = rows + -rows % min(max(8, 1 << (rows - 1).bit_length()), 256)
        size = groups * padded_rows * (weight.codes.shape[1] * terms * (_TILE + 2) + 2)
        return cls(weight.codes.new_empty(size), rows, padded_rows, groups, terms)


def _plan_for(rows: int, weight: TiledWeight) -> _Plan:
    tiles, chunks = weight.codes.shape[:2]
    return _plan(rows, tiles, chunks, multiprocessors(weight.codes.device))


def _launch(x: Tensor | None, quantized: QuantizedInput, weight: TiledWeight, out: Tensor | QuantizedInput) -> None:
    plan = _plan_for(quantized.rows, weight)
    partials = (
        weight.scales.new_empty(plan.workers * _WARPS, plan.block_rows * _TILE // _WARPS + 1) if plan.stream_k else None
    )
    _LIBRARY.launch(
        "linear",
        x=x,
        quantized=quantized.memory if quantized.memory.numel() else None,
        weights=weight.codes,
        weight_scales=weight.scales,
        band_bounds=weight.bounds,
        out=out if isinstance(out, Tensor) else None,
        quantized_out=None if isinstance(out, Tensor) else out.memory,
        partials=partials,
        rows=quantized.rows,
        padded_rows=quantized.padded_rows,
        groups=quantized.groups,
        terms=quantized.terms,
        block_rows=plan.block_rows,
        splits=plan.splits,
        workers=plan.workers,
    )


def _tiled_gemm(x: Tensor, weight: TiledWeight, terms: int) -> Tensor:
    rows, groups, _ = x.shape
    tiles, chunks = weight.codes.shape[:2]
    out = x.new_empty(rows, weight.outputs)
    if rows == 0:
        return out
    plan = _plan_for(rows, weight)
    one_group_a_block = groups == 1 or plan.workers == tiles
    fits = rows * terms <= _RAW_ROWS and chunks <= min(_RAW_CHUNKS * plan.splits, _RAW_ROW_CHUNKS)
    if fits and one_group_a_block:
        quantized = QuantizedInput(weight.codes.new_empty(0), rows, _RAW_ROWS, groups, terms)
    else:
        quantized = QuantizedInput.empty(rows, groups, weight, terms)
    _launch(aligned(x), quantized, weight, out)
    return out


def can_quantize_result(rows: int, groups: int, weight: TiledWeight) -> bool:
    return weight.outputs % (groups * _TILE) == 0 and _plan_for(rows, weight).splits == 0


def multiply_quantized(x: QuantizedInput, weight: TiledWeight, out: Tensor | QuantizedInput) -> None:
    _launch(None, x, weight, out)


def grouped_linear(x: Tensor, weight: Fp8Weight, round_input: bool) -> Tensor:
    if not isinstance(weight, TiledWeight):
        return portable.grouped_linear(x, weight, round_input)
    terms = 1 if round_input else 2  # a bfloat16 value is the sum of two e4m3 codes
    groups = x.shape[1]
    if groups == 1 or weight.outputs % (groups * _TILE) == 0:
        return _tiled_gemm(x, weight, terms)
    # Groups that share a tile occur only in toy models, so each makes every output and keeps its own.
    return torch.cat([_tiled_gemm(x[:, g, None], weight, terms).chunk(groups, 1)[g] for g in range(groups)], 1)


def linear(x: Tensor, weight: Fp8Weight) -> Tensor:
    return grouped_linear(x[:, None], weight, round_input=True)


def libraries(shapes: Shapes) -> list[Library]:
    return [_LIBRARY] if shapes.quantised else []
