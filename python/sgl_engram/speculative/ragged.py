"""Dividing a step's drafts among its requests, on the device, since the host does not yet know how good they are."""

import torch
from torch import Tensor

from sgl_kernel_ext.rows import Rows


def allot_rows(survival: Tensor, max_rows: Tensor, drafts: Tensor) -> Tensor:
    """How many rows each request gets: one for its anchor, and its share of the `drafts` likeliest drafts.

    `survival` [requests, block] never rises along a row and ties go to the earlier position, so a request's share is
    always its first drafts. It gets at most `max_rows` rows, which is 0 for padding.
    """
    allowed = torch.arange(survival.shape[1], device=survival.device) < max_rows[:, None] - 1
    ranks = survival.where(allowed, -1).T.flatten().argsort(descending=True, stable=True).argsort()
    return (max_rows > 0) + (allowed & (drafts > ranks.view(-1, len(max_rows)).T)).sum(1)


def lay_out(
    counts: Tensor, slots: Tensor, positions: Tensor, ids: Tensor, size: int, padding_slot: int
) -> tuple[Rows, Tensor]:
    """Flatten the first `counts` of each request's ids [requests, block + 1] into `size` rows, padding at the end."""
    ends, row = counts.cumsum(0), torch.arange(size, device=counts.device)
    owner = torch.searchsorted(ends, row, right=True).clamp_max(len(counts) - 1)
    live, after = row < ends[-1], ends[owner] - 1 - row
    before = (counts[owner] - 1 - after) * live
    rows = Rows.build(
        positions=(positions[owner] + before) * live,
        slots=slots[owner].where(live, padding_slot),
        before=before,
        after=after * live,
    )
    return rows, ids[owner, before]


def count_kept(tokens: Tensor, drafts: Tensor, counts: Tensor) -> Tensor:
    """Of tokens [requests, block + 1], each request keeps the first and one more for each accepted draft."""
    tried = torch.arange(1, tokens.shape[1], device=tokens.device) < counts[:, None]
    return (counts > 0) + ((tokens[:, :-1] == drafts) & tried).cumprod(1).sum(1)
