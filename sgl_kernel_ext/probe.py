"""One small kernel for each compiler, to find in seconds what would otherwise fail after the weights have loaded."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch
import triton
import triton.language as tl

from sgl_kernel_ext.hopper.build import KernelError
from sgl_kernel_ext.hopper.launch import Library

CUDA_PROBE = Library("probe.cu")


@triton.jit
def _increment(value: tl.tensor) -> None:
    tl.store(value, tl.load(value) + 1)


def probe_triton(device: torch.device) -> None:
    try:
        _increment[(1,)](value := torch.zeros(1, dtype=torch.int32, device=device))
        _check_result(value)
    except Exception as error:  # from Triton's compiler, from the C compiler that it calls, or from the driver
        raise KernelError(f"Triton cannot run a kernel: {_missing_tool() or error!s}") from error


def probe_cuda(device: torch.device) -> None:
    library = CUDA_PROBE.build()
    try:
        CUDA_PROBE.launch("probe", value=(value := torch.zeros(1, dtype=torch.int32, device=device)))
        _check_result(value)
    except (RuntimeError, OSError) as error:
        raise KernelError(f"{library} does not run: {error}. The driver may be too old for that nvcc.") from error


def _check_result(value: torch.Tensor) -> None:
    if value.item() != 1:
        raise KernelError("a kernel gave a wrong result")


def _missing_tool() -> str | None:
    """Triton builds a Python extension for each kernel, and its own error only quotes the command."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "it needs a C compiler. Install gcc, or name one in CC."
    if not (header := Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")).exists():
        return f"it needs {header}. Install Python's headers, such as the package python3-dev."
    return None
