"""What a model keeps between forwards. Allocation, the memory plan and the prefix cache are written against this."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from sgl_engram.configs.ranks import WHOLE, Share

_VALUE_BYTES = {"uint8": 1, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True)
class Record:
    width: int
    dtype: Literal["uint8", "bfloat16", "float32"]

    @classmethod
    def of_activations(cls, width: int, packed: bool) -> Self:
        return cls(width, "bfloat16" if packed else "float32")

    @property
    def nbytes(self) -> int:
        return self.width * _VALUE_BYTES[self.dtype]


@dataclass(frozen=True)
class PagedPool:
    """A record per `ratio` positions. It grows with the sequence and is shared through the prefix cache."""

    name: str
    ratio: int
    record: Record  # whole, over all ranks
    heads: int = 1  # equal consecutive parts of a record, which the attention ranks divide

    def columns(self, share: Share) -> range:
        """What an attention rank holds of each record."""
        return share.among(self.heads).of(self.record.width)

    def held(self, share: Share) -> Record:
        return Record(len(self.columns(share)), self.record.dtype)


@dataclass(frozen=True)
class Ring:
    """A record per position for each of `layers`, of which a row reads the last `reach`. Each request has its own."""

    name: str
    layers: int
    reach: int
    record: Record
    spans_pages: bool  # whether resuming at a page edge needs its records from before that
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
    lookups: int = 0  # the n-gram table rows that are fetched for each row of the entry stage
    # How many positions before its own a paged record is also made from. A prefix hit runs those again. To store what
    # they leave in a ring, that ring would have to be longer than a page, which for V4 doubles a request's memory.
    overlap: int = 0
    kept_results: int = 1  # how many rows, up to one with a result, leave the last layer's output in a ring

    @classmethod
    def without_windows(cls, layers: int, lookups: int = 0) -> Self:
        """Every layer sees the past through its own pool, so only the last one can skip rows."""
        return cls(layers, 1, layers - 1, lookups)


@dataclass(frozen=True)
class StateSpec:
    pools: tuple[PagedPool, ...]
    rings: tuple[Ring, ...]
    cone: Cone
    keeps_tokens: bool = False  # whether the model reads each sequence's earlier token ids
    share: Share = WHOLE  # of the attention rank that holds it

    @property
    def least_page_size(self) -> int:
        """A page holds whole records, and is a multiple of this."""
        return math.lcm(*(pool.ratio for pool in self.pools))

    def page_bytes(self, page_size: int) -> int:
        return sum(page_size // pool.ratio * pool.held(self.share).nbytes for pool in self.pools)

    def slot_bytes(self, page_size: int) -> int:
        return sum(ring.layers * ring.size(page_size) * ring.record.nbytes for ring in self.rings)

    @property
    def stored_window_bytes(self) -> int:
        return sum(ring.layers * (ring.reach - 1) * ring.record.nbytes for ring in self.rings if ring.spans_pages)
