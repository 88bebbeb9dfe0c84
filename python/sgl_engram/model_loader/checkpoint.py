"""Reading a checkpoint's tensors straight into place."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader.headers import read_headers

_PIECE_BYTES = 32 << 20
_READERS = 8
_SHOWN_PROBLEMS = 8

_PACKED_DTYPES = {
    "fp8 codes": ("F8_E4M3",),
    "fp8 scales": ("F8_E8M0",),
    "fp4 codes": ("I8", "U8"),
    "fp4 scales": ("F8_E8M0",),
}
_PLAIN_DTYPES = {torch.bfloat16: ("BF16",), torch.float32: ("F32",)}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder, self._tensors = folder, read_headers(folder)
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

    def _problem(self, part: Part) -> str | None:
        stored, destination = self._tensors.get(part.name), part.destination
        dtypes = _PACKED_DTYPES.get(part.role) or _PLAIN_DTYPES[destination.dtype]
        if stored is None:
            return "is missing"
        if stored.dtype not in dtypes or stored.shape != destination.shape:
            return f"is {stored.dtype} {list(stored.shape)}, not {dtypes[0]} {list(destination.shape)}"
        if stored.nbytes != destination.nbytes:
            return f"has {stored.nbytes} bytes, not {destination.nbytes}"
        return None

    def _pieces(self, part: Part) -> Iterator[tuple[str, int, Tensor]]:
        for index, piece in enumerate(part.destination.view(-1).view(torch.uint8).split(_PIECE_BYTES)):
            yield part.name, index * _PIECE_BYTES, piece

    def _read(self, name: str, start: int, destination: Tensor) -> None:
        stored = self._tensors[name]
        if not destination.is_cpu and not hasattr(self._staging, "buffer"):
            self._staging.buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
        host = destination if destination.is_cpu else self._staging.buffer[: len(destination)]
        try:
            with stored.file.open("rb") as stream:
                stream.seek(stored.offset + start)
                count = stream.readinto(host.numpy().data)
        except OSError as error:
            raise StartupError(f"cannot read tensor {name} from {stored.file}: {error.strerror}") from None
        if count != len(host):
            raise StartupError(f"tensor {name} is truncated: {stored.file} shrank while it was read")
        if host is not destination:
            destination.copy_(host)
