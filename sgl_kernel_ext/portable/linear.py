"""Linear layers in bfloat16, which holds both the weights' values and the rounded input exactly."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sgl_kernel_ext.portable.gemm import gemm, place_tile
from sgl_kernel_ext.portable.launch import chip, pdl_launch, pdl_wait
from sgl_kernel_ext.portable.packed_gemm import Tiling, multiply, pitch, stage
from sgl_kernel_ext.weights import Fp8Weight

_STAGED = tl.constexpr(2048)  # inputs of a program
_TMA_ROWS = 256  # of a tile. Descriptors cost the host some microseconds
_SMALL, _LARGE = Tiling(64, 128, 128, 4, 4), Tiling(128, 256, 64, 8, 4)
_LARGE_COST = 2.7  # the time of such a tile, in small ones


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
    staged: "tl.tensor | tl.tensor_descriptor",
    codes: tl.tensor,
    scales: tl.tensor,
    out: "tl.tensor | tl.tensor_descriptor",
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
    top, left = place_tile(row_count, SHARE, OUTPUTS, ROWS)
    within, anywhere = left + tl.arange(0, OUTPUTS), codes
    outputs = (group * SHARE + tl.minimum(within, SHARE - 1)).to(tl.int64)
    codes, scales = codes + outputs * INPUTS, scales + outputs // 32 * (INPUTS // 32)
    pdl_wait(PDL)
    if isinstance(staged, tl.tensor_descriptor):
        sums = multiply(codes, scales, (staged, top, group * pitch(INPUTS)), 8, INPUTS, ROWS, DEPTH, RUN, anywhere)
        out.store([top, group * SHARE + left], sums.T)
    else:
        first, rows = top.to(tl.int64) * GROUPS + group, tl.arange(0, ROWS)
        real = top + rows < row_count
        inputs = staged + first * pitch(INPUTS), tl.where(real, rows, 0) * (GROUPS * pitch(INPUTS)), real
        sums = multiply(codes, scales, inputs, 8, INPUTS, ROWS, DEPTH, RUN, anywhere)
        tl.store(out + (first + rows * GROUPS) * SHARE + within[:, None], sums, real & (within[:, None] < SHARE))


def plan(rows: int, outputs: int) -> Tiling:
    """For many rows, the tiling whose waves of programs end first."""
    if rows > 64:
        small, large = (-(-each.tiles(rows, outputs) // chip().multi_processor_count) for each in (_SMALL, _LARGE))
        return (_SMALL if small < _LARGE_COST * large else _LARGE).fitted(8)
    if rows <= 8:  # deep steps keep more of a few tiles' weights in flight
        return Tiling(64, 8, 512 if outputs <= 64 * chip().multi_processor_count else 256, 4, 4).fitted(8)
    return Tiling(64, triton.next_power_of_2(rows), 256, 4, 4).fitted(8)


def multiply_staged(staged: Tensor, weight: Fp8Weight, tiling: Tiling) -> Tensor:
    """[rows, groups, pitch], in the order that `tiling` needs -> [rows, outputs]."""
    (rows, groups, _), (outputs, inputs) = staged.shape, weight.codes.shape
    out, share = staged.new_empty(rows, outputs), outputs // groups
    source, target = staged, out
    # TMA would let a partial tile spill into the next group's outputs.
    if chip().major >= 9 and tiling.ROWS >= _TMA_ROWS and share % tiling.OUTPUTS == 0:
        source = TensorDescriptor.from_tensor(staged.flatten(1), [tiling.ROWS, tiling.DEPTH])
        target = TensorDescriptor.from_tensor(out, [tiling.ROWS, tiling.OUTPUTS])
    _fp8_gemm[tiling.tiles(rows, share), groups](
        *(source, weight.codes.contiguous(), weight.scales.contiguous(), target, rows, groups, share, inputs),
        RUN=tiling.run(inputs),
        **tiling._asdict() | pdl_launch(),
    )
    return out


def grouped_linear(x: Tensor, weight: Fp8Weight, round_input: bool) -> Tensor:
    rows, groups, inputs = x.shape
    staged, tiling = x.new_empty(rows, groups, pitch(inputs)), plan(rows, len(weight.codes))
    _stage_input[(rows * groups * -(-inputs // _STAGED.value),)](
        *(x, x.stride(0), x.stride(1), staged, groups, inputs, weight.input_block * round_input, tiling.run(inputs)),
        **pdl_launch(),
    )
    return multiply_staged(staged, weight, tiling)


def linear(x: Tensor, weight: Fp8Weight) -> Tensor:
    return grouped_linear(x[:, None], weight, round_input=True)


def dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    return gemm(x, weight.contiguous(), out_dtype or x.dtype, preload=True)


def blas_dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """Faster for many rows, but the library picks its order of summation by their number."""
    # Asked for bfloat16, it may round partial sums to that as well.
    return torch.mm(x, weight.T, out_dtype=torch.float32).to(out_dtype or x.dtype)
