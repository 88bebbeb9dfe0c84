"""Finding out whether a broadcast had the expected size.

Collectives carry no sizes. Gloo takes a broadcast that is too short without complaint and leaves the rest of the buffer
as it was, and aborts the process on one that is too long. NCCL either waits for ever, or fills the rest with what its
own buffers held before, which only the sender's checksum tells from data.
"""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_MARK = torch.tensor(list(b"not yet received"), dtype=torch.uint8)
_SUMMED_AT_ONCE = 1 << 24  # torch first widens each byte to eight
_libc = ctypes.CDLL(None)


def checksums(received: Sequence[Tensor]) -> list[int]:
    """The sum of each one's bytes, plus their number, so that no filling can make up for bytes that are missing."""
    sums = [torch.stack([part.sum() for part in raw.split(_SUMMED_AT_ONCE)]).sum() for raw in received]
    return [total + len(raw) for total, raw in zip(torch.stack(sums).tolist(), received, strict=True)]


class ReceiveBuffer:
    """`memory` is what to receive into, and `data` the expected bytes in it. This class checks nothing."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = self.data = torch.empty(size, dtype=torch.uint8, device=device)

    def too_short(self) -> bool:
        return False

    def too_long(self) -> bool:
        return False


class MarkedBuffer(ReceiveBuffer):
    """For data that never ends in `invalid_byte`. With `spare` room it also survives twice the expected size."""

    def __init__(self, size: int, invalid_byte: int, spare: bool) -> None:
        super().__init__(size + spare * max(size, len(_MARK)), torch.device("cpu"))
        self.data, self._after = self.memory[:size], self.memory[size : size + len(_MARK)]
        self.data[-1] = self._invalid_byte = invalid_byte
        self._after.copy_(_MARK[: len(self._after)])

    def too_short(self) -> bool:
        return int(self.data[-1]) == self._invalid_byte

    def too_long(self) -> bool:
        return not self._after.equal(_MARK[: len(self._after)])


class UntouchedBuffer(ReceiveBuffer):
    """For data in which any byte is valid. The last one is alone on a page, which exists only once it is touched.

    A rank that passes the broadcast on touches that page too, so the bytes before it are marked as well.
    """

    def __init__(self, size: int) -> None:
        lead = (1 - size) % mmap.PAGESIZE
        mapping = mmap.mmap(-1, lead + size, flags=mmap.MAP_PRIVATE)
        self.memory = self.data = torch.frombuffer(mapping, dtype=torch.uint8, offset=lead)
        self._last_page, self._marked = ctypes.c_void_p(self.data[-1].data_ptr()), self.data[:-1][-len(_MARK) :]
        _libc.madvise(self._last_page, ctypes.c_size_t(1), mmap.MADV_NOHUGEPAGE)
        self._marked.copy_(_MARK[: len(self._marked)])

    def too_short(self) -> bool:
        resident = ctypes.c_uint8(1)
        _libc.mincore(self._last_page, ctypes.c_size_t(1), ctypes.byref(resident))
        return not resident.value & 1 or self._marked.equal(_MARK)
