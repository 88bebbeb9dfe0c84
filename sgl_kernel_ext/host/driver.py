"""CUDA driver calls that torch does not offer. Unlike the runtime API's, their errors are not sticky."""

import ctypes
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MAP_TO_DEVICE = 2  # CU_MEMHOSTREGISTER_DEVICEMAP
_WAIT_UNTIL_EQUAL = 1  # CU_STREAM_WAIT_VALUE_EQ
_pinned: list[NDArray[np.uint8]] = []  # a graph may read them at any time, so they live as long as the process


class HostAccessError(RuntimeError):
    """This machine lacks something that a way of reading host memory needs."""


def _call(function: str, *args: Any) -> list[Any]:
    try:
        from cuda.bindings import driver  # comes with torch's CUDA builds only
    except ImportError:
        raise HostAccessError("cuda-bindings is not installed") from None
    status, *results = getattr(driver, function)(*args)
    if status:
        raise HostAccessError(f"{function} gave {status.name}")
    return list(results)


class _DeviceArray:
    def __init__(self, address: int, shape: tuple[int, ...]) -> None:
        self.__cuda_array_interface__ = {"data": (address, False), "shape": shape, "typestr": "|u1", "version": 2}


def pin(memory: NDArray[np.uint8]) -> Tensor:
    """Page-lock contiguous memory where it is, and return the same bytes as a tensor of the current GPU."""
    torch.cuda.synchronize()  # makes the device's context current
    _call("cuMemHostRegister", memory.ctypes.data, memory.nbytes, _MAP_TO_DEVICE)
    _pinned.append(memory)
    (address,) = _call("cuMemHostGetDevicePointer", memory.ctypes.data, 0)
    return torch.as_tensor(_DeviceArray(int(address), memory.shape), device=torch.cuda.current_device())


def queue_host_function(function: Any, argument: ctypes.Structure) -> None:
    """Have the current stream call a C function. `argument` must outlive the call, and any graph that captures it."""
    # The binding's own wrapper takes the GIL, and frees its state after one call, so a graph could not replay it.
    address, _ = _call("cuGetProcAddress", b"cuLaunchHostFunc", 12000, 0)
    launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(address)
    if status := launch(_stream(), function, ctypes.byref(argument)):
        raise HostAccessError(f"cuLaunchHostFunc gave error {status}")


def queue_write(flag: Tensor, value: int) -> None:
    """Have the current stream write to a pinned int32."""
    _call("cuStreamWriteValue32", _stream(), flag.data_ptr(), value, 0)


def queue_wait_for_zero(counter: Tensor) -> None:
    """Have the current stream wait until a pinned int32 is 0."""
    _call("cuStreamWaitValue32", _stream(), counter.data_ptr(), 0, _WAIT_UNTIL_EQUAL)


def _stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)
