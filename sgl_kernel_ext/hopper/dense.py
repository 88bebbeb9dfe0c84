"""bfloat16 GEMMs for models that do not promise the same bits in every batch: ours for few rows, else cuBLAS."""

from math import ceil

import torch
from torch import Tensor

from sgl_kernel_ext.hopper.device import aligned
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.portable.linear import blas_dense

_LIBRARY = Library("dense.cu")


def dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight)
    # Every 8 rows read the weights again, and every 8 outputs take a block, which short rows of weights starve.
    beats_blas = ceil(rows / 8) * ceil(outputs / 8) <= 256 or (rows <= 8 and inputs >= 4096)
    if rows == 0 or inputs % 8 or not beats_blas:
        return blas_dense(x, weight, out_dtype=out_dtype)
    x, weight, out = aligned(x), aligned(weight.contiguous()), x.new_empty(rows, outputs, dtype=out_dtype)
    _LIBRARY.launch("dense", x=x, weight=weight, out=out, out_float32=out.dtype == torch.float32)
    return out


def libraries(shapes: Shapes) -> list[Library]:
    return [] if shapes.batch_invariant else [_LIBRARY]
