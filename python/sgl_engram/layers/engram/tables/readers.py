"""The ways of reading a table's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.engram.tables.storage import RowFormat
from sgl_engram.layers.mapped_files import MappedMatrix
from sgl_engram.layers.step import Step
from sgl_kernel_ext.host.staging import Members, RowStager

# The GPU reads this many rows of host memory in about 0.1 ms, and meanwhile kernels that need all of it have to wait.
_MAX_DIRECT_ROWS = 3072


class Table(Protocol):
    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        """Start reading table_rows [rows, columns]. The function returned gives the values, [rows, columns * width].

        It must be called, and within a graph before that is broken or ends.
        """


class Stager(Protocol):
    def start(self, ids: Tensor) -> Callable[[], Tensor]:
        """int64 [count] -> what gives uint8 [count, row bytes] on the same device: a row's fields side by side."""


@dataclass(frozen=True)
class DirectTable:
    """Memory that the device can address."""

    form: RowFormat
    fields: Sequence[Tensor]

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        return step.streams.fork(lambda: self.form.gather(self.fields, table_rows))


@dataclass(frozen=True)
class StagedTable:
    """Memory from which the host copies the rows that are wanted."""

    form: RowFormat
    stager: Stager

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        staging = self.stager.start(table_rows.flatten().contiguous())
        in_order = torch.arange(table_rows.numel(), device=table_rows.device).view(table_rows.shape)
        return lambda: self.form.gather(staging().split(list(self.form.fields.values()), 1), in_order)


class FileStager:
    """Rows from the checkpoint's files. `matrices` are each member's `fields`, one member after another."""

    def __init__(self, matrices: Sequence[MappedMatrix], fields: int, device: torch.device, cores: int) -> None:
        self._matrices, self._fields = matrices, fields
        self._to_gpu = RowStager(self._arrays(), cores, polling=True) if device.type == "cuda" else None

    def start(self, ids: Tensor) -> Callable[[], Tensor]:
        if self._to_gpu:
            return self._to_gpu.start(ids)
        members = self._members()
        rows, owners = np.divmod(ids.numpy(), len(members))
        staged = np.empty((len(ids), sum(field.row_bytes for field in members[0])), np.uint8)
        for index, fields in enumerate(members):
            staged[owners == index] = np.hstack([field.read(rows[owners == index]) for field in fields])
        return lambda: torch.from_numpy(staged)

    def repoint(self, *matrices: MappedMatrix) -> None:
        """Read other files of the same shapes from now on, in captured graphs too. No lookup may be under way."""
        self._matrices = matrices
        if self._to_gpu:
            self._to_gpu.repoint(self._arrays())

    def check(self) -> None:
        for matrix in self._matrices:
            matrix.file.check()
        if self._to_gpu and self._to_gpu.failed:
            files = " or ".join(sorted({str(matrix.file.path) for matrix in self._matrices}))
            raise StartupError(f"cannot read {files}, which is being served: the disk reported an error")

    def _members(self) -> list[Sequence[MappedMatrix]]:
        return [self._matrices[at : at + self._fields] for at in range(0, len(self._matrices), self._fields)]

    def _arrays(self) -> Members:
        return [[field.array for field in fields] for fields in self._members()]


@dataclass(frozen=True)
class PinnedTable:
    """Host memory. The GPU reads a few rows soonest by itself, but many are better left to the host."""

    direct: Table
    staged: Table

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        return (self.direct if table_rows.numel() <= _MAX_DIRECT_ROWS else self.staged).fetch(table_rows, step)


@dataclass(frozen=True)
class ShardedTable:
    """Each rank has its `own` rows and gives zeros for the others, and an all-reduce puts the values together."""

    shard: Table
    own: range
    parallel: Parallel

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        local = self.parallel.dp_gather(table_rows, step.common_rows) - self.own.start
        held = (local >= 0) & (local < len(self.own))
        fetched = self.shard.fetch(local.where(held, 0), step)

        def join() -> Tensor:
            values = fetched().unflatten(1, (held.shape[1], -1)).where(held[..., None], 0).flatten(1)
            return self.parallel.dp_reduce_scatter(values, len(table_rows))

        return join
