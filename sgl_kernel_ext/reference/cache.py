"""Making and storing cache records. An input's rows may be strided; its last axis is contiguous.

Packed records cannot hold a NaN or an infinity, so the ops that pack them report one in `non_finite`, int32 [slots]:
a slot's value is lowered to `rows.before` of each of its rows that has one.
"""

import torch
from torch import Tensor

from sgl_kernel_ext.formats import Q4C, Q4I, Q8, RecordFormat
from sgl_kernel_ext.reference.norm import hadamard_rotate, rms_norm, rotate
from sgl_kernel_ext.rows import NEVER, Paged, Recent, Rows


def window_records(
    kv: Tensor,
    norm: Tensor,
    eps: float,
    rope: Tensor,
    rows: Rows,
    non_finite: Tensor | None = None,
    form: RecordFormat = Q8,
) -> Tensor:
    """[rows, head_dim] -> the records that serve as both key and value."""
    values = rotate(rms_norm(kv, norm, eps), rope, rows.positions)
    _report(values, rows, slice(None), non_finite)
    return form.pack(values)


def _report(values: Tensor, rows: Rows, packed: Tensor | slice, non_finite: Tensor | None) -> None:
    if non_finite is not None:
        faulty = rows.before[packed].masked_fill(values[packed].isfinite().all(-1), NEVER)
        non_finite.scatter_reduce_(0, rows.slots[packed].long(), faulty, "amin")


def store_recent(recent: Recent, rows: Rows) -> None:
    """Move each sequence's last fresh records into its ring, once nothing needs the ones that they replace."""
    kept, places = rows.once(_ring_places, recent.ring.shape[1])
    recent.ring[places] = recent.fresh.index_select(0, kept)


def _ring_places(rows: Rows, size: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    kept = (rows.after < size).nonzero()[:, 0]
    return kept, (rows.slots[kept].long(), rows.positions[kept].long() % size)


def pool_groups(
    recent: Recent, rows: Rows, ratio: int, norm: Tensor, eps: float, bias: Tensor | None = None, overlap: bool = False
) -> Tensor:
    """Pool each row with the `ratio` - 1 before it, by a softmax per channel, and normalise.

    A record is float32 [2 * channels]: values, then gates. Both tensors of `recent` may be columns of wider ones.
    `bias`, float32 [ratio, channels], is added to a gate by its position in its group. With `overlap`, a record has
    twice the result's channels: a group's own positions bring their last half, and the group before, if any, its first.

    The result is [rows, width] in the dtype of `norm`. It is zero for rows that end no group or write no entry.
    """
    writes, groups = rows.once(_writers, ratio), 2 if overlap else 1
    values, gates = recent.look_back(rows, groups * ratio, writes).chunk(2, -1)
    if bias is not None:
        gates = gates + bias.repeat(groups, 1)
    if overlap:
        exists = (rows.positions[writes] >= ratio)[:, None, None]
        values, gates = (
            torch.cat([each[:, :ratio, : len(norm)].where(exists, absent), each[:, ratio:, len(norm) :]], 1)
            for each, absent in ((values, 0), (gates, -torch.inf))
        )
    pooled = rms_norm((gates.softmax(1) * values).sum(1).to(norm.dtype), norm, eps)
    return norm.new_zeros(len(rows), len(norm)).index_copy_(0, writes, pooled)


def _writers(rows: Rows, ratio: int) -> Tensor:
    """The indexes of the rows that write an entry."""
    return (((rows.positions + 1) % ratio == 0) & (rows.positions >= rows.write_from)).nonzero()[:, 0]


def _group_starts(rows: Rows, ratio: int) -> Tensor:
    return rows.positions // ratio * ratio


def _store(values: Tensor, rows: Rows, paged: Paged, form: RecordFormat, non_finite: Tensor | None) -> None:
    writes = rows.once(_writers, paged.ratio)
    _report(values, rows, writes, non_finite)
    paged.pool[paged.locate(rows.slots[writes], rows.positions[writes] // paged.ratio)] = form.pack(values)[writes]


def store_compressed(
    latent: Tensor, rope: Tensor, rows: Rows, paged: Paged, non_finite: Tensor | None = None, form: RecordFormat = Q4C
) -> None:
    """Rows that end a group store `latent` [rows, head_dim], rotated to the group's first position."""
    _store(rotate(latent, rope, rows.once(_group_starts, paged.ratio)), rows, paged, form, non_finite)


def store_index_keys(
    keys: Tensor,
    norm: Tensor | None,
    eps: float,
    rope: Tensor,
    rows: Rows,
    paged: Paged,
    non_finite: Tensor | None = None,
    hadamard: bool = False,
) -> None:
    """Rows that end a group store `keys` [rows, index_dim] as Q4I.

    They are normalised if there is a `norm`, rotated likewise, and then by `hadamard_rotate` if asked.
    """
    keys = rotate(keys if norm is None else rms_norm(keys, norm, eps), rope, rows.once(_group_starts, paged.ratio))
    _store(hadamard_rotate(keys) if hadamard else keys, rows, paged, Q4I, non_finite)
