"""Dividing a stage's rows among the ranks of an attention group, for work that every rank would otherwise repeat.

An all-reduce of many rows is a reduce-scatter and then an all-gather. Work done between the two is done once for each
row, and not once on each rank. Every op gives a row the same bits at any row count, so dividing changes no result.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, int32
from torch.nn.functional import pad

from sgl_engram.distributed.groups import LONE, Group
from sgl_kernel_ext.transfer import upload

MIN_DIVIDED_ROWS = 1024  # with fewer, the work saved would not pay for the further collectives


@dataclass(frozen=True)
class RowDivision:
    """Rank i has `share` rows from i * share on. Those past the stage's `rows` are padding, and may hold anything."""

    group: Group = LONE
    rows: int = 0
    share: int = 0  # 0 if every rank has all rows

    @classmethod
    def of(cls, group: Group, rows: int, padded: int) -> "RowDivision":
        """`padded` is at least `rows`, and the same in all data-parallel groups."""
        return cls(group, rows, -(-padded // group.size)) if group.size > 1 and padded >= MIN_DIVIDED_ROWS else cls()

    def own(self, whole: Tensor) -> Tensor:
        """[rows, ...] -> this rank's."""
        if not self.share:
            return whole
        return _padded(whole[self.group.rank * self.share :][: self.share], 0, self.share)

    def gather(self, own: Tensor) -> Tensor:
        """This rank's rows -> [rows, ...]."""
        return self.group.all_gather(own).flatten(0, 1)[: self.rows] if self.share else own

    def reduce_scatter(self, partial: Tensor, ranks: Group) -> Tensor:
        """The sum over `ranks`, for this rank's rows. `partial` has the rows of each attention group among them."""
        by_group = partial.unflatten(0, (ranks.size // self.group.size, -1))
        return ranks.reduce_scatter(_padded(by_group, 1, self.group.size * self.share).view(ranks.size, self.share, -1))

    def move(self, own: Tensor, kept: NDArray[np.int64], following: "RowDivision") -> Tensor:
        """Drop all but the ascending `kept` of these divided rows, and give each rank what it has in `following`."""
        ranks, rank, share = np.arange(self.group.size + 1), self.group.rank, following.share
        held = kept.searchsorted(ranks * self.share)  # rank i has the kept rows from held[i] to held[i + 1]
        starts, ends = ranks[:-1] * share, ranks[1:] * share if share else np.full(self.group.size, len(kept))
        sent = [kept[max(start, held[rank]) : min(end, held[rank + 1])] for start, end in zip(starts, ends)]
        outgoing = own.index_select(0, upload(np.concatenate(sent) - rank * self.share, int32, own.device))
        incoming = np.diff(held.clip(starts[rank], ends[rank])).tolist()
        return _padded(self.group.all_to_all(outgoing, list(map(len, sent)), incoming), 0, share or len(kept))


def _padded(tensor: Tensor, axis: int, length: int) -> Tensor:
    missing = length - tensor.shape[axis]
    return pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, missing)) if missing else tensor
