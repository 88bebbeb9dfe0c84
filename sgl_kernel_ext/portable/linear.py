"""Dense products in bfloat16, which holds both the weights' values and the rounded input exactly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import decode_e4m3, decode_e8m0, dot_bf16, round_q8, to_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.weights import Fp8Weight

_MAX_DECODING_ROWS = 128  # beyond this, it pays to widen the weights once and call the BLAS library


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
def _weight_values(
    codes: tl.tensor, scales: tl.tensor, outputs: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """float32 [outputs, STEP], from input `first` on, and zero past the last input."""
    inputs = first + tl.arange(0, STEP)
    blocks = first // 32 + tl.arange(0, STEP // 32)
    outputs = outputs.to(tl.int64)[:, None]
    values = decode_e4m3(tl.load(codes + outputs * INPUTS + inputs, inputs < INPUTS, other=0))
    scale = decode_e8m0(tl.load(scales + outputs // 32 * (INPUTS // 32) + blocks, blocks < INPUTS // 32, other=0))
    return tl.reshape(tl.reshape(values, [values.shape[0], STEP // 32, 32]) * scale[:, :, None], values.shape)


@triton.jit
def _widen(codes: tl.tensor, scales: tl.tensor, out: tl.tensor, INPUTS: tl.constexpr, PDL: tl.constexpr) -> None:
    outputs, first = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 128
    values = _weight_values(codes, scales, outputs, first, INPUTS, 128)
    inputs = first + tl.arange(0, 128)
    pdl_wait(PDL)
    tl.store(out + outputs.to(tl.int64)[:, None] * INPUTS + inputs, to_bf16(values), inputs < INPUTS)


@triton.jit(do_not_specialize=["row_count"])
def _decoding_product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_count: int,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program makes 32 of a group's `SHARE` outputs for 32 rows."""
    STEP: tl.constexpr = 128
    rows = tl.program_id(0) * 32 + tl.arange(0, 32)
    within, group = tl.program_id(1) * 32 + tl.arange(0, 32), tl.program_id(2)
    outputs = group * SHARE + tl.minimum(within, SHARE - 1)
    x += (tl.minimum(rows, row_count - 1)[:, None] * GROUPS + group) * INPUTS
    sums = tl.zeros([32, 32], tl.float32)
    pdl_wait(PDL)
    for first in range(0, INPUTS, STEP):
        inputs = first + tl.arange(0, STEP)
        values = tl.load(x + inputs, inputs < INPUTS, other=0.0)
        weights = _weight_values(codes, scales, outputs, first, INPUTS, STEP)
        sums = dot_bf16(values, tl.trans(to_bf16(weights)), sums)
    inside = (rows < row_count)[:, None] & (within < SHARE)
    tl.store(out + rows[:, None] * (GROUPS * SHARE) + group * SHARE + within, to_bf16(sums), inside)


def grouped_linear(x: Tensor, weight: Fp8Weight, round_input: bool) -> Tensor:
    rows, groups, inputs = x.shape
    outputs = len(weight.codes)
    share = outputs // groups
    codes, scales = weight.codes.contiguous(), weight.scales.contiguous()
    gathered, out = x.new_empty(x.shape), x.new_empty(rows, outputs)
    _gather_input[rows * groups, triton.cdiv(inputs, 1024)](
        x, gathered, x.stride(0), x.stride(1), groups, inputs, round_input, **pdl_launch()
    )
    if rows <= _MAX_DECODING_ROWS:
        grid = (triton.cdiv(rows, 32), triton.cdiv(share, 32), groups)
        _decoding_product[grid](gathered, codes, scales, out, rows, groups, inputs, share, **pdl_launch())
    else:
        matrices = x.new_empty(groups, share, inputs)
        _widen[outputs // 32, triton.cdiv(inputs, 128)](codes, scales, matrices, inputs, **pdl_launch())
        torch.bmm(gathered.transpose(0, 1), matrices.mT, out=out.view(rows, groups, share).transpose(0, 1))
    return out


def linear(x: Tensor, weight: Fp8Weight) -> Tensor:
    return grouped_linear(x[:, None], weight, round_input=True)


def dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    # Asked for bfloat16, the library may round partial sums to it as well.
    product = torch.mm(x, weight.T, out_dtype=torch.float32)
    return product.to(out_dtype or x.dtype)
