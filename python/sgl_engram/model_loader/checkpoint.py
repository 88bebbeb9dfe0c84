"""Reading a checkpoint's tensors straight into place."""

import contextlib
import math
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader.headers import read_headers

_PIECE_BYTES = 32 << 20
_READERS = 8
LOADING_BYTES = _READERS * _PIECE_BYTES  # of host memory
_SHOWN_PROBLEMS = 8
_SAMPLED_TENSORS, _SAMPLED_BYTES = 64, 256

_PACKED_DTYPES = {
    "fp8 codes": ("F8_E4M3",),
    "fp8 scales": ("F8_E8M0",),
    "fp4 codes": ("I8", "U8"),
    "fp4 scales": ("F8_E8M0",),
    "table codes": ("F8_E4M3",),
    "table scales": ("F8_E8M0",),
}
_PLAIN_DTYPES = {torch.bfloat16: ("BF16",), torch.float32: ("F32",)}


class Checkpoint:
    def __init__(self, folder: Path, pinned: bool) -> None:
        """`pinned` buffers speed up the way to a GPU."""
        self._folder, self._tensors, self._pinned = folder, read_headers(folder), pinned
        self._readers = ThreadPoolExecutor(_READERS, "checkpoint")
        self._staging = threading.local()

    def check(self, wanted: Sequence[Part], unused_prefixes: tuple[str, ...]) -> None:
        """Refuse a checkpoint that does not hold exactly the wanted tensors, besides the knowingly unused."""
        names = {part.name for part in wanted}
        problems = [f"tensor {part.name} {problem}" for part in wanted if (problem := self._problem(part))]
        extra = (name for name in self._tensors if name not in names and not name.startswith(unused_prefixes))
        problems += [f"tensor {name} is not part of the model" for name in extra]
        if problems:
            more = [f"and {len(problems) - _SHOWN_PROBLEMS} more"] if len(problems) > _SHOWN_PROBLEMS else []
            listed = "\n  ".join(problems[:_SHOWN_PROBLEMS] + more)
            raise StartupError(f"{self._folder} does not match its config.json:\n  {listed}")

    def fill(self, parts: Sequence[Part]) -> None:
        if parts[0].destination.is_cuda:  # the memory may have been freed with work on it still queued
            torch.cuda.current_stream().synchronize()
        for read in [self._readers.submit(self._read, *piece) for part in parts for piece in self._pieces(part)]:
            read.result()

    def map(self, name: str) -> NDArray[np.uint8]:
        stored = self._tensors[name]
        try:
            with stored.file.open("rb") as stream:
                mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise StartupError(f"cannot map tensor {name} from {stored.file}: {error.strerror}") from None
        mapping.madvise(mmap.MADV_RANDOM)  # or each row would bring megabytes of its neighbours
        return np.frombuffer(mapping, np.uint8, stored.nbytes, stored.offset).reshape(stored.shape)

    def sample(self, names: Sequence[str]) -> bytes:
        """The first bytes of a few of these tensors, which tell apart releases that share a config."""
        heads = []
        for name in sorted(names)[:: max(len(names) // _SAMPLED_TENSORS, 1)]:
            head = torch.empty(1, min(self._tensors[name].nbytes, _SAMPLED_BYTES), dtype=torch.uint8, device="cpu")
            self._read(name, 0, head.numel(), 0, head)
            heads.append(head.numpy().tobytes())
        return b"".join(heads)

    def drop_cache(self) -> None:
        for file in {stored.file for stored in self._tensors.values()}:
            with contextlib.suppress(OSError), file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _problem(self, part: Part) -> str | None:
        stored, destination = self._tensors.get(part.name), part.destination
        dtypes = _PACKED_DTYPES.get(part.role) or _PLAIN_DTYPES[destination.dtype]
        if stored is None:
            return "is missing"
        if stored.dtype not in dtypes or stored.shape != part.shape:
            return f"is {stored.dtype} {list(stored.shape)}, not {dtypes[0]} {list(part.shape)}"
        if stored.nbytes != (nbytes := math.prod(part.shape) * destination.element_size()):
            return f"has {stored.nbytes} bytes, not {nbytes}"
        return None

    def _pieces(self, part: Part) -> Iterator[tuple[str, int, int, int, Tensor]]:
        """Runs of rows: their first stored byte, the stored bytes per row, the first wanted of those, and where to."""
        rows = part.destination.view(len(part.destination), -1).view(torch.uint8)
        size = part.destination.element_size()
        pitch, skipped = math.prod(part.shape[1:]) * size, sum(part.origin[1:]) * size
        count = max(1, _PIECE_BYTES // pitch)
        for index, piece in enumerate(rows.split(count)):
            yield part.name, (part.origin[0] + index * count) * pitch, pitch, skipped, piece

    def _read(self, name: str, start: int, pitch: int, skipped: int, destination: Tensor) -> None:
        stored, (rows, width) = self._tensors[name], destination.shape
        host = destination
        if not destination.is_cpu or width < pitch or not destination.is_contiguous():
            if not hasattr(self._staging, "buffer"):
                self._staging.buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=self._pinned)
            host = self._staging.buffer[: rows * pitch].view(rows, pitch)
        try:
            with stored.file.open("rb") as stream:
                stream.seek(stored.offset + start)
                count = stream.readinto(host.view(-1).numpy().data)
        except OSError as error:
            raise StartupError(f"cannot read tensor {name} from {stored.file}: {error.strerror}") from None
        if count != host.numel():
            raise StartupError(f"tensor {name} is truncated: {stored.file} shrank while it was read")
        if host is not destination and destination.is_cpu:  # torch would start a team of threads for each reader
            np.copyto(destination.numpy(), host[:, skipped : skipped + width].numpy())
        elif host is not destination:
            destination.copy_(host[:, skipped : skipped + width])
