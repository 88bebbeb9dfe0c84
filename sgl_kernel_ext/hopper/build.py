"""Compile a CUDA source on first use, cache the library, and call its launchers."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

SOURCES = Path(__file__).with_name("csrc")
_FLAGS = ("-O3", "-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC", "-Xlinker=-s")


class KernelError(RuntimeError):
    """A CUDA kernel could not be compiled or launched."""


def find_nvcc() -> str | None:
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("nvcc", path=home / "bin") or shutil.which("nvcc")


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sgl-engram" / "kernels"


def _text_with_headers(name: str) -> str:
    text = (SOURCES / name).read_text()
    headers = [line.split('"')[1] for line in text.splitlines() if line.startswith('#include "')]
    return "".join([text, *map(_text_with_headers, headers)])


def build(source: str, **defines: int) -> Path:
    """The library for `csrc/<source>` with these macros. Needs no GPU."""
    flags = [*_FLAGS, *(f"-D{name}={int(value)}" for name, value in sorted(defines.items()))]
    digest = hashlib.sha256((_text_with_headers(source) + " ".join(flags)).encode()).hexdigest()[:16]
    library = _cache_folder() / f"{Path(source).stem}-{digest}.so"
    if library.exists():
        return library
    nvcc = find_nvcc()
    if nvcc is None:
        raise KernelError(f"nvcc is needed to compile {source}: put it on PATH or set CUDA_HOME")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch) / library.name
        run = subprocess.run([nvcc, *flags, SOURCES / source, "-o", built], capture_output=True, text=True, check=False)
        if run.returncode:
            raise KernelError(f"nvcc could not compile {source}:\n{run.stderr}")
        built.replace(library)  # atomic, so processes may build side by side
    return library


class Library:
    """A compiled source. Its launchers are `extern "C"`, take the stream last and return a CUDA status."""

    def __init__(self, path: Path) -> None:
        self._handle = ctypes.CDLL(str(path))

    def launch(self, name: str, *args: Tensor | float | None) -> None:
        """Tensors and None arrive as pointers, integers as int64_t and floats as float."""
        values = [
            ctypes.c_float(arg)
            if isinstance(arg, float)
            else ctypes.c_int64(arg.data_ptr() if isinstance(arg, Tensor) else arg or 0)
            for arg in args
        ]
        status = getattr(self._handle, name)(*values, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        if status:
            raise KernelError(f"{name} failed to launch with CUDA error {status}")


@functools.cache
def load(source: str, **defines: int) -> Library:
    return Library(build(source, **defines))
