"""The tensors that hold a model's declared state."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sgl_engram.configs.state import Record, StateSpec
from sgl_kernel_ext.rows import NEVER, Paged
from sgl_kernel_ext.transfer import download, upload


@dataclass(frozen=True)
class PoolSizes:
    page_size: int
    pages: int
    slots: int
    stored_windows: int
    context_len: int

    @property
    def pages_per_sequence(self) -> int:
        return min(-(-self.context_len // self.page_size), self.pages)

    @property
    def longest_sequence(self) -> int:
        return min(self.context_len, self.pages * self.page_size)


class StatePools:
    """Every method only queues work on the device, so its effects fall between the forwards before and after it.

    Nothing is ever cleared: positions alone say which records are valid. Padding rows use one more slot and page.
    """

    def __init__(self, spec: StateSpec, sizes: PoolSizes, device: torch.device) -> None:
        def allocate(record: Record, *shape: int) -> Tensor:
            return torch.empty(*shape, record.width, dtype=getattr(torch, record.dtype), device=device)

        self.spec, self.sizes, self.device = spec, sizes, device
        self.padding_slot, padding_page = sizes.slots, sizes.pages
        slots, page_size = sizes.slots + 1, sizes.page_size
        self.page_table = torch.full((slots, sizes.pages_per_sequence), padding_page, dtype=torch.int32, device=device)
        self.paged = {
            pool.name: Paged(
                allocate(pool.held(spec.share), sizes.pages + 1, page_size // pool.ratio), self.page_table, pool.ratio
            )
            for pool in spec.pools
        }
        self.rings = {ring.name: allocate(ring.record, ring.layers, slots, ring.size(page_size)) for ring in spec.rings}
        self.stored = {
            ring.name: allocate(ring.record, sizes.stored_windows, ring.layers, ring.reach - 1)
            for ring in spec.rings
            if ring.spans_pages
        }
        # By slot: the first of this step's rows whose KV was not finite, which packed records would hide.
        self.non_finite = torch.full((slots,), NEVER, dtype=torch.int32, device=device)
        self.tokens = None  # by position, with room for the one drawn after the longest sequence
        if spec.keeps_tokens:
            self.tokens = torch.zeros(slots, sizes.longest_sequence + 1, dtype=torch.int32, device=device)
        for paged in self.paged.values():
            paged.pool[padding_page] = 0

    def take_non_finite(self) -> Tensor:
        """A host copy, once the work queued so far is done. The next step starts afresh."""
        taken = download(self.non_finite)
        self.non_finite.fill_(NEVER)
        return taken

    def map_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        self.page_table[slot, first : first + len(pages)] = upload(np.array(pages), torch.int32, self.device)

    def save_window(self, slot: int, edge: int, window: int) -> None:
        """Keep what a row at position `edge` reads from the slot's rings."""
        for name, stored in self.stored.items():
            stored[window] = self.rings[name][:, slot].index_select(1, self._rows_before(name, edge))

    def load_window(self, slot: int, edge: int, window: int) -> None:
        for name, stored in self.stored.items():
            self.rings[name][:, slot].index_copy_(1, self._rows_before(name, edge), stored[window])

    def locate(self, slot: int, name: str, records: range) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A tensor, and the index in it of a sequence's entries of a pool, or positions of a ring."""
        numbers = torch.arange(records.start, records.stop, device=self.device)
        if paged := self.paged.get(name):
            return paged.pool, paged.locate(torch.full_like(numbers, slot), numbers)
        ring = self.rings[name][:, slot].transpose(0, 1)
        return ring, (numbers % len(ring),)

    def _rows_before(self, name: str, edge: int) -> Tensor:
        return torch.arange(edge - self.stored[name].shape[2], edge, device=self.device) % self.rings[name].shape[2]
