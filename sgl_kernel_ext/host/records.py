"""Reading records from files when a stream names them, with no Python on the path."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_kernel_ext.host import native
from sgl_kernel_ext.host.driver import queue_wait_for_zero, queue_write

CHANGED = -1  # as a file's error, beside the values of errno


class File(NamedTuple):
    descriptor: int
    size: int
    modified_ns: int


class Rectangle(NamedTuple):
    """A part of every record, in bytes."""

    rows: int
    width: int
    pitch: int  # in the file
    at: int  # in the record, where its rows are adjacent


class _Reader(ctypes.Structure):
    _fields_ = [
        ("files", ctypes.c_void_p),
        ("rectangles", ctypes.c_void_p),
        ("origins", ctypes.c_void_p),
        ("rectangle_count", ctypes.c_int64),
        ("wanted", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("record_bytes", ctypes.c_int64),
        ("round_size", ctypes.c_int64),
    ]


class RecordReader:
    """Reads in rounds, which fill the two halves of `out`, uint8 [records, bytes], in turn. It can be captured."""

    def __init__(self, rectangles: Sequence[Rectangle], out: NDArray[np.uint8], most: int, on_gpu: bool) -> None:
        """`most` is the longest list of records that will be asked for."""
        self._read_round, self._rectangles = native.extension().read_round, np.array(rectangles, np.int64)
        self._wanted, self._round_size = torch.full((most,), -1, dtype=torch.int32, pin_memory=on_gpu), len(out) // 2
        buffers = self._wanted.data_ptr(), out.ctypes.data, out.strides[0], self._round_size
        self._reader = _Reader(None, self._rectangles.ctypes.data, None, len(rectangles), *buffers)
        self._flag = torch.zeros(1, dtype=torch.int32, pin_memory=True) if on_gpu else None
        if self._flag is not None:
            queue_write(self._flag, 0)  # this fails now if it ever will
            in_use = self._rectangles, self._wanted, out
            weakref.finalize(
                self, native.stop_when_idle, native.poll(self._flag, self._read_round, self._reader, in_use)
            )

    def repoint(self, files: Sequence[File], origins: NDArray[np.int64]) -> None:
        """`origins` [records, rectangles, 2] has each one's file and offset. No read may be under way."""
        self._files, self._origins = np.array([(*file, 0) for file in files], np.int64), np.ascontiguousarray(origins)
        self._reader.files, self._reader.origins = self._files.ctypes.data, self._origins.ctypes.data

    @property
    def errors(self) -> list[int]:
        """For each file, why a read of it has failed, or 0. A round with such a read is all 0xFF."""
        errors: list[int] = self._files[:, -1].tolist()
        return errors

    def start(self, wanted: Tensor) -> Iterator[tuple[slice, slice]]:
        """Start reading int32 `wanted`, up to the first negative one. The result must be iterated to its end.

        For each round it has the stream wait, then says which of `wanted` are where in `out`, until the next is taken.
        """
        self._wanted[: len(wanted)].copy_(wanted, non_blocking=True)
        self._request(0, len(wanted))
        return self._rounds(len(wanted))

    def _rounds(self, count: int) -> Iterator[tuple[slice, slice]]:
        size = self._round_size
        for first in range(0, count, size):
            if self._flag is not None:
                queue_wait_for_zero(self._flag)
            if first + size < count:
                self._request(first + size, count)
            yield slice(first, first + size), slice(first % (2 * size), first % (2 * size) + size)

    def _request(self, first: int, count: int) -> None:
        end = min(first + self._round_size, count)
        if self._flag is None:
            self._read_round(ctypes.byref(self._reader), end)
        else:
            queue_write(self._flag, end)
