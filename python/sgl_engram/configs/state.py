"""What a model keeps between forwards. Allocation, the memory plan and the prefix cache are written against this."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Record:
    width: int
    dtype: Literal["uint8", "float32"]

    @property
    def nbytes(self) -> int:
        return self.width * (4 if self.dtype == "float32" else 1)


@dataclass(frozen=True)
class PagedPool:
    """A record per `ratio` positions. It grows with the sequence and is shared through the prefix cache."""

    name: str
    ratio: int
    record: Record


@dataclass(frozen=True)
class Ring:
    """A record per position for each of `layers`, of which a row reads the last `reach`. Each request has its own."""

    name: str
    layers: int
    reach: int
    record: Record
    spans_pages: bool  # whether rows read across a page edge, so that resuming at one needs the records before it
    step_rows: int = 1  # the most rows that a request adds in one step after its prompt

    def size(self, page_size: int) -> int:
        """Enough that the records before the last page edge are still there when a result arrives, two steps on."""
        return self.reach + 2 * self.step_rows + (page_size if self.spans_pages else 0)


@dataclass(frozen=True)
class Cone:
    """How far back the rows that a result depends on reach.

    A forward is an entry stage, then a stage per layer. A stage ends with the next layer's input, and with the paged
    records that this layer makes of it.
    """

    layers: int
    window: int  # beyond it, a layer sees the past only through paged pools
    last_source: int  # the last layer that writes to one


@dataclass(frozen=True)
class StateSpec:
    pools: tuple[PagedPool, ...]
    rings: tuple[Ring, ...]
    cone: Cone

    def page_bytes(self, page_size: int) -> int:
        return sum(page_size // pool.ratio * pool.record.nbytes for pool in self.pools)

    def slot_bytes(self, page_size: int) -> int:
        return sum(ring.layers * ring.size(page_size) * ring.record.nbytes for ring in self.rings)

    @property
    def stored_window_bytes(self) -> int:
        return sum(ring.layers * (ring.reach - 1) * ring.record.nbytes for ring in self.rings if ring.spans_pages)
