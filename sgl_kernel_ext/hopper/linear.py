"""Dense products on the FP8 tensor cores.

Those apply no block scales, so both operands take one scale per chunk of 128 inputs, where the model has one per 32.
Scales are powers of two, so this changes no value that is at least 2^-13 of the largest under the same scale, and
moves smaller ones by less than 2^-16 of that largest value. Sums are float32 from one chunk to the next.
"""

import logging
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgl_kernel_ext.formats import E4M3_MAX, Q8, BlockFormat, decode_e4m3, decode_e8m0
from sgl_kernel_ext.hopper.build import load
from sgl_kernel_ext.hopper.device import aligned, multiprocessors
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.portable import linear as portable
from sgl_kernel_ext.weights import Fp8Weight, lasting_empty

logger = logging.getLogger(__name__)

_TILE = 128  # outputs of a tile, and inputs of a chunk
_BAND = BlockFormat(bits=8, block=Q8.block * _TILE, least_peak=E4M3_MAX * 2.0**-126, power_of_two=True)
_MAX_BLOCK_ERROR = 2.0**-9  # relative to the block's norm; rounding to bfloat16 would change it about as much
_RAW_ROWS, _RAW_CHUNKS = 8, 24  # the most input that a block of the narrow kernel quantises by itself
_MAX_SPLITS = 8  # the largest cluster that every Hopper GPU schedules
_TALL_PATCH_COST = 1.6  # the wide kernel's time for 256 rows of a tile, over its time for 128


@dataclass(frozen=True)
class TiledWeight(Fp8Weight):
    """The layout of csrc/linear.cuh: codes [tiles, chunks, 128, 128], and float32 scales [tiles, chunks, 4]."""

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


def _block_norms(tiles: Tensor) -> Tensor:
    return tiles.reshape(-1, Q8.block, _TILE // Q8.block, Q8.block).square().sum((1, 3)).sqrt()


def prepare_fp8(weight: Fp8Weight) -> Fp8Weight:
    """Tile a weight, unless a 32 x 32 block is too faint for its neighbours' scale: the portable kernel takes those."""
    codes, scales = [], []
    slab = 16 * _TILE  # bounds the memory that float32 values take
    for part in map(Fp8Weight, weight.codes.split(slab), weight.scales.split(slab // Q8.block)):
        tiles = _tiles(part.values())
        part_codes, part_scales = _BAND.quantize(tiles.flatten(2))
        error = _BAND.dequantize(part_codes, part_scales).view(tiles.shape) - tiles
        if not (_block_norms(error) <= _MAX_BLOCK_ERROR * _block_norms(tiles)).all():
            logger.warning("A %d x %d weight has too uneven scales for the fast kernels.", *weight.codes.shape)
            return weight
        codes.append(_swizzle(part_codes.view(tiles.shape)))
        scales.append(decode_e8m0(part_scales))
    return TiledWeight(_joined(codes), _joined(scales), *weight.codes.shape)


def _joined(slabs: list[Tensor]) -> Tensor:
    first = slabs[0]
    return torch.cat(slabs, out=lasting_empty((sum(map(len, slabs)), *first.shape[1:]), first.dtype, first.device))


class _Plan(NamedTuple):
    block_rows: int
    splits: int  # blocks that share a tile's chunks in the narrow kernel; 0 chooses the wide one
    workers: int  # the narrow kernel's clusters for every `block_rows` rows, or the most blocks of the wide one


def _plan(rows: int, tiles: int, chunks: int, processors: int) -> _Plan:
    if rows <= 64:
        block_rows = next(size for size in (8, 16, 32, 64) if rows <= size)
        splits = max(1, min(processors // tiles, chunks, _MAX_SPLITS))
        return _Plan(block_rows, splits, ceil(tiles / ceil(tiles / processors)))
    patches, tall_patches = ceil(rows / 128) * tiles, ceil(rows / 256) * tiles
    if 2 * patches <= processors:
        # Such a block fills a multiprocessor, and clusters of more than two reach only about seven in eight of those.
        splits = max(2, processors * 7 // 8 // patches)
        return _Plan(128, min(splits, chunks, _MAX_SPLITS), tiles)
    tall = _TALL_PATCH_COST * ceil(tall_patches / processors) < ceil(patches / processors)
    return _Plan(256 if tall else 128, 0, processors)


@dataclass(frozen=True)
class QuantizedInput:
    """Room for a product's input, which the kernel that makes that input may fill (see csrc/linear_input.cuh)."""

    memory: Tensor
    rows: int
    padded_rows: int
    groups: int

    @classmethod
    def empty(cls, rows: int, groups: int, weight: TiledWeight, terms: int = 1) -> Self:
        # Any kernel that might serve so many rows finds whole blocks of them.
        padded_rows = rows + -rows % min(max(8, 1 << (rows - 1).bit_length()), 256)
        size = groups * weight.codes.shape[1] * terms * padded_rows * (_TILE + 2)
        return cls(weight.codes.new_empty(size), rows, padded_rows, groups)


def _plan_for(rows: int, weight: TiledWeight) -> _Plan:
    tiles, chunks = weight.codes.shape[:2]
    return _plan(rows, tiles, chunks, multiprocessors(weight.codes.device))


def _tiled_product(x: Tensor, weight: TiledWeight, terms: int) -> Tensor:
    rows, groups, inputs = x.shape
    tiles, chunks = weight.codes.shape[:2]
    out = x.new_empty(rows, weight.outputs)
    if rows == 0:
        return out
    plan = _plan_for(rows, weight)
    one_group_a_block = groups == 1 or plan.workers == tiles
    memory, padded_rows = None, _RAW_ROWS
    if not (rows <= _RAW_ROWS and chunks <= _RAW_CHUNKS * plan.splits and terms == 1 and one_group_a_block):
        scratch = QuantizedInput.empty(rows, groups, weight, terms)
        memory, padded_rows = scratch.memory, scratch.padded_rows
    x = aligned(x)
    operands = (x, x.stride(0), x.stride(1), weight.codes, weight.scales, memory, out, None)
    load("linear.cu").launch("linear", *operands, rows, padded_rows, groups, inputs, weight.outputs, terms, *plan)
    return out


def can_quantize_result(rows: int, groups: int, weight: TiledWeight) -> bool:
    return weight.outputs % (groups * _TILE) == 0 and _plan_for(rows, weight).splits == 0


def multiply_quantized(x: QuantizedInput, weight: TiledWeight, out: Tensor | QuantizedInput) -> None:
    results = (out, None) if isinstance(out, Tensor) else (None, out.memory)
    operands = (None, 0, 0, weight.codes, weight.scales, x.memory, *results)
    sizes = (x.rows, x.padded_rows, x.groups, weight.inputs, weight.outputs, 1)
    load("linear.cu").launch("linear", *operands, *sizes, *_plan_for(x.rows, weight))


def grouped_linear(x: Tensor, weight: Fp8Weight, round_input: bool) -> Tensor:
    if not isinstance(weight, TiledWeight):
        return portable.grouped_linear(x, weight, round_input)
    terms = 1 if round_input else 2  # a bfloat16 value is the sum of two e4m3 codes
    groups = x.shape[1]
    if groups == 1 or weight.outputs % (groups * _TILE) == 0:
        return _tiled_product(x, weight, terms)
    # Groups that share a tile occur only in toy models, so each makes every output and keeps its own.
    return torch.cat([_tiled_product(x[:, g, None], weight, terms).chunk(groups, 1)[g] for g in range(groups)], 1)


def linear(x: Tensor, weight: Fp8Weight) -> Tensor:
    return grouped_linear(x[:, None], weight, round_input=True)


def dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight)
    # Every 8 rows read the weights again, and every 8 outputs take a block, which short rows of weights starve.
    beats_blas = ceil(rows / 8) * ceil(outputs / 8) <= 256 or (rows <= 8 and inputs >= 4096)
    if rows == 0 or inputs % 8 or not beats_blas:
        return portable.dense(x, weight, out_dtype=out_dtype)
    x, weight = aligned(x), aligned(weight.contiguous())
    out = x.new_empty(rows, outputs, dtype=out_dtype)
    Library("dense.cu").launch("dense", x=x, weight=weight, out=out, out_float32=out.dtype == torch.float32)
    return out


def libraries(shapes: Shapes) -> list[Library]:
    return [Library("linear.cu")] if shapes.quantised else []


def dense_libraries(shapes: Shapes) -> list[Library]:
    return [Library("dense.cu")]
