"""Random inputs at the published model's sizes."""

import torch
from torch import Tensor

from sgl_kernel_ext.formats import E4M3, Q8
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.weights import Fp8Weight

ROW_COUNTS = (1, 8, 64, 8192)
HIDDEN = 5120
STREAMS = 4
EPS = 1e-20
SLOTS = 64
FIRST_POSITION = 4095


def randn(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=dtype).normal_(std=scale)


def integers(high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(high, shape, device="cuda", dtype=dtype)


def fp8_weight(outputs: int, inputs: int) -> Fp8Weight:
    codes = randn(outputs, inputs, scale=64).to(E4M3).view(torch.uint8)
    return Fp8Weight(codes, 112 + integers(4, outputs // Q8.block, inputs // Q8.block, dtype=torch.uint8))


def batch_rows(count: int) -> Rows:
    """A decode step if there is a slot for every row, and otherwise one prompt."""
    index = torch.arange(count, device="cuda", dtype=torch.int32)
    if count <= SLOTS:
        return Rows.build(positions=FIRST_POSITION + index, slots=index)
    return Rows.build(positions=index, slots=torch.zeros_like(index), before=index, after=index.flip(0))
