"""Linear layers in bfloat16, which holds both the weights' values and the rounded input exactly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import to_bf16
from sgl_kernel_ext.portable.gemm import gemm, place_tile
from sgl_kernel_ext.portable.launch import chip, pdl_launch, pdl_wait
from sgl_kernel_ext.portable.packed_gemm import Tiling, multiply, pitch, stage
from sgl_kernel_ext.weights import Fp8Weight

_STAGED = tl.constexpr(2048)  # inputs of a program
_LARGE_TILINGS = Tiling(128, 256, 64, 8, 4), Tiling(128, 128, 64, 4, 4)


@triton.jit
def _stage_input(
    x: tl.tensor,
    row_stride: int,
    group_stride: int,
    staged: tl.tensor,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = triton.cdiv(INPUTS, _STAGED)
    vector = (tl.program_id(0) // PARTS).to(tl.int64)
    columns = tl.program_id(0) % PARTS * _STAGED + tl.arange(0, _STAGED)[None, :]
    x += vector // GROUPS * row_stride + vector % GROUPS * group_stride
    pdl_wait(PDL)
    values = tl.load(x + columns, columns < INPUTS, other=0.0)
    stage(values, staged + vector * pitch(INPUTS), columns, INPUTS, BLOCK, 8, RUN)


@triton.jit(do_not_specialize=["row_count"])
def _fp8_gemm(
    staged: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_count: int,
    GROUPS: tl.constexpr,
    SHARE: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (tiles, groups), and a group has SHARE outputs."""
    group = tl.program_id(1)
    rows, within = place_tile(row_count, SHARE, OUTPUTS, ROWS)
    outputs = (group * SHARE + tl.minimum(within, SHARE - 1)).to(tl.int64)
    codes, scales = codes + outputs * INPUTS, scales + outputs // 32 * (INPUTS // 32)
    vectors, real = rows * GROUPS + group, rows < row_count
    pdl_wait(PDL)
    sums = multiply(codes, scales, staged, vectors, real, 8, INPUTS, DEPTH, RUN)
    tl.store(out + vectors * SHARE + within[:, None], to_bf16(sums), real & (within[:, None] < SHARE))


def plan(rows: int, outputs: int) -> Tiling:
    """The largest tiling that the rows half fill, and that has work for most of the GPU."""
    for tiling in _LARGE_TILINGS:
        if 2 * rows > tiling.ROWS and 2 * tiling.tiles(rows, outputs) >= chip().multi_processor_count:
            return tiling.fitted(8)
    if rows <= 8:  # deep steps keep more of a few tiles' weights in flight
        return Tiling(64, 8, 512 if outputs <= 64 * chip().multi_processor_count else 256, 4, 4).fitted(8)
    return Tiling(64, min(triton.next_power_of_2(rows), 64), 256, 4, 4).fitted(8)


def grouped_linear(x: Tensor, weight: Fp8Weight, round_input: bool) -> Tensor:
    (rows, groups, inputs), outputs = x.shape, len(weight.codes)
    staged, out = x.new_empty(rows, groups, pitch(inputs)), x.new_empty(rows, outputs)
    tiling = plan(rows, outputs)
    options = {"RUN": tiling.run(inputs), **pdl_launch()}
    _stage_input[(rows * groups * -(-inputs // _STAGED.value),)](
        x, x.stride(0), x.stride(1), staged, groups, inputs, weight.input_block * round_input, **options
    )
    _fp8_gemm[tiling.tiles(rows, outputs // groups), groups](
        *(staged, weight.codes.contiguous(), weight.scales.contiguous(), out, rows, groups, outputs // groups, inputs),
        **tiling._asdict() | options,
    )
    return out


def linear(x: Tensor, weight: Fp8Weight) -> Tensor:
    return grouped_linear(x[:, None], weight, round_input=True)


def dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    return gemm(x, weight.contiguous(), out_dtype or x.dtype, preload=True)


def blas_dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """Faster for many rows, but the library picks its order of summation by their number."""
    # Asked for bfloat16, it may round partial sums to that as well.
    return torch.mm(x, weight.T, out_dtype=torch.float32).to(out_dtype or x.dtype)
