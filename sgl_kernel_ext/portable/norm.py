"""RMS normalisation."""

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import to_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait


def row_options(width: int, per_warp: int) -> dict[str, int]:
    """Launch options for a kernel whose programs each hold a row of `WIDTH` values, padded to `BLOCK`."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // per_warp, 1), 16)}


@triton.jit
def normalize(x: tl.tensor, weight: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """One float32 row, padded with zeros -> its RMS norm in bfloat16."""
    return to_bf16(weight.to(tl.float32) * (x * tl.rsqrt(tl.sum(x * x) * (1.0 / WIDTH) + eps)))


@triton.jit
def _rms_norm(
    x: tl.tensor,
    x_stride: int,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(norm + columns, inside)
    pdl_wait(PDL)
    values = tl.load(x + row * x_stride + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, normalize(values, weight, eps, WIDTH), inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _rms_norm[(len(x),)](x, x.stride(0), weight, eps, out, **row_options(x.shape[1], per_warp=1024), **pdl_launch())
    return out


@triton.jit
def _add_rms_norm(
    x: tl.tensor,
    x_stride: int,
    residual: tl.tensor,
    residual_stride: int,
    norm: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(norm + columns, inside)
    pdl_wait(PDL)
    x, residual = x + row * x_stride + columns, residual + row * residual_stride + columns
    values = tl.load(x, inside, other=0.0).to(tl.float32) + tl.load(residual, inside, other=0.0).to(tl.float32)
    tl.store(residual, to_bf16(values), inside)
    tl.store(x, normalize(values, weight, eps, WIDTH), inside)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    options = row_options(x.shape[1], per_warp=512) | pdl_launch()
    _add_rms_norm[(len(x),)](x, x.stride(0), residual, residual.stride(0), weight, eps, **options)
    return x, residual
