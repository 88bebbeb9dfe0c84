"""Finding nvcc, and compiling a CUDA source into a cached library."""

import contextlib
import fcntl
import functools
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

SOURCES = Path(__file__).with_name("csrc")
MIN_NVCC = (12, 5)
_FLAGS = ("-O3", "-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC", "-Xlinker=-s")
_GET_NVCC = "Install sgl-engram[gpu], which brings one, or set CUDA_HOME."


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched."""


class Nvcc(NamedTuple):
    path: Path
    version: tuple[int, ...]  # major and minor; empty if it does not run

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))


def find_nvcc() -> Nvcc | None:
    """The first that is new enough of CUDA_HOME's, the `gpu` extra's, PATH's and /usr/local/cuda's.

    One of torch's CUDA generation is preferred, since the driver is known to run that.
    """
    folders = [f"{home}/bin"] if (home := os.environ.get("CUDA_HOME")) else []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        folders.append(str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin")))
    paths = [shutil.which("nvcc", path=folder) for folder in (*folders, None, "/usr/local/cuda/bin")]
    generation = (int(torch.version.cuda.partition(".")[0]),) if torch.version.cuda else ()
    found = map(_identify, filter(None, paths))
    return min(found, key=lambda nvcc: (nvcc.version < MIN_NVCC, nvcc.version[:1] != generation), default=None)


@functools.cache
def _identify(path: str) -> Nvcc:
    with contextlib.suppress(OSError):
        said = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
        if release := re.search(r"release (\d+)\.(\d+)", said):
            return Nvcc(Path(path), tuple(map(int, release.groups())))
    return Nvcc(Path(path), ())


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sgl-engram" / "kernels"


def build(source: str, **defines: int) -> Path:
    """The library for `csrc/<source>` with these macros. Needs no GPU.

    Without a usable nvcc, it takes what any other has built, so that an image can ship its cache and no compiler.
    """
    flags = [*_FLAGS, *(f"-D{name}={int(value)}" for name, value in sorted(defines.items()))]
    digest = hashlib.sha256((_text_with_headers(source) + " ".join(flags)).encode()).hexdigest()[:16]
    name, nvcc = f"{Path(source).stem}-{digest}-nvcc", find_nvcc()
    if nvcc is None or nvcc.version < MIN_NVCC:
        if built := max(cache_folder().glob(f"{name}*.so"), default=None):
            return built
        state = f"{nvcc.path} is release {nvcc.release or 'unknown'}" if nvcc else "there is none"
        raise KernelError(f"The Hopper kernels need nvcc 12.5 or later, and {state}. {_GET_NVCC}")
    library = cache_folder() / f"{name}{nvcc.release}.so"
    try:
        if not library.exists():
            _compile_once(nvcc, [*flags, str(SOURCES / source)], library)
    except OSError as error:
        raise KernelError(f"Cannot build {library}: {error}. XDG_CACHE_HOME moves the cache.") from None
    return library


def _compile_once(nvcc: Nvcc, arguments: list[str], library: Path) -> None:
    """Other threads and processes that want the same library wait for this one."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch) / library.name
            # The wheels keep the CUDA runtime in lib/, where their own nvcc does not look.
            command = [str(nvcc.path), *arguments, f"-L{nvcc.path.parents[1] / 'lib'}", "-o", str(built)]
            run = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if run.returncode:
                output = (run.stdout + run.stderr).strip()[-4000:]
                raise KernelError(f"{nvcc.path}, which needs g++, could not compile {arguments[-1]}:\n{output}")
            built.replace(library)


def _text_with_headers(name: str) -> str:
    text = (SOURCES / name).read_text()
    headers = [line.split('"')[1] for line in text.splitlines() if line.startswith('#include "')]
    return "".join([text, *map(_text_with_headers, headers)])
