"""Making and storing cache records. An input's rows may be strided; its last axis is contiguous."""

from torch import Tensor

from sgl_kernel_ext.formats import Q4C, Q4I, Q8
from sgl_kernel_ext.reference.norm import rms_norm, rotate
from sgl_kernel_ext.rows import Paged, Recent, Rows


def window_records(kv: Tensor, norm: Tensor, eps: float, rope: Tensor, rows: Rows) -> Tensor:
    """[rows, head_dim] -> the Q8 records that serve as both key and value."""
    return Q8.pack(rotate(rms_norm(kv, norm, eps), rope, rows.positions))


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


def _store(records: Tensor, rows: Rows, paged: Paged) -> None:
    writes = rows.once(_writes, paged.ratio).nonzero()[:, 0]
    paged.pool[paged.locate(rows.slots[writes], rows.positions[writes] // paged.ratio)] = records[writes]


def store_compressed(latent: Tensor, rope: Tensor, rows: Rows, paged: Paged) -> None:
    """Rows that end a group store `latent` [rows, head_dim] as Q4C, rotated to the group's first position."""
    _store(Q4C.pack(rotate(latent, rope, rows.once(_group_starts, paged.ratio))), rows, paged)


def store_index_keys(keys: Tensor, norm: Tensor, eps: float, rope: Tensor, rows: Rows, paged: Paged) -> None:
    """Rows that end a group store `keys` [rows, index_dim] as Q4I, normalised and rotated likewise."""
    _store(Q4I.pack(rotate(rms_norm(keys, norm, eps), rope, rows.once(_group_starts, paged.ratio))), rows, paged)
