"""Reading a checkpoint's tensors straight into place."""

import contextlib
import errno
import functools
import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.layers.engram.tables.pages import advise
from sgl_engram.layers.mapped_files import FileStamp, MappedMatrix, ServedFile
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader.headers import StoredTensor, read_headers
from sgl_engram.model_loader.inventory import UNPACKED_DTYPES, Inventory, list_problems

_PIECE_BYTES = 32 << 20
_READERS = 8
LOADING_BYTES = _READERS * _PIECE_BYTES  # of host memory
_SAMPLED_TENSORS, _SAMPLED_BYTES = 64, 256
_MADV_POPULATE_READ = 22  # since Linux 5.14


class Checkpoint:
    def __init__(self, folder: Path, pinned: bool, on_read: Callable[[], None] = lambda: None) -> None:
        """`pinned` staging buffers speed up copies to a GPU. `fill` calls `on_read` for each piece that it has read."""
        self._folder, self.tensors, self._pinned, self._on_read = folder, read_headers(folder), pinned, on_read
        # A new thread starts on GPU 0, where pinning memory would create a context.
        bind = functools.partial(torch.cuda.set_device, torch.cuda.current_device()) if pinned else None
        self._readers = ThreadPoolExecutor(_READERS, "checkpoint", bind)
        self._staging = threading.local()
        self._served = weakref.WeakValueDictionary[Path, ServedFile]()

    def check(self, wanted: Inventory) -> None:
        """Refuse a checkpoint that does not hold exactly the wanted tensors, besides those that the model skips."""
        problems = {name: self._problem(name, wanted) for name in {**wanted.specs, **self.tensors}}
        if listed := list_problems(problems):
            raise StartupError(f"{self._folder} does not match its config.json:{listed}")

    def fill(self, parts: Sequence[Part]) -> None:
        if any(part.destination.is_cuda for part in parts):
            torch.cuda.current_stream().synchronize()  # the memory may have been freed with work on it still queued
        reads = [self._readers.submit(self._read, *piece) for part in parts for piece in self._pieces(part)]
        for _ in as_completed(reads):
            self._on_read()
        for read in reads:  # only now, so that after a failure none is still writing
            read.result()
        for part in parts:
            part.check_values()

    def map(self, name: str) -> MappedMatrix:
        stored = self.tensors[name]
        try:
            file = self._served[stored.file] = self._served.get(stored.file) or ServedFile(stored.file, stored.stamp)
        except OSError as error:
            raise StartupError(f"cannot map tensor {name} from {stored.file}: {error.strerror}") from None
        return MappedMatrix(file, stored.offset, stored.shape[0], stored.nbytes // stored.shape[0])

    def dtype(self, name: str) -> torch.dtype:
        return UNPACKED_DTYPES.get(self.tensors[name].dtype, torch.uint8)

    def sample(self, names: Collection[str]) -> bytes:
        """The first bytes of a few of these tensors, which tell apart releases that share a config."""
        heads = []
        for name in sorted(names)[:: max(len(names) // _SAMPLED_TENSORS, 1)]:
            head = np.empty((1, min(self.tensors[name].nbytes, _SAMPLED_BYTES)), np.uint8)
            self._fetch(name, 0, head.size, head)
            heads.append(head.tobytes())
        return b"".join(heads)

    def drop_cache(self) -> None:
        for file in {stored.file for stored in self.tensors.values()}:
            with contextlib.suppress(OSError), file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _problem(self, name: str, wanted: Inventory) -> str | None:
        if (stored := self.tensors.get(name)) is None:
            return "is missing"
        return wanted.problem(name, stored.dtype, stored.shape)

    def _pieces(self, part: Part) -> Iterator[tuple[str, int, int, Tensor]]:
        """Runs of rows: their first wanted byte, the stored bytes per row, and where they go."""
        rows, size = part.destination.view(len(part.destination), -1), self.dtype(part.name).itemsize
        pitch, skipped = math.prod(part.shape[1:]) * size, sum(part.origin[1:]) * size
        count = max(1, _PIECE_BYTES // pitch)
        for index, piece in enumerate(rows.split(count)):
            yield part.name, (part.origin[0] + index * count) * pitch + skipped, pitch, piece

    def _read(self, name: str, start: int, pitch: int, destination: Tensor) -> None:
        dtype = self.dtype(name)
        as_stored = destination.is_cpu and destination.dtype == dtype
        if as_stored and destination.is_contiguous():
            self._fetch(name, start, pitch, destination.view(torch.uint8).numpy())
            return
        if not hasattr(self._staging, "buffer"):
            self._staging.buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        host = self._staging.buffer[: destination.numel() * dtype.itemsize].view(len(destination), -1)
        self._fetch(name, start, pitch, host.numpy())
        if as_stored:  # torch would start a team of threads for each reader
            np.copyto(destination.view(torch.uint8).numpy(), host.numpy())
        else:
            destination.copy_(host.view(dtype))

    def _fetch(self, name: str, start: int, pitch: int, rows: NDArray[np.uint8]) -> None:
        """Fill contiguous `rows` with the stored ones that begin `pitch` bytes apart."""
        stored = self.tensors[name]
        try:
            complete = (_read_run if rows.shape[1] == pitch else _copy_strips)(stored, start, pitch, rows)
            stamp = FileStamp.of(stored.file.stat())
        except OSError as error:
            raise StartupError(f"cannot read tensor {name} from {stored.file}: {error.strerror}") from None
        if not complete:
            raise StartupError(f"tensor {name} is truncated: {stored.file} shrank while it was read")
        if stamp != stored.stamp:
            raise StartupError(f"{stored.file} was changed while it was read")


def _read_run(stored: StoredTensor, start: int, _pitch: int, rows: NDArray[np.uint8]) -> bool:
    unfilled = rows.reshape(-1).data
    with stored.file.open("rb", buffering=0) as stream:  # a buffer would read on into other ranks' rows
        stream.seek(stored.offset + start)
        while unfilled and (count := stream.readinto(unfilled)):
            unfilled = unfilled[count:]
    return not unfilled


def _copy_strips(stored: StoredTensor, start: int, pitch: int, rows: NDArray[np.uint8]) -> bool:
    """A share of the columns is strips of a few hundred bytes, too short for a system call each.

    So they are picked out of the page cache, into which the disk puts each page once for all of a machine's ranks.
    """
    first = stored.offset + start
    end, lead = first + (len(rows) - 1) * pitch + rows.shape[1], first % mmap.ALLOCATIONGRANULARITY
    with stored.file.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size < end:
            return False
        mapping = mmap.mmap(stream.fileno(), end - first + lead, access=mmap.ACCESS_READ, offset=first - lead)
    pages = np.frombuffer(mapping, np.uint8)  # unmapped with this
    # Here a failed read is an error, where a page fault would be a signal. `mapping.madvise` would hold the GIL.
    if (error := advise(pages.ctypes.data, len(pages), _MADV_POPULATE_READ)) not in (0, errno.EINVAL):
        raise OSError(error, os.strerror(errno.EIO if error == errno.EFAULT else error))
    np.copyto(rows, np.ndarray(rows.shape, np.uint8, pages, lead, (pitch, 1)))
    return True
