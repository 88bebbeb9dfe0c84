"""A decode step's contexts as a fixed number of requests, made without the host."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sgl_kernel_ext.rows import Paged, Rows


@dataclass(frozen=True)
class KVSplits:
    """Each row has `per_row` consecutive splits, of whole pages but for its last. Any split may be empty. All int32."""

    owners: Tensor  # [splits]: a row, also for the empty ones that are left over
    starts: Tensor  # [splits + 1], in `pages`
    pages: Tensor  # the last place takes what belongs to no split
    last_page_lengths: Tensor  # [splits]

    @classmethod
    def of_one_page(cls, count: int, paged: Paged) -> Self:
        table = paged.page_table
        starts = torch.arange(count + 1, dtype=torch.int32, device=table.device)
        # Padding rows share a slot, and each has one page.
        return cls(table.new_zeros(count), starts, table.new_zeros(table.numel() + count + 1), table.new_ones(count))

    def per_row(self, rows: int) -> int:
        return len(self.owners) // rows

    def cut(self, rows: Rows, paged: Paged) -> None:
        """Write in place the splits of `rows`, which are each a sequence."""
        per_row, page_size, device = self.per_row(len(rows)), paged.pool.shape[1], paged.pool.device
        positions, used = rows.positions[:, None], per_row * len(rows)
        counts = positions // page_size + 1
        ends, share = counts.cumsum(0), (counts + per_row - 1) // per_row
        firsts = (torch.arange(per_row, device=device) * share).minimum(counts)
        self.owners.copy_((torch.arange(len(self.owners), device=device) // per_row).clamp_max(len(rows) - 1))
        self.starts[:used], self.starts[used:] = (ends - counts + firsts).flatten(), ends[-1]
        self.last_page_lengths[:used] = (positions % page_size + 1).where(firsts + share >= counts, page_size).flatten()
        columns = torch.arange(paged.page_table.shape[1], device=device)
        self.pages[(ends - counts + columns).where(columns < counts, -1)] = paged.page_table[rows.slots]
