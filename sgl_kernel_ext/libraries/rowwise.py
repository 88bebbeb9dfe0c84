"""Our norms and activation, in terms of the functions that both libraries have."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from sgl_kernel_ext.libraries.dispatch import LibraryKernel

_VECTOR = 8  # values that these kernels load at once


def _in_vectors(*tensors: Tensor) -> bool:
    return all(
        x.numel() and x.data_ptr() % 16 == 0 and x.shape[-1] % (2 * _VECTOR) == x.stride(0) % _VECTOR == 0
        for x in tensors
    )


def rms_norm_kernel(rmsnorm: Callable[[Tensor, Tensor, Tensor, float], object]) -> LibraryKernel:
    """`rmsnorm` takes the output first."""

    def run(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = x.new_empty(x.shape)
        rmsnorm(out, x, weight, eps)
        return out

    return LibraryKernel(run, lambda x, weight, _eps: _in_vectors(x, weight[None]))


def add_rms_norm_kernel(fused_add_rmsnorm: Callable[[Tensor, Tensor, Tensor, float], object]) -> LibraryKernel:
    def run(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        x, residual = x.contiguous(), residual.contiguous()
        fused_add_rmsnorm(x, residual, weight, eps)
        return x, residual

    return LibraryKernel(run, lambda x, residual, weight, _eps: _in_vectors(x, residual, weight[None]))


def swiglu_kernel(silu_and_mul: Callable[[Tensor], Tensor]) -> LibraryKernel:
    def run(up: Tensor, limit: float) -> Tensor:
        if limit < inf:  # neither library clamps
            gate, value = up.chunk(2, 1)
            up = torch.cat([gate.clamp(max=limit), value.clamp(-limit, limit)], 1)
        return silu_and_mul(up.contiguous())

    return LibraryKernel(run, lambda up, _limit: _in_vectors(up))
