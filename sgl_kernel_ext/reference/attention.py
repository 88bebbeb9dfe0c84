"""Attention over a sliding window and picked compressed entries."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgl_kernel_ext.formats import Q4C, Q8
from sgl_kernel_ext.reference.norm import rotate
from sgl_kernel_ext.rows import Paged, Recent, Rows
from sgl_kernel_ext.weights import Fp8Weight

_TILE_VALUES = 1 << 24  # bounds the entries that are unpacked at once


@dataclass(frozen=True)
class Picked:
    """The compressed entries that each row attends to."""

    entries: Paged  # Q4C records
    picks: Tensor  # int32 [rows, top_k]: min(top_k, visible) entries, ascending, then -1


@dataclass(frozen=True)
class HeadProjection:
    """Attention's output projection: each of `groups` groups of heads goes `down` by itself, and then all go `up`."""

    groups: int
    down: Fp8Weight
    up: Fp8Weight
    round_input: bool  # of `down`


def attend(
    q: Tensor, sink: Tensor, rope: Tensor, rows: Rows, recent: Recent, window: int, picked: Picked | None
) -> Tensor:
    """q [rows, heads, head_dim], not yet rotated -> the same shape, with the rotation undone.

    Every entry is key and value for all heads. A row sees the Q8 records of its last `window` positions, down to its
    floor, and its picks. `sink` is float32 [heads]: one more logit, which has no value.
    """
    entries_per_row = window + (picked.picks.shape[1] if picked else 0)
    tile = max(1, _TILE_VALUES // (entries_per_row * q.shape[2]))
    q = rotate(q, rope, rows.positions)
    out = torch.empty_like(q)
    for start in range(0, len(q), tile):
        part = slice(start, start + tile)
        entries, seen = _entries(rows, part, recent, window, picked)
        out[part] = _softmax_sum(q[part], sink, entries, seen)
    return rotate(out, rope, rows.positions, inverse=True)


def attend_block(q: Tensor, sink: Tensor, rope: Tensor, rows: Rows, recent: Recent, window: int, block: int) -> Tensor:
    """Like `attend`, for sequences of `block` rows each, with no causal mask and no picks.

    Every row sees all of its sequence's fresh records, and the `window` positions before the first of them.
    """
    first = rows[::block]
    positions = first.positions[:, None] - torch.arange(window, 0, -1, device=q.device)
    context = recent.ring[first.slots[:, None], positions % recent.ring.shape[1]]
    entries = Q8.unpack(torch.cat([context, recent.fresh.unflatten(0, (-1, block))], 1))
    queries = rotate(q, rope, rows.positions).view(len(first), -1, q.shape[2])
    out = _softmax_sum(queries, sink.repeat(block), entries, pad(positions >= 0, (0, block), value=True))
    return rotate(out.view(q.shape), rope, rows.positions, inverse=True)


def _softmax_sum(q: Tensor, sink: Tensor, entries: Tensor, seen: Tensor) -> Tensor:
    entries = entries.where(seen[..., None], 0)  # selected, not multiplied: unseen records may hold NaN
    logits = (q.float() @ entries.mT / math.sqrt(q.shape[2])).where(seen[:, None], -torch.inf)
    peak = logits.amax(-1, keepdim=True)
    weights = (logits - peak).exp()
    total = weights.sum(-1, keepdim=True) + (sink[:, None] - peak).exp()
    return (weights.to(q.dtype).float() @ entries / total).to(q.dtype)


def _entries(rows: Rows, part: slice, recent: Recent, window: int, picked: Picked | None) -> tuple[Tensor, Tensor]:
    """The values, float32 [rows, entries, head_dim], and which of them count, bool [rows, entries]."""
    entries = Q8.unpack(recent.look_back(rows, window, part))
    seen = rows.once(_above_floor, window)[part]
    if picked is None:
        return entries, seen
    picks = picked.picks[part]
    records = picked.entries.pool[picked.entries.locate(rows.slots[part, None], picks.clamp_min(0))]
    return torch.cat([entries, Q4C.unpack(records)], 1), torch.cat([seen, picks >= 0], 1)


def _above_floor(rows: Rows, window: int) -> Tensor:
    return torch.arange(window - 1, -1, -1, device=rows.table.device) <= (rows.positions - rows.floors)[:, None]
