"""Pages and stored windows in host memory, and copying them to and from the device beside the steps."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sgl_engram.configs.state import StateSpec
from sgl_engram.distributed.completions import Completions
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_kernel_ext.transfer import upload

Fence = torch.cuda.Event | None  # a point in the steps' stream. The CPU has finished whatever it was given

_STAGING_BYTES = 32 << 20  # under a millisecond of PCIe, for which a step's own copies may have to wait


class HostSizes(NamedTuple):
    pages: int = 0
    windows: int = 0

    def nbytes(self, spec: StateSpec, page_size: int) -> int:
        return self.pages * spec.page_bytes(page_size) + self.windows * spec.stored_window_bytes


@dataclass(frozen=True)
class Indices:
    """Pairs of pages, or of windows."""

    device: list[int] = field(default_factory=list)
    host: list[int] = field(default_factory=list)

    def add(self, device: Iterable[int], host: Iterable[int]) -> None:
        self.device.extend(device)
        self.host.extend(host)


class HostPools:
    """Each direction has its own thread and CUDA stream, so a load never queues behind a write that awaits a step.

    `memory` is uint8, and pinned for a GPU. Ranks with the same records share it, and only one of them `writes`.
    """

    def __init__(
        self, pools: StatePools, sizes: HostSizes, memory: Tensor, writes: bool, completions: Completions
    ) -> None:
        self.sizes, self._device, self._writes, self._completions = sizes, pools.device, writes, completions
        page_bytes = pools.spec.page_bytes(pools.sizes.page_size)
        pages, windows = memory.tensor_split([sizes.pages * page_bytes])
        self._pages = _Mirror([paged.pool for paged in pools.paged.values()], pages, sizes.pages)
        self._windows = _Mirror(list(pools.stored.values()), windows, sizes.windows)
        size = max(min(_STAGING_BYTES, len(memory)), page_bytes, pools.spec.stored_window_bytes)
        self._outgoing, self._incoming = (torch.empty(size, dtype=torch.uint8, device=pools.device) for _ in range(2))
        self.writer, self.loader = (ThreadPoolExecutor(1, "host-cache", self._start_thread) for _ in range(2))

    def fence(self) -> Fence:
        """After the work that is queued so far."""
        return torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None

    def write(self, pages: Indices, windows: Indices, after: Fence) -> Future[None]:
        if not self._writes:
            pages = windows = Indices()
        return self._completions.watch(self.writer.submit(self._copy, pages, windows, after, True))

    def load(self, pages: Indices, windows: Indices, after: Fence) -> Future[None]:
        return self._completions.watch(self.loader.submit(self._copy, pages, windows, after, False))

    def ended(self, copies: Sequence[Future[None]]) -> list[bool]:
        """Which have ended on all ranks. Raises if one has failed."""
        return [copy.done() and copy.result() is None and self._completions.ended(copy) for copy in copies]

    def _start_thread(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._outgoing.device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))  # its short kernels pass those of a long step

    @torch.inference_mode()
    def _copy(self, pages: Indices, windows: Indices, after: Fence, to_host: bool) -> None:
        if after:
            after.synchronize()  # here, since a stream's wait could hold up others in the same hardware queue
        for mirror, indices in ((self._pages, pages), (self._windows, windows)):
            if indices.host:
                mirror.copy(indices, self._outgoing if to_host else self._incoming, to_host)


class _Mirror:
    """Device tensors with a row for each page or window, and a host matrix whose rows hold all of theirs.

    Rows are gathered or scattered on the device, so that consecutive host rows cross the bus in one DMA transfer.
    """

    def __init__(self, tensors: Sequence[Tensor], memory: Tensor, rows: int) -> None:
        parts = [tensor.flatten(1).view(torch.uint8) for tensor in tensors if tensor.numel()]
        widths = [part.shape[1] for part in parts]
        word = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[math.gcd(8, *widths)]
        self._parts = [part.view(word) for part in parts]
        self._host = memory[: rows * sum(widths)].view(rows, sum(widths))

    def copy(self, indices: Indices, staging: Tensor, to_host: bool) -> None:
        """Returns once the bytes have arrived."""
        width = self._host.shape[1]
        count = len(staging) // width
        device_rows = upload(indices.device, torch.int64, staging.device)
        for first in range(0, len(device_rows), count):
            rows = device_rows[first : first + count]
            staged = staging[: len(rows) * width].view(len(rows), width)
            columns = staged.view(self._parts[0].dtype).split([part.shape[1] for part in self._parts], 1)
            transfers = self._transfers(indices.host[first : first + count], staged)
            if to_host:
                for part, column in zip(self._parts, columns, strict=True):
                    column.copy_(part.index_select(0, rows))
                for on_host, on_device in transfers:
                    on_host.copy_(on_device, non_blocking=True)
            else:
                for on_host, on_device in transfers:
                    on_device.copy_(on_host, non_blocking=True)
                for part, column in zip(self._parts, columns, strict=True):
                    part.index_copy_(0, rows, column)
            if staging.is_cuda:
                torch.cuda.current_stream().record_event().synchronize()

    def _transfers(self, rows: list[int], staged: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each run of consecutive host rows, and its place in `staged`."""
        starts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]
        runs = zip(starts, [*starts[1:], len(rows)], strict=True)
        return [(self._host[rows[start] : rows[end - 1] + 1], staged[start:end]) for start, end in runs]
