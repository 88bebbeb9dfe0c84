"""The services of NVIDIA's driver that torch does not offer. Unlike the runtime's, their failures do not linger."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MAP_TO_DEVICE = 2
_WAIT_UNTIL_EQUAL = 1
_pinned: list[NDArray[np.uint8]] = []  # a graph may read them at any time, so they live as long as the process


class HostAccessError(RuntimeError):
    """This machine lacks something that a way of reading host memory needs."""


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise HostAccessError(f"NVIDIA's driver cannot be loaded ({error})") from None


def _call(function: str, *args: Any) -> None:
    if status := getattr(_driver(), function)(*args):
        name = ctypes.c_char_p(b"an unknown error")
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise HostAccessError(f"{function} gave {(name.value or b'').decode()}")


class _DeviceArray:
    def __init__(self, address: int, shape: tuple[int, ...]) -> None:
        self.__cuda_array_interface__ = {"data": (address, False), "shape": shape, "typestr": "|u1", "version": 2}


def pin(memory: NDArray[np.uint8]) -> Tensor:
    """Page-lock contiguous memory where it is, and return the same bytes as a tensor of the current GPU."""
    torch.cuda.synchronize()  # makes the device's context current
    start, address = ctypes.c_void_p(memory.ctypes.data), ctypes.c_uint64()
    _call("cuMemHostRegister_v2", start, ctypes.c_size_t(memory.nbytes), _MAP_TO_DEVICE)
    _pinned.append(memory)
    _call("cuMemHostGetDevicePointer_v2", ctypes.byref(address), start, 0)
    return torch.as_tensor(_DeviceArray(address.value, memory.shape), device=torch.cuda.current_device())


def queue_host_function(function: Any, argument: ctypes.Structure) -> None:
    """Have the current stream call a C function. `argument` must outlive the call, and any graph that captures it."""
    _call("cuLaunchHostFunc", _stream(), function, ctypes.byref(argument))


def queue_handshake(flag: Tensor, value: int) -> None:
    """Have the current stream write to a pinned int32, then wait until the host has made it 0."""
    _call("cuStreamWriteValue32_v2", _stream(), ctypes.c_uint64(flag.data_ptr()), value, 0)
    queue_wait_for_zero(flag)


def queue_wait_for_zero(counter: Tensor) -> None:
    """Have the current stream wait until a pinned int32 is 0."""
    _call("cuStreamWaitValue32_v2", _stream(), ctypes.c_uint64(counter.data_ptr()), 0, _WAIT_UNTIL_EQUAL)


def _stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
