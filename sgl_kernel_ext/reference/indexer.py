"""The indexer: score compressed entries, and pick the best entries or blocks of them.

Scores are [rows, columns]. Column c is entry c, or with candidates, entry c % size of the row's candidate block
c // size. Either way the columns that a row can see come first, and the others hold anything.
Ties go to the lowest index. Picks are valid even for a row of NaN.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgl_kernel_ext.formats import Q4I
from sgl_kernel_ext.reference.norm import hadamard_rotate, rotate
from sgl_kernel_ext.rows import Paged, Rows

_TILE_VALUES = 1 << 24  # bounds the keys and the per-head scores that exist at once


@dataclass(frozen=True)
class Candidates:
    """The blocks of entries that each row may pick from."""

    blocks: Tensor  # int32 [rows, count], from `pick_blocks`: ascending, ending in the newest block, then -1
    size: int

    def entries(self) -> Tensor:
        """[rows, count * size]: the entry of each column, negative past the last block."""
        return (self.blocks[..., None] * self.size + torch.arange(self.size, device=self.blocks.device)).flatten(1)


def seen_columns(columns: int, visible: Tensor, candidates: Candidates | None) -> Tensor:
    """bool [rows, columns]."""
    entries = candidates.entries() if candidates else torch.arange(columns, device=visible.device)
    return (entries >= 0) & (entries < visible[:, None])


def index_queries(q: Tensor, rope: Tensor, rows: Rows, hadamard: bool = False) -> Tensor:
    """[rows, heads, index_dim] -> the same, rotated, then by `hadamard_rotate` if asked, and rounded to Q4I."""
    q = rotate(q, rope, rows.positions)
    return Q4I.round(hadamard_rotate(q) if hadamard else q)


def index_scores(
    queries: Tensor, weights: Tensor, rows: Rows, keys: Paged, columns: int, candidates: Candidates | None
) -> Tensor:
    """Sum over heads of weights [rows, heads] / sqrt(heads * index_dim) * relu(query . key).

    No row sees more than `columns`, which with candidates is count * size. Under a CUDA graph it is the most that
    any context could need, so a kernel's work must follow what the rows see. `rows` may be a slice of a batch.
    """
    dtype, (_, heads, dim) = queries.dtype, queries.shape
    weights = weights * (heads * dim) ** -0.5
    scores = queries.new_zeros(len(rows), columns)
    entries = torch.arange(max([1, *keys.visible(rows).tolist()]), device=queries.device)
    tile = max(1, _TILE_VALUES // (max(heads, dim) * len(entries)))
    for part in (slice(start, start + tile) for start in range(0, len(rows), tile)):
        slots, sequences = rows.slots[part].unique(return_inverse=True)
        values = Q4I.unpack(keys.pool[keys.locate(slots[:, None], entries)])
        values = values.index_select(0, sequences) if len(slots) > 1 else values[0]  # spares a copy for each row
        per_head = (queries[part].float() @ values.mT).to(dtype).relu() * weights[part, :, None]
        summed = per_head.float().sum(1).to(dtype)
        if candidates:
            wanted = Candidates(candidates.blocks[part], candidates.size).entries()
            summed = summed.gather(1, wanted.clamp(0, len(entries) - 1))
        scores[part, : summed.shape[1]] = summed
    return scores


def _best(scores: Tensor, seen: Tensor, count: int) -> Tensor:
    """int64 [rows, count]: the best seen columns, ascending, then -1."""
    columns = scores.shape[1]
    ranked = scores.float().nan_to_num(0, torch.inf).where(seen, -torch.inf).argsort(descending=True, stable=True)
    best = ranked[:, :count]
    best = best.where(seen.gather(1, best), columns).sort().values
    return pad(best.where(best < columns, -1), (0, count - best.shape[1]), value=-1)


def pick_entries(scores: Tensor, rows: Rows, ratio: int, count: int, candidates: Candidates | None) -> Tensor:
    """int32 [rows, count]: each row's best entries, ascending, then -1."""
    best = _best(scores, seen_columns(scores.shape[1], (rows.positions + 1) // ratio, candidates), count)
    if candidates:
        best = candidates.entries().gather(1, best.clamp_min(0)).where(best >= 0, -1)
    return best.int()


def pick_blocks(scores: Tensor, rows: Rows, ratio: int, size: int, count: int) -> Tensor:
    """int32 [rows, count]: the newest block and the blocks whose best entries are best, ascending, then -1."""
    visible = (rows.positions + 1) // ratio
    scores = pad(scores.float(), (0, -scores.shape[1] % size))
    best = scores.unflatten(1, (-1, size)).amax(-1).nan_to_num(0)
    blocks = torch.arange(best.shape[1], device=best.device)
    newest = (visible[:, None] - 1) // size
    return _best(best.where(blocks != newest, torch.inf), blocks <= newest, count).int()
