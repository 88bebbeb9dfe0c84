"""The ways of reading a table's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.engram.tables.storage import RowFormat
from sgl_engram.layers.step import Step
from sgl_kernel_ext.host.staging import Members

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

    def repoint(self, members: Members) -> None:
        """Read other memory of the same shapes from now on, in captured graphs too. No lookup may be under way."""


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


@dataclass
class CpuStager:
    members: Members

    def repoint(self, members: Members) -> None:
        self.members = members

    def start(self, ids: Tensor) -> Callable[[], Tensor]:
        rows, owners = np.divmod(ids.numpy(), len(self.members))
        staged = np.empty((len(ids), sum(field.shape[1] for field in self.members[0])), np.uint8)
        for index, fields in enumerate(self.members):
            staged[owners == index] = np.hstack([field[rows[owners == index]] for field in fields])
        return lambda: torch.from_numpy(staged)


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
