"""Where the rows of a forward sit in their sequences, and the caches that they address."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Result = TypeVar("Result")

NEVER = 2**31 - 1  # past any row; as `write_from`, a row that writes no paged entry


@dataclass(frozen=True)
class Rows:
    """Tokens of several sequences, flattened. A sequence's rows are adjacent and at consecutive positions.

    A padding row is a sequence of its own, at position 0 of a slot that nothing else uses. Its activations may be
    anything, NaN included, and must neither fault nor reach another row.
    """

    table: Tensor  # int32 [6, rows]: the fields below, each contiguous
    on_host: NDArray[np.int64] | None = None  # the same table, if the host knows it and it will never change

    @classmethod
    def build(
        cls,
        *,
        positions: Tensor,
        slots: Tensor,
        before: Tensor | None = None,
        after: Tensor | None = None,
        write_from: Tensor | None = None,
    ) -> "Rows":
        """From fields of one shape, which is flattened. Those left out are 0, as for rows that decode."""
        zeros = torch.zeros_like(positions)
        fields = [zeros if field is None else field for field in (positions, slots, before, after, None, write_from)]
        return cls(torch.stack(fields).flatten(1).int())

    def __len__(self) -> int:
        return self.table.shape[1]

    def __getitem__(self, part: slice) -> "Rows":
        return Rows(self.table[:, part])

    def alone(self, part: slice) -> "Rows":
        """Those rows as a forward of their own, which finds the earlier ones in the rings."""
        rows = Rows(self.table[:, part].clone(memory_format=torch.contiguous_format))
        places = torch.arange(len(rows), dtype=torch.int32, device=rows.table.device)
        rows.before.clamp_max_(places)
        rows.after.clamp_max_(len(rows) - 1 - places)
        return rows

    def once(self, function: Callable[..., Result], *args: Hashable) -> Result:
        """`function(self, *args)`, which the layers of an eager forward share. A graph's rows change, so cannot."""
        if (key := (function, *args)) not in self._shared:
            self._shared[key] = function(self, *args)
        result: Result = self._shared[key]
        return result

    @functools.cached_property
    def _shared(self) -> dict[Hashable, Any]:
        return {}

    @property
    def positions(self) -> Tensor:
        return self.table[0]

    @property
    def slots(self) -> Tensor:
        """Which rings and which row of the page table are the sequence's."""
        return self.table[1]

    @property
    def before(self) -> Tensor:
        """How many rows of the same sequence precede this one here. Older positions are in its rings."""
        return self.table[2]

    @property
    def after(self) -> Tensor:
        """How many rows of the same sequence follow this one here."""
        return self.table[3]

    @property
    def floors(self) -> Tensor:
        """The first position, at least 0 and at most the row's own, that its window may read."""
        return self.table[4]

    @property
    def write_from(self) -> Tensor:
        """Rows below this position are run again over cached pages, and must not write to them."""
        return self.table[5]

    def sequences(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """From `on_host`: each sequence's slot, its number of rows here, and its length once they have run."""
        assert self.on_host is not None
        positions, slots, before, *_ = self.on_host[:, self.on_host[3] == 0]
        return slots, before + 1, positions + 1


@dataclass(frozen=True)
class Recent:
    """One record per position: this forward's in `fresh`, and earlier ones in the sequence's ring."""

    fresh: Tensor  # [rows, record]
    ring: Tensor  # [slots, ring size, record]; position p is at p % ring size

    def look_back(self, rows: Rows, reach: int, part: Tensor | slice = slice(None)) -> Tensor:
        """[rows in `part`, reach, record], oldest first and ending at each row. Positions below 0 hold anything."""
        is_fresh, in_fresh, in_ring = rows.once(_places_behind, reach, self.ring.shape[1])
        older = torch.embedding(self.ring.flatten(0, 1), in_ring[part])
        return torch.embedding(self.fresh, in_fresh[part]).where(is_fresh[part], older)


def _places_behind(rows: Rows, reach: int, ring_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row's last `reach` positions: whether it is one of the rows, which one, and its place in the rings."""
    back = torch.arange(reach - 1, -1, -1, device=rows.table.device)
    own = torch.arange(len(rows), device=back.device)[:, None]
    in_ring = rows.slots[:, None] * ring_size + (rows.positions[:, None] - back) % ring_size
    return (back <= rows.before[:, None])[..., None], (own - back).clamp_min(0), in_ring


@dataclass(frozen=True)
class Paged:
    """One entry per `ratio` positions, in pages. Position p sees the first (p + 1) // ratio entries."""

    pool: Tensor  # [pages, entries per page, record], contiguous; entries that no row sees hold anything
    page_table: Tensor  # int32 [slots, pages per sequence]; every value is a valid page
    ratio: int

    def visible(self, rows: Rows) -> Tensor:
        return (rows.positions + 1) // self.ratio

    def locate(self, slots: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
        """The index into `pool` of the given sequences' entries."""
        per_page = self.pool.shape[1]
        return self.page_table[slots, entries // per_page], entries % per_page
