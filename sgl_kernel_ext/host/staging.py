"""Staging rows of a table in pageable host memory or a mapped file to the GPU, with no Python on the path."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_kernel_ext.host import native
from sgl_kernel_ext.host.driver import queue_host_function, queue_wait_for_zero, queue_write
from sgl_kernel_ext.streams import SideStreams

BUFFER_BYTES = 64 << 20  # holds the rows of 8k tokens; a power of two, since the pinned allocator rounds up to one

# A table's members, each as its fields, uint8 [rows, bytes]. Of n members, id r is row r // n of member r % n.
Members = Sequence[Sequence[NDArray[np.uint8]]]


class _Field(ctypes.Structure):
    _fields_ = [("first", ctypes.c_void_p), ("pitch", ctypes.c_int64), ("width", ctypes.c_int64)]


class _Table(ctypes.Structure):
    _fields_ = [
        ("fields", ctypes.POINTER(_Field)),
        ("members", ctypes.c_int64),
        ("fields_per_row", ctypes.c_int64),
        ("row_bytes", ctypes.c_int64),
        ("ids", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("missing", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("failed", ctypes.c_int64),
    ]


class _Job(ctypes.Structure):
    _fields_ = [("table", ctypes.POINTER(_Table)), ("count", ctypes.c_int64)]


class HostGather:
    """Native threads that copy the rows named in `ids` to `out`, each as its fields side by side.

    `function` returns once the first `part_rows` are there. `missing` then counts down what each later part lacks.
    """

    def __init__(self, members: Members, threads: int, pinned: bool) -> None:
        extension = native.extension()
        self.function, self.part_rows = extension.gather_rows, ctypes.c_int64.in_dll(extension, "part_rows").value
        row_bytes = sum(field.shape[1] for field in members[0])
        self.ids = torch.zeros(BUFFER_BYTES // row_bytes, dtype=torch.int64, pin_memory=pinned)
        self.out = torch.empty(len(self.ids), row_bytes, dtype=torch.uint8, pin_memory=pinned)
        self.missing = torch.zeros(-(-len(self.ids) // self.part_rows), dtype=torch.int32, pin_memory=pinned)
        buffers = (self.ids.data_ptr(), self.out.data_ptr(), self.missing.data_ptr())
        self._table = _Table(None, len(members), len(members[0]), row_bytes, *buffers)
        self._jobs: dict[int, _Job] = {}
        self.repoint(members)
        native.check_started(extension.start_pool(ctypes.byref(self._table), threads))
        # Not at exit, when a lookup may still be queued.
        weakref.finalize(self, extension.stop_pool, ctypes.byref(self._table)).atexit = False

    @property
    def failed(self) -> bool:
        """Whether any row so far lay in a mapped file that could not be read."""
        return bool(self._table.failed)

    def repoint(self, members: Members) -> None:
        """They must have the shapes of the first ones."""
        self._sources = [field for fields in members for field in fields]
        fields = [_Field(source.ctypes.data, source.strides[0], source.shape[1]) for source in self._sources]
        self._table.fields = (_Field * len(fields))(*fields)

    def job(self, count: int) -> ctypes.Structure:
        """The argument with which `function` gathers the first `count` ids. It lives as long as this object."""
        return self._jobs.setdefault(count, _Job(ctypes.pointer(self._table), count))

    def poll(self, flag: Tensor) -> Callable[[], None]:
        """Start a thread that runs a job of as many ids as int32 `flag` says, then clears it. Returns what stops it."""
        return native.poll(flag, native.extension().gather_first, self._table, self)


@functools.cache
def _copy_stream(_device: int) -> SideStreams:
    """One for all tables. They are asked in the order in which they are needed, and would only slow each other."""
    return SideStreams(1)


class RowStager:
    """It uses copy engines and host threads only, so it does not slow the kernels beside it. It can be captured."""

    def __init__(self, members: Members, cores: int, polling: bool) -> None:
        """The driver takes about 0.25 ms to call the host. `polling` saves that, and keeps a core busy while in use."""
        self._gather, self._stream = HostGather(members, cores, pinned=True), _copy_stream(torch.cuda.current_device())
        self._flag = torch.zeros(1, dtype=torch.int32, pin_memory=True) if polling else None
        if self._flag is not None:
            weakref.finalize(self, native.stop_when_idle, self._gather.poll(self._flag))
        # These fail now if they ever will. The gather comes last, since it must not be left queued when this is freed.
        queue_wait_for_zero(self._gather.missing[0])
        self._queue_gather(1)
        torch.cuda.synchronize()

    def start(self, ids: Tensor) -> Callable[[], Tensor]:
        """ids int64 [count], on the GPU. The function returned must be called, and gives uint8 [count, row bytes]."""
        gather = self._gather
        staged = ids.new_empty(len(ids), gather.out.shape[1], dtype=torch.uint8)

        def stage() -> Tensor:
            for wanted, rows in zip(ids.split(len(gather.ids)), staged.split(len(gather.ids)), strict=True):
                gather.ids[: len(wanted)].copy_(wanted, non_blocking=True)
                self._queue_gather(len(wanted))
                self._queue_copies(rows)
            return staged

        return self._stream.fork(stage)

    @property
    def failed(self) -> bool:
        return self._gather.failed

    def repoint(self, members: Members) -> None:
        self._gather.repoint(members)

    def _queue_gather(self, count: int) -> None:
        if self._flag is None:
            queue_host_function(self._gather.function, self._gather.job(count))
        else:
            queue_write(self._flag, count)
            queue_wait_for_zero(self._flag)

    def _queue_copies(self, rows: Tensor) -> None:
        gather = self._gather
        for index, part in enumerate(rows.split(gather.part_rows)):
            if index:
                queue_wait_for_zero(gather.missing[index])
            part.copy_(gather.out.narrow(0, index * gather.part_rows, len(part)), non_blocking=True)
