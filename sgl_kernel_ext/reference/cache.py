"""Making and storing cache records. An input's rows may be strided; its last axis is contiguous.

Packed records cannot hold a NaN or an infinity, so the ops that pack them report one in `non_finite`, int32 [slots]:
a slot's value is lowered to `rows.before` of each of its rows that has one.
"""

from torch import Tensor

from sgl_kernel_ext.formats import Q4C, Q4I, Q8, BlockFormat
from sgl_kernel_ext.reference.norm import rms_norm, rotate
from sgl_kernel_ext.rows import NEVER, Paged, Recent, Rows


def window_records(
    kv: Tensor, norm: Tensor, eps: float, rope: Tensor, rows: Rows, non_finite: Tensor | None = None
) -> Tensor:
    """[rows, head_dim] -> the Q8 records that serve as both key and value."""
    values = rotate(rms_norm(kv, norm, eps), rope, rows.positions)
    _report(values, rows, slice(None), non_finite)
    return Q8.pack(values)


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


def pool_groups(recent: Recent, rows: Rows, ratio: int, norm: Tensor, eps: float) -> Tensor:
    """Pool each row with the `ratio` - 1 before it, by a softmax per channel, and normalise.

    A record is float32 [2 * head_dim]: values, then gates. The result is [rows, head_dim] in the dtype of `norm`.
    It is zero for rows that end no group or write no entry.
    """
    values, gates = recent.look_back(rows, ratio).chunk(2, -1)
    pooled = rms_norm((gates.softmax(1) * values).sum(1).to(norm.dtype), norm, eps)
    return pooled.where(rows.once(_writes, ratio)[:, None], 0)


def _writes(rows: Rows, ratio: int) -> Tensor:
    return ((rows.positions + 1) % ratio == 0) & (rows.positions >= rows.write_from)


def _group_starts(rows: Rows, ratio: int) -> Tensor:
    return rows.positions // ratio * ratio


def _store(
    values: Tensor, rope: Tensor, rows: Rows, paged: Paged, form: BlockFormat, non_finite: Tensor | None
) -> None:
    values = rotate(values, rope, rows.once(_group_starts, paged.ratio))
    writes = rows.once(_writes, paged.ratio).nonzero()[:, 0]
    _report(values, rows, writes, non_finite)
    paged.pool[paged.locate(rows.slots[writes], rows.positions[writes] // paged.ratio)] = form.pack(values)[writes]


def store_compressed(latent: Tensor, rope: Tensor, rows: Rows, paged: Paged, non_finite: Tensor | None = None) -> None:
    """Rows that end a group store `latent` [rows, head_dim] as Q4C, rotated to the group's first position."""
    _store(latent, rope, rows, paged, Q4C, non_finite)


def store_index_keys(
    keys: Tensor, norm: Tensor, eps: float, rope: Tensor, rows: Rows, paged: Paged, non_finite: Tensor | None = None
) -> None:
    """Rows that end a group store `keys` [rows, index_dim] as Q4I, normalised and rotated likewise."""
    _store(rms_norm(keys, norm, eps), rope, rows, paged, Q4I, non_finite)
