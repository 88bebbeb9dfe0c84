"""An inference server for DeepSeek-V4.1-Flash and its Engram n-gram memory."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sgl_engram.entrypoints.engine import Engine

__all__ = ["Engine", "__version__"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # Importing any part of the package runs this file, and most parts have no use for the front process's libraries.
    if name == "Engine":
        return importlib.import_module("sgl_engram.entrypoints.engine").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
