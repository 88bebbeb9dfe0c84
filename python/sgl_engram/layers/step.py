"""What a stage of a model is told besides its activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sgl_engram.distributed.row_division import RowDivision
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import Streams

Results = tuple[Tensor | None, ...]  # each [rows, ...]


class WithLongest(Protocol):
    def __call__(self, work: Callable[..., Results], *inputs: Tensor) -> Results:
        """`work(longest, *inputs)`, where `longest` bounds the rows' contexts whenever the work runs.

        A graph may call it again on each replay, so its results' shapes must not depend on the bound.
        """


def bounded_by(longest: int) -> WithLongest:
    return lambda work, *inputs: work(longest, *inputs)


def _nothing_prefetched() -> Tensor:
    raise LookupError("No table was prefetched for this stage.")


@dataclass(frozen=True)
class Step:
    """A stage may be captured in a graph, so it must not branch on anything but shapes, except in `with_longest`."""

    rows: Rows
    common_rows: int  # the most rows that any data-parallel group has in this stage
    decoding: bool  # whether it is certain that no row is a prompt's
    pools: StatePools
    streams: Streams
    with_longest: WithLongest
    prefetched: Callable[[], Tensor] = _nothing_prefetched  # waits for the rows' values in the stage's Engram table
    division: RowDivision = RowDivision()  # of the carry's `Model.divided_fields`

    @property
    def decode_streams(self) -> Streams:
        """For work that runs on the main stream if any row may be a prompt's."""
        return self.streams if self.decoding else Streams()

    def own_rows(self) -> Rows:
        """This rank's. Its padding rows are at position 0 of slot 0, so they may read caches but not write them."""
        return Rows(self.division.own(self.rows.table.T).T.contiguous()) if self.division.share else self.rows
