"""A library's kernel for an op, and the choice between it and ours for each call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Condition = Callable[..., bool]  # of an op's arguments; it reads shapes, never values on the device


def always(*_args: object) -> bool:
    return True


@dataclass(frozen=True)
class LibraryKernel:
    run: Callable[..., Any]  # has the op's signature
    supports: Condition = always
    fastest: Condition | None = None  # which calls it measured faster than ours, if any.
    # Compiles it, so that no request waits for that. It is told whether it gets every call, or only the fastest.
    warm_up: Callable[[bool], object] | None = None


@dataclass(frozen=True)
class LibraryOp:
    library: str
    kernel: LibraryKernel
    wanted: Condition
    fallback: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return (self.kernel.run if self.wanted(*args) and self.kernel.supports(*args) else self.fallback)(*args)
