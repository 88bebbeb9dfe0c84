"""Experts that come from the checkpoint's own files, and take their kernel's layout on the device."""

import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.layers.expert_cache.host_records import HostRecords
from sgl_engram.layers.expert_cache.pool import SlotPool
from sgl_engram.layers.mapped_files import MappedMatrix, ServedFile
from sgl_engram.layers.weights import PackedSpec
from sgl_kernel_ext.host.driver import HostAccessError
from sgl_kernel_ext.host.records import CHANGED, File, RecordReader, Rectangle


class DiskReader:
    def __init__(self, pool: SlotPool, specs: Sequence[PackedSpec], buffers: int, most: int) -> None:
        """`specs` are any layer's up and down, and `most` is the most experts that a call reads."""
        meta = [tensor for spec in specs for tensor in spec.empty(1, torch.device("meta"))]
        records = HostRecords(buffers, meta, pool.device)
        self._pool, self._arrived, self._files = pool, records.for_kernels, list[ServedFile]()
        first = [tensor[:1] for tensor in records.for_copy_engine]
        parts = [*specs[0].parts([0], *first[:2]), *specs[1].parts([0], *first[2:])]
        rectangles = [
            Rectangle(len(own := part.destination), own.shape[1], part.shape[1], own.data_ptr() - first[0].data_ptr())
            for part in parts
        ]
        self._skipped = [part.origin[0] * part.shape[1] + part.origin[1] for part in parts]
        try:
            self._reader = RecordReader(rectangles, records.memory, most, pool.device.type == "cuda")
        except HostAccessError as error:
            raise StartupError(f"Experts cannot be read from the checkpoint: {error}.") from None

    def repoint(self, *matrices: MappedMatrix) -> None:
        """Read these from now on, in captured graphs too: every expert's tensors, in the order of their parts."""
        self._files = list(dict.fromkeys(matrix.file for matrix in matrices))
        numbers = {file: number for number, file in enumerate(self._files)}
        origins = np.array([(numbers[each.file], each.offset) for each in matrices]).reshape(-1, len(self._skipped), 2)
        origins[..., 1] += self._skipped
        self._reader.repoint([File(file.descriptor, *file.stamp) for file in self._files], origins)

    def start(self, reads: Tensor) -> Callable[[], None]:
        """Start the `reads` of `Moves`. No slot is written until the function returned is called, which it must be."""
        slots, experts = reads
        rounds = self._reader.start(experts)

        def finish() -> None:
            for among_reads, in_buffer in rounds:
                self._pool.store([tensor[in_buffer] for tensor in self._arrived], slots[among_reads])

        return finish

    def check(self) -> None:
        for file, error in zip(self._files, self._reader.errors, strict=True):
            file.check()
            if error:
                raise file.changed() if error == CHANGED else file.unreadable(OSError(error, os.strerror(error)))
