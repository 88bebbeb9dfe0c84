"""Finding the optional libraries, and putting their kernels in front of ours."""

import importlib
import importlib.util
import logging
from dataclasses import dataclass

import torch

from sgl_kernel_ext.libraries.dispatch import LibraryKernel, LibraryOp, always
from sgl_kernel_ext.ops import Kernels, Shapes

logger = logging.getLogger(__name__)


class LibraryError(RuntimeError):
    """A library that was asked for by name cannot be used."""


@dataclass(frozen=True)
class Provider:
    name: str  # as `--kernels` and the extra call it
    package: str
    remedy: str

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def kernels(self, shapes: Shapes, device: torch.device) -> dict[str, LibraryKernel]:
        module = importlib.import_module(f"sgl_kernel_ext.libraries.on_{self.package}")
        return dict(module.kernels(shapes, device))


# Where both beat our kernel, the later one is the faster.
LIBRARIES = {
    library.name: library
    for library in (
        Provider("sgl-kernel", "sgl_kernel", "Each release of sglang-kernel suits one torch: 0.4.4 is for 2.11."),
        Provider("flashinfer", "flashinfer", "It needs nvcc, ninja and a CUDA build of torch."),
    )
}


def with_fastest(ours: Kernels, shapes: Shapes, device: torch.device) -> Kernels:
    """Installed libraries take the calls that they measured fastest on. One that does not work costs a warning."""
    for library in LIBRARIES.values():
        if library.installed:
            try:
                ours = _merged(library, ours, shapes, device, forced=False)
            except LibraryError as error:
                logger.warning("%s Our own kernels stand in.", error)
    return ours


def with_library(name: str, ours: Kernels, shapes: Shapes, device: torch.device) -> Kernels:
    """The library takes every call that it can serve."""
    if not LIBRARIES[name].installed:
        raise LibraryError(f"{name} is not installed. Install the extra: pip install '.[{name}]'")
    return _merged(LIBRARIES[name], ours, shapes, device, forced=True)


def _merged(library: Provider, ours: Kernels, shapes: Shapes, device: torch.device, forced: bool) -> Kernels:
    merged = dict(ours)
    try:
        for op, kernel in library.kernels(shapes, device).items():
            if wanted := always if forced else kernel.fastest:
                merged[op] = LibraryOp(library.name, kernel, wanted, ours[op])
                if kernel.warm_up:
                    kernel.warm_up(forced)
    except Exception as error:  # a foreign build fails in many ways: ImportError, OSError, RuntimeError...
        logger.debug("%s failed.", library.name, exc_info=True)
        raise LibraryError(
            f"{library.name} is installed, but does not work with torch {torch.__version__} here ({_cause(error)}). "
            f"{library.remedy}"
        ) from error
    return merged


def _cause(error: Exception) -> str:
    """The most telling line of what may be a page of text."""
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if "error:" in line.lower()), lines[0])[:300]
