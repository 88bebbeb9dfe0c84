"""The ways of reading a table's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.step import Step
from sgl_kernel_ext.ops import Ops

# The GPU reads this many rows of host memory in about 0.1 ms, and meanwhile kernels that need all of it have to wait.
_MOST_DIRECT_ROWS = 3072


class Table(Protocol):
    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        """Start reading table_rows [rows, columns]. The function returned gives the values, [rows, columns * width].

        It must be called, and before the stage ends or its graph is broken.
        """


class Stager(Protocol):
    def start(self, ids: Tensor) -> Callable[[], Tensor]:
        """int64 [count] -> what gives uint8 [count, row bytes] on the same device: a row's codes, then its scales."""


@dataclass(frozen=True)
class DirectTable:
    """Memory that the device can address."""

    ops: Ops
    dtype: torch.dtype
    codes: Tensor
    scales: Tensor

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        return step.lanes.fork(lambda: self.ops.engram_gather(self.codes, self.scales, table_rows, self.dtype))


@dataclass(frozen=True)
class StagedTable:
    """Memory from which the host copies the rows that are wanted."""

    ops: Ops
    dtype: torch.dtype
    width: int
    stager: Stager

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        staging = self.stager.start(table_rows.flatten().contiguous())
        in_order = torch.arange(table_rows.numel(), device=table_rows.device).view(table_rows.shape)

        def join() -> Tensor:
            staged = staging()
            return self.ops.engram_gather(staged[:, : self.width], staged[:, self.width :], in_order, self.dtype)

        return join


@dataclass(frozen=True)
class CpuStager:
    codes: NDArray[np.uint8]
    scales: NDArray[np.uint8]

    def start(self, ids: Tensor) -> Callable[[], Tensor]:
        staged = torch.from_numpy(np.hstack([self.codes[ids.numpy()], self.scales[ids.numpy()]]))
        return lambda: staged


@dataclass(frozen=True)
class PinnedTable:
    """Host memory. The GPU reads a few rows soonest by itself, but many are better left to the host."""

    direct: Table
    staged: Table

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        return (self.direct if table_rows.numel() <= _MOST_DIRECT_ROWS else self.staged).fetch(table_rows, step)


@dataclass(frozen=True)
class ShardedTable:
    """Each rank has its `own` rows and gives zeros for the others, and an all-reduce puts the values together."""

    shard: Table
    own: range
    parallel: Parallel

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        local = self.parallel.pool_rows(table_rows, step.common_rows) - self.own.start
        held = (local >= 0) & (local < len(self.own))
        fetched = self.shard.fetch(local.where(held, 0), step)

        def join() -> Tensor:
            values = fetched().unflatten(1, (held.shape[1], -1)).where(held[..., None], 0).flatten(1)
            return self.parallel.sum_own_rows(values, len(table_rows))

        return join
