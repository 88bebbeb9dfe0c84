"""The C code that serves a GPU's streams: building it, and running it when a stream asks."""

import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgl_kernel_ext.host.driver import HostAccessError

SOURCES = sorted(Path(__file__).parent.glob("*.c"))


class _Poller(ctypes.Structure):
    _fields_ = [
        ("serve", ctypes.c_void_p),
        ("subject", ctypes.c_void_p),
        ("flag", ctypes.c_void_p),
        ("stopping", ctypes.c_int64),
        ("thread", ctypes.c_ulong),
    ]


@functools.cache
def extension() -> ctypes.CDLL:
    """Built with the C compiler that Triton needs too. That takes a fraction of a second, so nothing is kept."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = f"{folder}/host.so"
            command = [*compiler, "-O2", "-shared", "-fPIC", "-pthread", *map(str, SOURCES), "-o", built]
            subprocess.run(command, capture_output=True, text=True, check=True)
            return ctypes.CDLL(built)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise HostAccessError(f"its reader cannot be built; set CC to a C compiler ({cause})") from None


def check_started(error: int) -> None:
    if error:
        raise HostAccessError(f"no thread can be started ({os.strerror(error)})")


def poll(flag: Tensor, serve: Any, subject: ctypes.Structure, in_use: object) -> Callable[[], None]:
    """Start a thread that calls `serve(subject, flag)` whenever the int32 `flag` is set, and then clears it.

    Returns what stops it, which keeps `in_use` alive.
    """
    library = extension()
    poller = _Poller(ctypes.cast(serve, ctypes.c_void_p), ctypes.addressof(subject), flag.data_ptr())
    check_started(library.start_poller(ctypes.byref(poller)))

    def stop(_in_use: object = (flag, subject, in_use)) -> None:
        library.stop_poller(ctypes.byref(poller))

    return stop


def stop_when_idle(stop: Callable[[], None]) -> None:
    """A request that is still queued would wait for ever."""
    with contextlib.suppress(RuntimeError):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
    stop()
