"""Loading a table where it was asked to be, or as near to that as the machine allows."""

import logging
import os
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.units import show_bytes
from sgl_engram.distributed.shared_memory import open_shared_memory
from sgl_engram.layers.engram.tables.pages import Pages, whole_pages
from sgl_engram.layers.engram.tables.readers import (
    DirectTable,
    FileStager,
    PinnedTable,
    ShardedTable,
    StagedTable,
    Table,
)
from sgl_engram.layers.engram.tables.storage import Fp8Rows, StoredTable
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.host.driver import HostAccessError, pin
from sgl_kernel_ext.host.staging import RowStager

logger = logging.getLogger(__name__)

_ENOUGH_HUGE_PAGES = 0.98


def load_table(weights: Weights, name: str, rows: int, width: int) -> Table:
    """An Engram table. All ranks call this together."""
    form = Fp8Rows(width, weights.dtype, weights.ops)
    return place(StoredTable(f"Engram table {weights.prefix}{name}", {name: rows}, form), weights)


def place(stored: StoredTable, weights: Weights) -> Table:
    """All ranks call this together."""
    loader = _TableLoader(weights, stored)
    places = {"gpu": loader.on_device, "shared": loader.shared, "per_rank": loader.per_rank, "file": loader.in_file}
    return places[weights.placement]()


@dataclass(frozen=True)
class _TableLoader:
    weights: Weights
    stored: StoredTable

    def on_device(self) -> Table:
        weights, stored = self.weights, self.stored
        own = weights.parallel.layout.world.of(stored.longest)
        memory, rows = torch.empty(stored.nbytes(own), dtype=torch.uint8, device=weights.device), len(stored.rows(own))
        fields = [field.view(rows, -1) for field in memory.split([rows * size for size in stored.field_bytes])]
        stored.fill(weights, own, fields)
        if weights.device.type != "meta":
            self._log("gpu", f"{show_bytes(memory.nbytes)} in this rank's {weights.device.type} memory")
        return self._sharded(DirectTable(stored.form, fields), own)

    def shared(self) -> Table:
        parallel, whole = self.weights.parallel, range(self.stored.longest)
        descriptor = open_shared_memory("table", whole_pages(self.stored.nbytes(whole)), parallel)
        if descriptor is None:
            logger.warning("%s cannot be shared, so it falls back to the per_rank layout.", self._title)
            return self.per_rank()
        try:
            pages, records = self._allocate(whole, descriptor)
        finally:
            os.close(descriptor)
        if parallel.layout.machine.index == 0:
            self._log("shared", f"one host copy for this machine, {self._claim(pages):.0%} in huge pages")
        parallel.machine.barrier()
        own = parallel.layout.machine.of(len(whole))
        rows = self.stored.rows(own)
        self._fill(records[rows.start : rows.stop], own)
        parallel.machine.barrier()
        return self._in_host_memory(records)

    def per_rank(self) -> Table:
        own = self.weights.parallel.layout.world.of(self.stored.longest)
        pages, records = self._allocate(own)
        self._drop_cache()
        self._log(
            "per_rank",
            f"{show_bytes(records.nbytes)} in this rank's host memory, {self._claim(pages):.0%} in huge pages",
        )
        self._fill(records, own)
        return self._sharded(self._in_host_memory(records), own)

    def in_file(self) -> Table:
        weights, stored, files = self.weights, self.stored, self.weights.files
        assert files is not None
        names = [f"{member}.{field}" for member in stored.members for field in stored.form.fields]
        dtype, *others = {files.dtype(weights.prefix + name) for name in names}
        if others:
            raise StartupError(f"{self._title} cannot be read from its file: its tensors differ in dtype.")
        try:
            matrices = [files.map(weights.prefix + name) for name in names]
            stager = FileStager(matrices, len(stored.form.fields), weights.device, self._cores)
        except HostAccessError as error:
            raise StartupError(f"{self._title} cannot be read from its file: {error}.") from None
        weights.follow_files(names, stager.repoint, stager.check)
        self._log("file", "read from the checkpoint as needed, through the page cache and without huge pages")
        return StagedTable(stored.form.stored_as(dtype), stager)

    @property
    def _title(self) -> str:
        return self.stored.title

    def _log(self, placement: str, detail: str) -> None:
        size = self.stored.nbytes(range(self.stored.longest))
        logger.info("%s: %s, placement %s: %s.", self._title, show_bytes(size), placement, detail)

    def _allocate(self, own: range, descriptor: int | None = None) -> tuple[Pages, NDArray[np.uint8]]:
        """Records [rows, row bytes]. With its fields side by side, a row costs one address translation."""
        size = self.stored.nbytes(own)
        try:
            pages = Pages(size, descriptor)
        except OSError as error:
            raise StartupError(
                f"{self._title} needs {show_bytes(size)} of host memory, which cannot be mapped: {error.strerror}. "
                """--engram-config '{"placement": "disk"}' needs none."""
            ) from None
        return pages, pages.memory[:size].reshape(-1, sum(self.stored.field_bytes))

    def _drop_cache(self) -> None:
        """The checkpoint's cached pages are what fragments memory."""
        if self.weights.files:
            self.weights.files.drop_cache()

    def _claim(self, pages: Pages) -> float:
        coverage = pages.claim_huge_pages()
        if coverage < _ENOUGH_HUGE_PAGES:
            self._drop_cache()
            coverage = pages.claim_huge_pages()
        if not coverage:
            logger.warning("%s got no huge pages. It falls back to small ones, which may be slower.", self._title)
        return coverage

    def _fill(self, records: NDArray[np.uint8], own: range) -> None:
        self.stored.fill(self.weights, own, torch.from_numpy(records).split(self.stored.field_bytes, 1))

    def _in_host_memory(self, records: NDArray[np.uint8]) -> Table:
        """Read directly or by staging, whichever is faster of those that work."""
        weights, tables, problems = self.weights, list[Table](), []
        try:
            visible = pin(records) if weights.device.type == "cuda" else torch.from_numpy(records)
            tables.append(DirectTable(self.stored.form, visible.split(self.stored.field_bytes, 1)))
        except HostAccessError as error:
            problems.append(f"cannot be pinned: {error}")
        if weights.device.type == "cuda":
            try:
                tables.append(StagedTable(self.stored.form, RowStager([[records]], self._cores, polling=False)))
            except HostAccessError as error:
                problems.append(f"cannot be staged by the host: {error}")
        if not tables:
            raise StartupError(f"{self._title} {', and '.join(problems)}.")
        if problems:
            other = "the GPU reads" if isinstance(tables[0], DirectTable) else "host threads stage"
            logger.warning("%s %s. As a fallback, %s all its rows.", self._title, problems[0], other)
        return PinnedTable(*tables) if len(tables) == 2 else tables[0]

    @property
    def _cores(self) -> int:
        return len(os.sched_getaffinity(0)) // self.weights.parallel.layout.machine.count

    def _sharded(self, shard: Table, own: range) -> Table:
        parallel = self.weights.parallel
        return shard if parallel.layout.tp_size == 1 else ShardedTable(shard, self.stored.rows(own), parallel)
