"""Linear layers. An input's rows may be strided; its last axis is contiguous."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_kernel_ext.formats import q8
from sgl_kernel_ext.weights import Fp8Weight

_FEW_ROWS = 64


@dataclass(frozen=True)
class _Widened(Fp8Weight):
    @functools.cached_property
    def _values(self) -> Tensor:
        return super().values()

    def values(self) -> Tensor:
        return self._values


def worth_widening(codes: Tensor) -> bool:
    """Whether to keep a weight's values: decoding them is slow on a CPU, and a toy's take no room."""
    return codes.is_cpu or codes.numel() <= 1 << 18


def prepare_fp8(weight: Fp8Weight) -> Fp8Weight:
    """The form in which `linear` wants a loaded weight."""
    return _Widened(**vars(weight)) if worth_widening(weight.codes) else weight


def linear(x: Tensor, weight: Fp8Weight) -> Tensor:
    """[rows, inputs] -> [rows, outputs], with the input rounded to Q8 in the weight's `input_block`."""
    return (q8(weight.input_block).round(x).float() @ weight.values().T).to(x.dtype)


def grouped_linear(x: Tensor, weight: Fp8Weight, round_input: bool) -> Tensor:
    """[rows, groups, inputs] -> [rows, outputs]: each group makes its own consecutive share of the outputs."""
    matrices = weight.values().unflatten(0, (x.shape[1], -1))
    inputs = q8(weight.input_block).round(x) if round_input else x
    return torch.einsum("rgi,goi->rgo", inputs.float(), matrices).flatten(1).to(x.dtype)


def dense(x: Tensor, weight: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """[rows, inputs] -> [rows, outputs] by an unpacked weight [outputs, inputs]. `out_dtype` defaults to x's."""
    # A slice of the outputs for each thread, since some BLAS builds give a GEMM of few rows only one.
    slices = math.gcd(len(weight), torch.get_num_threads()) if x.is_cpu and len(x) <= _FEW_ROWS else 1
    matrices = weight.float().unflatten(0, (slices, -1)).mT
    product = torch.bmm(x.float().expand(slices, -1, -1), matrices).transpose(0, 1).flatten(1)
    return product.to(out_dtype or x.dtype)
