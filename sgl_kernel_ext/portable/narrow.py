"""Products with many inputs and few outputs, which fill a GPU only when the inputs are split between programs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import dot_bf16, to_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait


class Tiling(NamedTuple):
    """A program multiplies `rows` by `outputs` over one of at most `splits` shares of the inputs, `depth` at a time."""

    rows: int
    outputs: int
    depth: int
    splits: int
    warps: int = 4
    stages: int = 3


@triton.jit
def _accumulate(values: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    if weights.dtype == tl.float32:
        # Three bfloat16 parts hold a float32 exactly. Tensor cores truncate their sums, so those are kept short.
        high = to_bf16(weights)
        rest = weights - high.to(tl.float32)
        middle = to_bf16(rest)
        small = dot_bf16(values, to_bf16(rest - middle.to(tl.float32)), tl.zeros_like(total))
        total += dot_bf16(values, high, dot_bf16(values, middle, small))
    else:
        total = dot_bf16(values, weights, total)
    return total


@triton.jit
def _squares(values: tl.tensor) -> tl.tensor:
    values = values.to(tl.float32)
    return tl.sum(values * values, 1)


@triton.jit(do_not_specialize=["count"])
def _partial_products(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    partials: tl.tensor,
    count: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    SQUARES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    depth = tl.program_id(1) * (STEPS * DEPTH) + tl.arange(0, DEPTH)
    x += rows * x_stride
    weight += columns * INPUTS
    total, squares = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS], tl.float32)
    if STEPS > 1:
        pdl_wait(PDL)
    for step in range(STEPS):
        inputs = depth + step * DEPTH
        weights = tl.load(weight + inputs[:, None], (inputs[:, None] < INPUTS) & (columns < OUTPUTS), other=0.0)
        if STEPS == 1:
            pdl_wait(PDL)
        values = tl.load(x + inputs[None, :], (inputs[None, :] < INPUTS) & (rows < count), other=0.0)
        total = _accumulate(values, weights, total)
        if SQUARES:
            squares += _squares(values)
    if SQUARES:
        total = tl.where(columns == OUTPUTS, squares[:, None], total)
    places = (rows * tl.num_programs(1) + tl.program_id(1)) * PITCH + columns
    tl.store(partials + places, total, (rows < count) & (columns < PITCH))


def partial_products(x: Tensor, weight: Tensor, tiling: Tiling, squares: bool = False) -> Tensor:
    """x [rows, inputs] by a bfloat16 or float32 weight [outputs, inputs] -> float32 [rows, splits, outputs or more].

    The product is the sum over the splits. With `squares`, the column after the outputs sums to that of x's squares.
    """
    outputs, inputs = weight.shape
    pitch = triton.cdiv(outputs + squares, 16) * 16
    columns = min(tiling.outputs, triton.next_power_of_2(pitch))
    steps = triton.cdiv(inputs, tiling.depth * tiling.splits)
    splits = triton.cdiv(inputs, tiling.depth * steps)
    partials = x.new_empty(len(x), splits, pitch, dtype=torch.float32)
    grid = (triton.cdiv(pitch, columns), splits, triton.cdiv(len(x), tiling.rows))
    sizes = (inputs, outputs, pitch, squares, tiling.rows, columns, tiling.depth, steps)
    _partial_products[grid](
        x,
        x.stride(0),
        weight,
        partials,
        len(x),
        *sizes,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_launch(),
    )
    return partials


@triton.jit
def sum_partials(
    partials: tl.tensor, row: tl.tensor, SPLITS: tl.constexpr, PITCH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """One row of the product, padded with zeros to [BLOCK]."""
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (splits < SPLITS) & (columns < PITCH)
    return tl.sum(tl.load(partials + (row * SPLITS + splits) * PITCH + columns, inside, other=0.0), 0)
