"""A cache of experts: deciding which ones move between slots, host memory and the disk, and moving them.

Experts are numbered through all layers. An expert may have a slot on the device, a record in host memory, both or
neither. Its worth is how often rows have chosen it, lately and in the long run. Unlike the time of its last use, that
still ranks experts when one step uses more of them than there are slots.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sgl_kernel_ext.weights import Fp4Experts

NOWHERE = -1  # as a slot, a record or an owner

# Each use of a layer takes 2^-shift off its experts' two scores: they halve in 2.4 and in 177 steps.
RECENT_SHIFT, LASTING_SHIFT = 2, 8
RECENT_GAIN, LASTING_GAIN = 1 << 22, 1 << 17  # of an expert that every row chooses
KEPT = 2**31 - 1  # a worth that is never given up


@dataclass(frozen=True)
class Directory:
    """Where every expert is. All of it is int32, on the device."""

    slot_of: Tensor  # [experts]
    record_of: Tensor  # [experts]
    scores: Tensor  # [2, experts]: recent and lasting
    uses: Tensor  # [experts]: a kernel's scratch, which is zero between calls
    slot_owners: Tensor  # [slots]
    slot_worth: Tensor  # [slots]: the sum of the owner's scores, or -1 without one
    locked: Tensor  # [slots]: nonzero for one that must not be taken
    record_owners: Tensor  # [records that may be given to other experts]

    @classmethod
    def empty(cls, experts: int, slots: int, changing_records: int, device: torch.device) -> Self:
        def full(value: int, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=device)

        by_expert = full(NOWHERE, experts), full(NOWHERE, experts), full(0, 2, experts), full(0, experts)
        return cls(*by_expert, full(NOWHERE, slots), full(-1, slots), full(0, slots), full(NOWHERE, changing_records))


class Moves(NamedTuple):
    """Each is int32 [2, most]: sources above targets, and after the last of them `NOWHERE`."""

    write_backs: Tensor  # slots to records; these must come first
    fetches: Tensor  # records to slots
    reads: Tensor  # experts on disk to slots


def admit_experts(chosen: Tensor, own: range, base: int, directory: Directory, counts: Tensor, scored: bool) -> Moves:
    """Give a slot to each of the `own` experts that `chosen` [rows, top_k] names. The first is `base` in `directory`.

    Those that lack one take the unlocked slots of least worth, of which there must be enough. An evicted expert without
    a record takes the one of least worth, if it is worth more itself. `counts`, int64 [4], gains the hits and the
    three kinds of moves. Unless `scored`, no score changes.
    """
    d, layer = directory, slice(base, base + len(own))
    local = chosen.flatten() - own.start
    uses = local[(local >= 0) & (local < len(own))].bincount(minlength=len(own)).int()
    if scored and (rows := -(-int((chosen >= 0).sum()) // chosen.shape[1])):
        rates = (RECENT_SHIFT, RECENT_GAIN), (LASTING_SHIFT, LASTING_GAIN)
        for scores, (shift, gain) in zip(d.scores[:, layer], rates, strict=True):
            scores += uses * (gain // rows) + (-scores >> shift)
    worth, slots = d.scores.sum(0, dtype=torch.int32), d.slot_of[layer]
    d.slot_worth[slots[slots >= 0]] = worth[layer][slots >= 0]

    hits, missing = slots[(uses > 0) & (slots >= 0)], base + ((uses > 0) & (slots < 0)).nonzero()[:, 0].int()
    offered = d.slot_worth.where(d.locked == 0, KEPT).index_fill(0, hits.long(), KEPT)
    taken = offered.argsort(stable=True)[: len(missing)].int()
    evicted = d.slot_owners[taken]
    d.slot_of[evicted[evicted >= 0]] = NOWHERE
    d.slot_of[missing], d.slot_owners[taken], d.slot_worth[taken] = taken, missing, worth[missing]

    records, unsaved = d.record_of[missing], (evicted >= 0) & (d.record_of[evicted] < 0)
    lists = (
        _give_records(evicted[unsaved], taken[unsaved], worth, layer, d),
        torch.stack([records, taken])[:, records >= 0],
        torch.stack([missing, taken])[:, records < 0],
    )
    counts += counts.new_tensor([len(hits), *(pairs.shape[1] for pairs in lists)])
    moves = chosen.new_full((3, 2, min(chosen.numel(), len(own))), NOWHERE)
    for padded, pairs in zip(moves, lists, strict=True):
        padded[:, : pairs.shape[1]] = pairs
    return Moves(*moves)


def _give_records(evicted: Tensor, slots: Tensor, worth: Tensor, layer: slice, d: Directory) -> Tensor:
    """A record whose owner has a slot too is worth least, and the less the longer that owner is likely to stay."""
    owners, pairs = d.record_owners, list[tuple[int, int]]()
    if len(evicted) and len(owners):
        offered = worth[owners].where(d.slot_of[owners] < 0, -1 - worth[owners])
        offered[(owners >= layer.start) & (owners < layer.stop)] = KEPT  # they may be about to be fetched
        for expert, slot in zip(evicted.tolist(), slots.tolist(), strict=True):
            if offered[record := int(offered.argmin())] < worth[expert]:
                d.record_of[owners[record]], d.record_of[expert] = NOWHERE, record
                owners[record], offered[record] = expert, KEPT
                pairs.append((slot, record))
    return slots.new_tensor(pairs).view(-1, 2).T


def copy_experts(sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Tensor) -> None:
    """Make one list of `Moves`. Each tensor is [experts, ...] and contiguous within an expert, maybe in host memory."""
    for source, target in pairs.T.tolist():
        if target != NOWHERE:
            for read, written in zip(sources, targets, strict=True):
                written[target] = read[source]


def store_experts(stored: Fp4Experts, pool: Fp4Experts, slots: Tensor) -> None:
    """Put expert i of `stored`, in the checkpoint's layout, into `slots[i]` of `pool`, up to the first `NOWHERE`.

    `pool` has the layout that `prepare_experts` makes, and gets the bytes that it would make.
    """
    order = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
    copy_experts((stored.codes, stored.scales), (pool.codes, pool.scales), torch.stack([order, slots]))
