"""Linear layers in bfloat16, which holds both the weights' values and the rounded input exactly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import round_q8, to_bf16
from sgl_kernel_ext.portable.gemm import fp8_values, gemm
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.weights import Fp8Weight

_MAX_PACKED_ROWS = 128  # beyond this, it pays to dequantise the weights once


@triton.jit(do_not_specialize=["row_stride", "group_stride"], do_not_specialize_on_alignment=["x"])
def _gather_input(
    x: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    group_stride: int,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROUND: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, group = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(0) % GROUPS
    inputs = (tl.program_id(1) * 32 + tl.arange(0, 32))[:, None] * 32 + tl.arange(0, 32)
    pdl_wait(PDL)
    values = tl.load(x + row * row_stride + group * group_stride + inputs, inputs < INPUTS, other=0.0)
    if ROUND:
        values = to_bf16(round_q8(values.to(tl.float32)))
    tl.store(out + (row * GROUPS + group) * INPUTS + inputs, values, inputs < INPUTS)


@triton.jit
def _dequantize(codes: tl.tensor, scales: tl.tensor, out: tl.tensor, inputs: int, PDL: tl.constexpr) -> None:
    outputs, first = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 128
    values = fp8_values(codes, scales, outputs, first, inputs, 128)
    columns = first + tl.arange(0, 128)
    pdl_wait(PDL)
    tl.store(out + outputs.to(tl.int64)[:, None] * inputs + columns, to_bf16(values), columns < inputs)


def grouped_linear(x: Tensor, weight: Fp8Weight, round_input: bool) -> Tensor:
    rows, groups, inputs = x.shape
    codes, scales = weight.codes.contiguous(), weight.scales.contiguous()
    gathered = x.new_empty(rows, groups * inputs)
    _gather_input[rows * groups, triton.cdiv(inputs, 1024)](
        x, gathered, x.stride(0), x.stride(1), groups, inputs, round_input, **pdl_launch()
    )
    if rows <= _MAX_PACKED_ROWS:
        return gemm(gathered, codes, x.dtype, scales=scales, groups=groups)
    matrix = x.new_empty(codes.shape)
    _dequantize[len(codes) // 32, triton.cdiv(inputs, 128)](codes, scales, matrix, inputs, **pdl_launch())
    return gemm(gathered, matrix, x.dtype, groups=groups)


def linear(x: Tensor, weight: Fp8Weight) -> Tensor:
    return grouped_linear(x[:, None], weight, round_input=True)


def dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    return gemm(x, weight.contiguous(), out_dtype or x.dtype, preload=True)


def blas_dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """Faster for many rows, but the library picks its order of summation by their number."""
    # Asked for bfloat16, it may round partial sums to that as well.
    return torch.mm(x, weight.T, out_dtype=torch.float32).to(out_dtype or x.dtype)
