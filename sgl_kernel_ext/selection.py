"""Choosing an implementation for each op, once."""

import importlib.util
import logging
from typing import Literal

import torch

from sgl_kernel_ext.hopper.build import KernelError, find_nvcc
from sgl_kernel_ext.libraries.dispatch import LibraryOp
from sgl_kernel_ext.libraries.loading import LIBRARIES, LibraryError, with_fastest, with_library
from sgl_kernel_ext.ops import Kernels, Ops, Shapes

logger = logging.getLogger(__name__)

Choice = Literal["auto", "flashinfer", "sgl-kernel", "builtin", "portable", "reference"]


def select_ops(choice: Choice, device: torch.device, dtype: torch.dtype, shapes: Shapes) -> Ops:
    """The fastest ops that `choice` allows. Kernels round as the published model does, so float32 has none."""
    has_kernels = device.type != "cpu" and dtype != torch.float32
    if choice in LIBRARIES and not (has_kernels and torch.version.hip is None):
        raise LibraryError(f"--kernels {choice} needs an NVIDIA GPU and a dtype other than float32.")
    if choice == "reference" or not has_kernels:
        return Ops()
    if choice not in LIBRARIES and importlib.util.find_spec("triton") is None:
        logger.warning("Triton is not installed, so every op runs its slow torch reference.")
        return Ops()
    from sgl_kernel_ext import table

    hopper = table.hopper_kernels(shapes) if choice != "portable" and _can_run_hopper(device, shapes) else {}
    kernels: Kernels = {**table.portable_kernels(shapes), **(hopper or table.PORTABLE_CHAINS)}
    if choice in LIBRARIES:
        kernels = with_library(choice, kernels, shapes, device)
    elif choice == "auto" and torch.version.hip is None:
        kernels = with_fastest(kernels, shapes, device)
    providers = dict.fromkeys(table.PORTABLE, "portable") | dict.fromkeys(hopper, "hopper")
    return Ops(kernels, providers | {name: op.library for name, op in kernels.items() if isinstance(op, LibraryOp)})


def is_hopper(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)


def _can_run_hopper(device: torch.device, shapes: Shapes) -> bool:
    from sgl_kernel_ext import table

    if not is_hopper(device):
        logger.info("%s is not a Hopper GPU, so it gets the portable kernels.", torch.cuda.get_device_name(device))
        return False
    if find_nvcc() is None:
        try:
            for library in table.hopper_libraries(shapes):
                library.build()  # only looks in the cache
        except KernelError as error:
            logger.warning("The slower portable kernels are used. %s", error)
            return False
    return True
