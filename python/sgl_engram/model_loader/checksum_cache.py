"""The checksums of a file's tensors, remembered on disk for as long as the file stays unchanged."""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from sgl_engram.configs.errors import StartupError
from sgl_engram.layers.mapped_files import FileStamp
from sgl_kernel_ext.hopper.build import cache_folder

logger = logging.getLogger(__name__)

_SETTLED_NS = 2 * 10**9  # a file system's clock moves in ticks, so a younger file could change and keep its times
_KEPT_ENTRIES = 512  # the newest, of about 50 bytes for each tensor of a file
_F_GET_SEALS = 1034  # which not every build of Python names


class _Entry(msgspec.Struct):
    version: str
    checksums: dict[str, int]


class ChecksumCache:
    """A write moves a file's ctime, which no program can set back. `variant` is whatever else checksums depend on."""

    def __init__(self, file: Path, stamp: FileStamp, variant: object) -> None:
        self._file, self._stamp, self._opened_ns = file, stamp, time.time_ns()
        key = hashlib.sha256(repr((file.resolve(), variant)).encode(errors="backslashreplace")).hexdigest()[:32]
        self._path, self._status = cache_folder().with_name("checksums") / key, self._stat()
        self.known: dict[str, int] = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            entry = msgspec.msgpack.decode(self._path.read_bytes(), type=_Entry)
            self.known = entry.checksums if entry.version == _version(self._status) else {}

    def add(self, read: Callable[[], dict[str, int]]) -> None:
        lasting = self._times_tell and self._expose_mapped_writes()
        self.known |= read()
        if not lasting or _version(self._stat()) != _version(self._status):
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as draft:
                draft.write(msgspec.msgpack.encode(_Entry(_version(self._status), self.known)))
            Path(draft.name).replace(self._path)
            _drop_oldest(self._path.parent)
        except OSError as error:
            logger.warning("The next start will read %s again: %s. XDG_CACHE_HOME moves the cache.", self._file, error)

    @property
    def _times_tell(self) -> bool:
        """Whether any change shows in them. Whole seconds are made up, as in a squashfs image or a mounted bucket."""
        changed_ns = self._status.st_ctime_ns
        return self._opened_ns - changed_ns >= _SETTLED_NS and changed_ns % 10**9 != 0

    def _expose_mapped_writes(self) -> bool:
        """Whether the next write through a mapping will move the times. Only one to a page that is on disk does."""
        with contextlib.suppress(OSError), self._file.open("rb", buffering=0) as stream:
            os.fdatasync(stream)
            return not _is_in_memory(stream.fileno())
        return False

    def _stat(self) -> os.stat_result:
        try:
            status = self._file.stat()
        except OSError as error:
            raise StartupError(f"cannot read {self._file}: {error.strerror}") from None
        if FileStamp.of(status) != self._stamp:
            raise StartupError(f"{self._file} was changed while it was read")
        return status


def _is_in_memory(descriptor: int) -> bool:
    """As in /dev/shm. Only such files have seals."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, _F_GET_SEALS)
        return True
    return False


def _drop_oldest(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another rank is doing the same
        for path in sorted(folder.iterdir(), key=os.path.getmtime)[:-_KEPT_ENTRIES]:
            path.unlink()


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
