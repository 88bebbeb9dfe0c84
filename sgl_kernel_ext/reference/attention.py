"""Attention over a sliding window and picked compressed entries."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgl_kernel_ext.formats import Q4C, Q8, RecordFormat
from sgl_kernel_ext.reference.norm import head_norm, rotate
from sgl_kernel_ext.rows import Paged, Recent, Rows
from sgl_kernel_ext.weights import Fp8Weight

_TILE_VALUES = 1 << 24  # bounds the entries that are unpacked at once


@dataclass(frozen=True)
class Picked:
    """The compressed entries that each row attends to."""

    entries: Paged
    picks: Tensor | None  # int32 [rows, top_k]: min(top_k, visible) entries, ascending, then -1. None for all visible
    form: RecordFormat = Q4C  # of the entries


@dataclass(frozen=True)
class HeadProjection:
    """Attention's output projection: each of `groups` groups of heads goes `down` by itself, and then all go `up`."""

    groups: int
    down: Fp8Weight
    up: Fp8Weight
    round_input: bool  # of `down`


def attend(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    picked: Picked | None,
    form: RecordFormat = Q8,
    q_eps: float | None = None,
) -> Tensor:
    """q [rows, heads, head_dim], not yet rotated -> the same shape, with the rotation undone.

    Every entry is key and value for all heads. A row sees the records of its last `window` positions, which are in
    `form`, down to its floor, and its picks. `sink` is float32 [heads]: one more logit, which has no value. With
    `q_eps`, each head takes `head_norm` before it is rotated.
    """
    picks = None if picked is None else _picks(picked, rows)
    entries_per_row = window + (0 if picks is None else picks.shape[1])
    tile = max(1, _TILE_VALUES // (entries_per_row * q.shape[2]))
    q = _queries(q, rope, rows, q_eps)
    out = torch.empty_like(q)
    for start in range(0, len(q), tile):
        part = slice(start, start + tile)
        entries, seen = form.unpack(recent.look_back(rows, window, part)), rows.once(_above_floor, window)[part]
        if picked is not None and picks is not None:
            records = picked.entries.pool[picked.entries.locate(rows.slots[part, None], picks[part].clamp_min(0))]
            entries, seen = torch.cat([entries, picked.form.unpack(records)], 1), torch.cat([seen, picks[part] >= 0], 1)
        out[part] = _softmax_sum(q[part], sink, entries, seen)
    return rotate(out, rope, rows.positions, inverse=True)


def attend_block(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    block: int,
    form: RecordFormat = Q8,
    q_eps: float | None = None,
) -> Tensor:
    """Like `attend`, for sequences of `block` rows each, with no causal mask and no picks.

    Every row sees all of its sequence's fresh records, and the `window` positions before the first of them.
    """
    first = rows[::block]
    positions = first.positions[:, None] - torch.arange(window, 0, -1, device=q.device)
    context = recent.ring[first.slots[:, None], positions % recent.ring.shape[1]]
    entries = form.unpack(torch.cat([context, recent.fresh.unflatten(0, (-1, block))], 1))
    queries = _queries(q, rope, rows, q_eps).view(len(first), -1, q.shape[2])
    out = _softmax_sum(queries, sink.repeat(block), entries, pad(positions >= 0, (0, block), value=True))
    return rotate(out.view(q.shape), rope, rows.positions, inverse=True)


def _softmax_sum(q: Tensor, sink: Tensor, entries: Tensor, seen: Tensor) -> Tensor:
    entries = entries.where(seen[..., None], 0)  # selected, not multiplied: unseen records may hold NaN
    logits = (q.float() @ entries.mT / math.sqrt(q.shape[2])).where(seen[:, None], -torch.inf)
    peak = logits.amax(-1, keepdim=True)
    weights = (logits - peak).exp()
    total = weights.sum(-1, keepdim=True) + (sink[:, None] - peak).exp()
    return (weights.to(q.dtype).float() @ entries / total).to(q.dtype)


def _queries(q: Tensor, rope: Tensor, rows: Rows, eps: float | None) -> Tensor:
    return rotate(q if eps is None else head_norm(q, eps), rope, rows.positions)


def _picks(picked: Picked, rows: Rows) -> Tensor:
    if picked.picks is not None:
        return picked.picks
    visible = picked.entries.visible(rows)
    every = torch.arange(max([0, *visible.tolist()]), device=visible.device)
    return every.where(every < visible[:, None], -1)


def _above_floor(rows: Rows, window: int) -> Tensor:
    return torch.arange(window - 1, -1, -1, device=rows.table.device) <= (rows.positions - rows.floors)[:, None]
