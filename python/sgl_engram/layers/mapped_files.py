"""Tensors that are served from the checkpoint's own files, which must not change meanwhile."""

import contextlib
import mmap
import os
import weakref
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sgl_engram.configs.errors import StartupError


class FileStamp(NamedTuple):
    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns)


class ServedFile:
    """It stays open, so deleting it, or renaming another over it, does no harm."""

    def __init__(self, path: Path, stamp: FileStamp) -> None:
        self.path, self.stamp = path, stamp
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        # A write through a mapping moves the file's times only if its page is clean, so leave none dirty.
        with contextlib.suppress(OSError):  # some read-only file systems cannot sync
            os.fdatasync(self.descriptor)
        self._status = os.fstat(self.descriptor)
        self._metadata = self._read_metadata(self._status)
        self.check()
        self.mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        self.mapping.madvise(mmap.MADV_RANDOM)  # or each row would bring megabytes of its neighbours
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def check(self) -> None:
        """Raises unless all that has been read so far is of the original file. Writes change its times first."""
        try:
            status = os.fstat(self.descriptor)
        except OSError as error:
            raise self.unreadable(error) from None
        if FileStamp.of(status) != self.stamp:
            raise self.changed()
        if status.st_ctime_ns != self._status.st_ctime_ns:  # `cp -p` can restore the other time, but not this one
            metadata = self._read_metadata(status)
            if metadata == self._metadata:
                raise self.changed()
            self._status, self._metadata = status, metadata

    def _read_metadata(self, status: os.stat_result) -> tuple[int, ...]:
        """What else moves the time of the last status change: links, permissions, and the file's name."""
        has_its_name = self.path.exists() and os.path.samestat(self.path.stat(), status)
        return status.st_nlink, status.st_mode, status.st_uid, status.st_gid, has_its_name

    def changed(self) -> StartupError:
        return StartupError(
            f"{self.path} was changed while it was being served. Write new weights to a new folder, and load them "
            "with /update_weights_from_disk."
        )

    def unreadable(self, error: OSError) -> StartupError:
        return StartupError(f"cannot read {self.path}, which is being served: {error.strerror}")


class MappedMatrix(NamedTuple):
    file: ServedFile
    offset: int
    rows: int
    row_bytes: int

    @property
    def array(self) -> NDArray[np.uint8]:
        """Reading this raises SIGBUS if the file has shrunk, so only code that catches the signal may."""
        return np.ndarray((self.rows, self.row_bytes), np.uint8, self.file.mapping, self.offset)

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """By system calls, which report what the mapping would signal."""
        file, width = self.file, self.row_bytes
        try:
            data = b"".join(os.pread(file.descriptor, width, self.offset + row * width) for row in rows.tolist())
        except OSError as error:
            raise file.unreadable(error) from None
        if len(data) < len(rows) * width:
            raise file.changed()
        return np.frombuffer(data, np.uint8).reshape(len(rows), width)
