"""Adding up the ranks' partial results. The kernel gives the reference's bits, so there is no choice to make."""

import functools
import importlib.util

import torch
from torch import Tensor

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def sum_in_order(parts: Tensor) -> Tensor:
    """[ranks, ...] -> [...]: added in float32 from the first to the last, and rounded once."""
    if parts.is_cuda and _HAS_TRITON:
        from sgl_kernel_ext.portable import rank_sum

        return rank_sum.sum_in_order(parts)
    return functools.reduce(torch.add, parts[1:], parts[0].float()).to(parts.dtype)
