"""Checked launches: a launcher takes one struct, whose declaration in the CUDA source says what each field must be."""

import ctypes
import functools
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sgl_kernel_ext import pdl
from sgl_kernel_ext.hopper.build import SOURCES, KernelError, build

Argument = Tensor | float | None

_DTYPES = {
    "bf16": torch.bfloat16,
    "float": torch.float32,
    "uint8_t": torch.uint8,
    "int": torch.int32,
    "int64_t": torch.int64,
    "bool": torch.bool,
    "void": None,
}
_SCALAR_FORMATS = {"int64_t": "q", "float": "f"}
_TENSOR_TYPE = re.compile(r"(Optional<)?(Unaligned|Strided|Contiguous)<(?:const )?(\w+), (\d)>>?")


@dataclass(frozen=True)
class _TensorField:
    """One of the tensor types of csrc/launch.cuh."""

    optional: bool
    layout: str
    dtype: torch.dtype | None
    rank: int

    def values(self, tensor: Argument) -> tuple[int, ...] | None:
        """Its address, sizes and strides, or None if it is not of this type."""
        if tensor is None and self.optional:
            return (0,) * (1 + 2 * self.rank)
        if not isinstance(tensor, Tensor) or tensor.ndim != self.rank or self.dtype not in (None, tensor.dtype):
            return None
        address, sizes, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
        fits = self.layout == "Unaligned" or address % 16 == 0
        if self.layout == "Contiguous":
            fits &= tensor.is_contiguous()
        else:
            fits &= strides[-1] == 1 or sizes[-1] <= 1
        if self.layout == "Strided":
            fits &= all(
                n <= 1 or step * tensor.itemsize % 16 == 0 for n, step in zip(sizes, strides[:-1], strict=False)
            )
        return (address, *sizes, *strides) if fits else None


class Signature:
    """The struct of the launcher `name`, read from its source."""

    def __init__(self, source: str, name: str) -> None:
        self._name = name
        body = (SOURCES / source).read_text().split(f"struct {name.title().replace('_', '')}Args {{")[1].split("};")[0]
        self._types = {field: kind for kind, field in re.findall(r"^ *(\w.*?) (\w+);", body, re.MULTILINE)}
        self._tensors: dict[str, _TensorField] = {}
        layout = ""
        for field, kind in self._types.items():
            if found := _TENSOR_TYPE.fullmatch(kind):
                self._tensors[field] = _TensorField(bool(found[1]), found[2], _DTYPES[found[3]], int(found[4]))
            layout += f"P{2 * int(found[4])}q" if found else _SCALAR_FORMATS[kind]
        self._struct = struct.Struct(f"{layout}0q")

    def pack(self, arguments: dict[str, Argument]) -> bytes:
        if arguments.keys() != self._types.keys():
            raise KernelError(f"{self._name} takes {', '.join(self._types)}, not {', '.join(arguments)}")
        values: list[Argument] = []
        for field, kind in self._types.items():
            given = arguments[field]
            if field in self._tensors:
                packed: tuple[Argument, ...] | None = self._tensors[field].values(given)
            else:
                packed = (given,) if isinstance(given, int if kind == "int64_t" else int | float) else None
            if packed is None:
                raise KernelError(f"{self._name}: {field} must be {kind}, not {_describe(given)}")
            values += packed
        return self._struct.pack(*values)


def _describe(given: Argument) -> str:
    if not isinstance(given, Tensor):
        return repr(given)
    return f"{given.dtype} {list(given.shape)} with strides {list(given.stride())} at {given.data_ptr():#x}"


@dataclass(frozen=True)
class Library:
    """A CUDA source with its macros. It is compiled and loaded by its first launch."""

    source: str
    defines: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, source: str, **defines: int) -> "Library":
        return cls(source, tuple(sorted(defines.items())))

    def build(self) -> Path:
        return build(self.source, **dict(self.defines))

    def launch(self, name: str, /, **arguments: Argument) -> None:
        """Run a launcher on the current stream."""
        packed = _signature(self.source, name).pack(arguments)
        for field, given in arguments.items():
            if isinstance(given, Tensor) and not given.is_cuda:
                raise KernelError(f"{name}: {field} must be on the GPU")
        handle, pdl_enabled = _load(self)
        pdl_enabled.value = pdl.enabled
        if status := getattr(handle, name)(packed, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
            raise KernelError(f"{name} failed to launch with CUDA error {status}")


_signature = functools.cache(Signature)


@functools.cache
def _load(library: Library) -> tuple[ctypes.CDLL, ctypes.c_bool]:
    handle = ctypes.CDLL(str(library.build()))
    return handle, ctypes.c_bool.in_dll(handle, "pdl_enabled")
