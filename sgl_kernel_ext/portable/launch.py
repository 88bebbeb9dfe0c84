"""What depends on where Triton kernels run: tilings, programmatic dependent launch, and interpreted loops."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sgl_kernel_ext import pdl
from sgl_kernel_ext.gpu import Gpu


@functools.cache
def chip() -> Gpu:
    """What tilings depend on. The interpreter takes an H100's."""
    return Gpu.of(torch.device("cuda")) if torch.cuda.is_available() else Gpu()


@functools.cache
def _has_pdl() -> bool:
    return torch.cuda.is_available() and torch.version.hip is None and chip().major >= 9


def pdl_launch() -> dict[str, Any]:
    """Launch options for a kernel that takes `PDL: tl.constexpr` and calls `pdl_wait`."""
    return {"PDL": True, "launch_pdl": pdl.enabled} if _has_pdl() else {"PDL": False}


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Let the next kernel start, then wait for all earlier ones. Before this, a kernel may only read weights."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def _as_it_is(value: tl.tensor) -> tl.tensor:
    return value


# Only `for` loops are pipelined, and the interpreter cannot take their bounds from tensors by itself.
loop_bound = (lambda value: value.handle.data.item()) if triton.knobs.runtime.interpret else _as_it_is
