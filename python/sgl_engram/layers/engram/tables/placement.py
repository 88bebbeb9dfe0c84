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
    CpuStager,
    DirectTable,
    PinnedTable,
    ShardedTable,
    StagedTable,
    Table,
)
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.formats import Q8
from sgl_kernel_ext.host.driver import HostAccessError, pin
from sgl_kernel_ext.host.staging import RowStager

logger = logging.getLogger(__name__)

_ENOUGH_HUGE_PAGES = 0.98
_MOST_STAGING_THREADS = 8


def load_table(weights: Weights, name: str, rows: int, width: int) -> Table:
    """An FP8 table in which each row has its own scales. All ranks call this together."""
    loader = _TableLoader(weights, name, rows, width)
    places = {"gpu": loader.on_device, "shared": loader.shared, "per_rank": loader.per_rank, "file": loader.in_file}
    return places[weights.placement]()


@dataclass(frozen=True)
class _TableLoader:
    weights: Weights
    name: str
    rows: int
    width: int

    def on_device(self) -> Table:
        weights, own = self.weights, self.weights.parallel.layout.world.of(self.rows)
        memory = torch.empty(len(own) * self._row_bytes, dtype=torch.uint8, device=weights.device)
        codes, scales = (part.view(len(own), -1) for part in memory.tensor_split([len(own) * self.width]))
        weights.fill_table(self.name, self.rows, own, codes, scales)
        if weights.device.type != "meta":
            self._log("gpu", f"{show_bytes(memory.nbytes)} in this rank's {weights.device.type} memory")
        return self._sharded(DirectTable(weights.ops, weights.dtype, codes, scales), own)

    def shared(self) -> Table:
        parallel = self.weights.parallel
        descriptor = open_shared_memory(whole_pages(self.rows * self._row_bytes), parallel)
        if descriptor is None:
            logger.warning("%s cannot be shared, so it falls back to the per_rank layout.", self._title)
            return self.per_rank()
        try:
            pages, records = self._allocate(self.rows, descriptor)
        finally:
            os.close(descriptor)
        if parallel.layout.machine.index == 0:
            self._log("shared", f"one host copy for this machine, {self._claim(pages):.0%} in huge pages")
        parallel.machine.barrier()
        own = parallel.layout.machine.of(self.rows)
        self._fill(records[own.start : own.stop], own)
        parallel.machine.barrier()
        return self._in_host_memory(records)

    def per_rank(self) -> Table:
        own = self.weights.parallel.layout.world.of(self.rows)
        pages, records = self._allocate(len(own))
        self._log(
            "per_rank",
            f"{show_bytes(records.nbytes)} in this rank's host memory, {self._claim(pages):.0%} in huge pages",
        )
        self._fill(records, own)
        return self._sharded(self._in_host_memory(records), own)

    def in_file(self) -> Table:
        files, name = self.weights.files, self.weights.prefix + self.name
        assert files is not None
        try:
            table = self._staged(files.map(f"{name}.weight"), files.map(f"{name}.scale"), polling=True)
        except HostAccessError as error:
            raise StartupError(f"{self._title} cannot be read from its file: {error}.") from None
        self._log("file", "read from the checkpoint as needed, through the page cache and without huge pages")
        return table

    @property
    def _row_bytes(self) -> int:
        return Q8.record_bytes(self.width)

    @property
    def _title(self) -> str:
        return f"Engram table {self.weights.prefix}{self.name}"

    def _log(self, placement: str, detail: str) -> None:
        logger.info(
            "%s: %s, placement %s: %s.", self._title, show_bytes(self.rows * self._row_bytes), placement, detail
        )

    def _allocate(self, rows: int, descriptor: int | None = None) -> tuple[Pages, NDArray[np.uint8]]:
        """Records [rows, row bytes]. With its scales behind its codes, a row costs one address translation."""
        size = rows * self._row_bytes
        try:
            pages = Pages(size, descriptor)
        except OSError as error:
            raise StartupError(
                f"{self._title} needs {show_bytes(size)} of host memory, which cannot be mapped: {error.strerror}. "
                """--engram-config '{"placement": "disk"}' needs none."""
            ) from None
        return pages, pages.memory[:size].reshape(rows, -1)

    def _claim(self, pages: Pages) -> float:
        coverage = pages.claim_huge_pages()
        if coverage < _ENOUGH_HUGE_PAGES and self.weights.files:  # its cached pages are what fragments memory
            self.weights.files.drop_cache()
            coverage = pages.claim_huge_pages()
        if not coverage:
            logger.warning("%s got no huge pages. It falls back to small ones, which may be slower.", self._title)
        return coverage

    def _fill(self, records: NDArray[np.uint8], own: range) -> None:
        self.weights.fill_table(self.name, self.rows, own, *torch.from_numpy(records).tensor_split([self.width], 1))

    def _in_host_memory(self, records: NDArray[np.uint8]) -> Table:
        """Read directly or by staging, whichever is faster of those that work."""
        weights, tables, problems = self.weights, list[Table](), []
        try:
            visible = pin(records) if weights.device.type == "cuda" else torch.from_numpy(records)
            tables.append(DirectTable(weights.ops, weights.dtype, *visible.tensor_split([self.width], 1)))
        except HostAccessError as error:
            problems.append(f"cannot be pinned: {error}")
        if weights.device.type == "cuda":
            try:
                tables.append(self._staged(records[:, : self.width], records[:, self.width :], polling=False))
            except HostAccessError as error:
                problems.append(f"cannot be staged by the host: {error}")
        if not tables:
            raise StartupError(f"{self._title} {', and '.join(problems)}.")
        if problems:
            other = "the GPU reads" if isinstance(tables[0], DirectTable) else "host threads stage"
            logger.warning("%s %s. As a fallback, %s all its rows.", self._title, problems[0], other)
        return PinnedTable(*tables) if len(tables) == 2 else tables[0]

    def _staged(self, codes: NDArray[np.uint8], scales: NDArray[np.uint8], polling: bool) -> Table:
        weights = self.weights
        threads = min(len(os.sched_getaffinity(0)) // weights.parallel.layout.machine.count, _MOST_STAGING_THREADS)
        on_gpu = weights.device.type == "cuda"
        stager = RowStager(codes, scales, threads, polling) if on_gpu else CpuStager(codes, scales)
        return StagedTable(weights.ops, weights.dtype, self.width, stager)

    def _sharded(self, shard: Table, own: range) -> Table:
        parallel = self.weights.parallel
        return shard if parallel.layout.tp_size == 1 else ShardedTable(shard, own, parallel)
