"""A cache of experts: deciding which ones move between slots, host memory and the disk, and moving them.

Experts are numbered through all layers. An expert may have a slot on the device, a record in host memory, both or
neither. Its worth is how often rows have chosen it, lately and in the long run. Unlike the time of its last use, that
still ranks experts when one step uses more of them than there are slots.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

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
    """Each is int32, with a column for each move, and after the last of them `NOWHERE`."""

    copies: Tensor  # [3, most], for every miss: its slot, the record that saves what was there, and its own record
    reads: Tensor  # [2, most], for those without a record: the slot and the expert. They must follow the copies


class Arrivals(NamedTuple):
    """Copies that the `experts` op is to make, so that a kernel can multiply the weights as they arrive."""

    records: Sequence[Tensor]  # the up matrices' codes and scales, and then the down matrices'
    copies: Tensor  # of `Moves`. Each is of a chosen expert that has a record, and saves nothing

    def copy_into(self, up: Fp4Experts, down: Fp4Experts, copy: Callable[..., None]) -> None:
        """All at once, by a `copy_experts`."""
        copy([up.codes, up.scales, down.codes, down.scales], self.records, self.copies)


def admit_experts(chosen: Tensor, own: range, base: int, directory: Directory, counts: Tensor, scored: bool) -> Moves:
    """Give a slot to each of the `own` experts that `chosen` [rows, top_k] names. The first is `base` in `directory`.

    Those that lack one take the unlocked slots of least worth, of which there must be enough. An evicted expert without
    a record takes the one of least worth, if it is worth more itself. `counts`, int64 [4], gains the hits, and how
    many experts are saved, fetched and read. Unless `scored`, no score changes.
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

    fetched, saved = d.record_of[missing], _give_records(evicted, worth, layer, d)
    copies, reads = torch.stack([taken, saved, fetched]), torch.stack([taken, missing])[:, fetched < 0]
    counts += counts.new_tensor([len(hits), int((saved >= 0).sum()), int((fetched >= 0).sum()), reads.shape[1]])
    most = min(chosen.numel(), len(own))
    return Moves(*(pad(each, (0, most - each.shape[1]), value=NOWHERE) for each in (copies, reads)))


def _give_records(evicted: Tensor, worth: Tensor, layer: slice, d: Directory) -> Tensor:
    """A record whose owner has a slot too is worth least, and the less the longer that owner is likely to stay."""
    owners, given = d.record_owners, torch.full_like(evicted, NOWHERE)
    unsaved = ((evicted >= 0) & (d.record_of[evicted] < 0)).nonzero()[:, 0].tolist()
    if unsaved and len(owners):
        offered = worth[owners].where(d.slot_of[owners] < 0, -1 - worth[owners])
        offered[(owners >= layer.start) & (owners < layer.stop)] = KEPT  # they may be about to be fetched
        for index in unsaved:
            if offered[record := int(offered.argmin())] < worth[expert := int(evicted[index])]:
                d.record_of[owners[record]], d.record_of[expert] = NOWHERE, record
                owners[record], offered[record], given[index] = expert, KEPT, record
    return given


def copy_experts(slots: Sequence[Tensor], records: Sequence[Tensor], copies: Tensor) -> None:
    """Make the `copies` of `Moves`, in which either record may be `NOWHERE`.

    Each tensor is [experts, ...] and contiguous within an expert. The records may be in host memory.
    """
    for slot, saved, fetched in copies.T.tolist():
        for in_slots, in_records in zip(slots, records, strict=True):
            if saved != NOWHERE:
                in_records[saved] = in_slots[slot]
            if fetched != NOWHERE:
                in_slots[slot] = in_records[fetched]


def store_experts(stored: Fp4Experts, pool: Fp4Experts, slots: Tensor) -> None:
    """Put expert i of `stored`, in the checkpoint's layout, into `slots[i]` of `pool`, up to the first `NOWHERE`.

    `pool` has the layout that `prepare_experts` makes, and gets the bytes that it would make.
    """
    for expert, slot in enumerate(slots[slots != NOWHERE].tolist()):
        pool.codes[slot], pool.scales[slot] = stored.codes[expert], stored.scales[expert]
