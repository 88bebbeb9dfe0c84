"""The expert cache in Triton. One program plans, and does little unless there is a miss. A few programs copy."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.reference import expert_cache as reference
from sgl_kernel_ext.reference.expert_cache import Directory, Moves
from sgl_kernel_ext.weights import Fp4Experts

_NOWHERE, _KEPT = tl.constexpr(reference.NOWHERE), tl.constexpr(reference.KEPT)
_RECENT_SHIFT, _LASTING_SHIFT = tl.constexpr(reference.RECENT_SHIFT), tl.constexpr(reference.LASTING_SHIFT)
_RECENT_GAIN, _LASTING_GAIN = tl.constexpr(reference.RECENT_GAIN), tl.constexpr(reference.LASTING_GAIN)
_HITS, _SAVES, _FETCHES, _READS = (tl.constexpr(index) for index in range(4))  # among the counts
_PLANNER_WARPS, _FEW_ROUTES = 16, tl.constexpr(8)
_COPIERS, _COPIER_WARPS, _COPIED_WORDS = 32, 8, 4096  # 512 KB in flight, which is 10 us of PCIe 5.0


@triton.jit
def _count_uses(
    chosen: tl.tensor, routes: tl.tensor, first: tl.tensor, count: tl.tensor, uses: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many routes chose each expert here, and how many chose one anywhere."""
    lanes, used, anywhere = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32), tl.zeros([], tl.int32)
    if routes <= _FEW_ROUTES:  # every thread reads them all, which spares two trips to memory
        for route in tl.static_range(_FEW_ROUTES):
            expert = tl.load(chosen + route, route < routes, other=-1)
            used += (lanes == expert - first).to(tl.int32)
            anywhere += (expert >= 0).to(tl.int32)
    else:
        real, start = tl.zeros([BLOCK], tl.int32), 0
        while start < routes:
            choice = tl.load(chosen + start + lanes, start + lanes < routes, other=-1)
            tl.atomic_add(uses + choice - first, 1, (choice >= first) & (choice < first + count), sem="relaxed")
            real += (choice >= 0).to(tl.int32)
            start += BLOCK
        tl.debug_barrier()
        used, anywhere = tl.atomic_xchg(uses + lanes, 0, lanes < count, sem="relaxed"), tl.sum(real)
    return tl.where(lanes < count, used, 0), anywhere


@triton.jit
def _count(total: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(mask.to(tl.int32)).to(tl.int64), sem="relaxed")


@triton.jit
def _take_slots(missing: tl.tensor, slot_worth: tl.tensor, locked: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The slot of least worth for the first that is missing, and so on. Each takes a microsecond, and its copy 400."""
    slots = tl.arange(0, triton.next_power_of_2(SLOTS))
    free = tl.load(locked + slots, slots < SLOTS, other=1) == 0
    offered = tl.where(free, tl.load(slot_worth + slots, slots < SLOTS), _KEPT)
    turns, taken = tl.cumsum(missing.to(tl.int32)), tl.full(missing.shape, _NOWHERE, tl.int32)
    turn, last = 1, tl.max(turns)
    while turn <= last:
        least = tl.argmin(offered, 0)
        offered = tl.where(slots == least, _KEPT, offered)
        taken = tl.where(missing & (turns == turn), least, taken)
        turn += 1
    return taken


@triton.jit
def _worth_of(experts: tl.tensor, real: tl.tensor, scores: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    return tl.load(scores + experts, real, other=0) + tl.load(scores + EXPERTS + experts, real, other=0)


@triton.jit
def _take_records(
    evicted: tl.tensor,
    unsaved: tl.tensor,
    base: tl.tensor,
    count: tl.tensor,
    slot_of: tl.tensor,
    scores: tl.tensor,
    record_owners: tl.tensor,
    EXPERTS: tl.constexpr,
    RECORDS: tl.constexpr,
) -> tl.tensor:
    """A record or none for each of the `evicted` that is `unsaved`."""
    records = tl.arange(0, triton.next_power_of_2(RECORDS))
    owners = tl.load(record_owners + records, records < RECORDS, other=base)
    offered = _worth_of(owners, records < RECORDS, scores, EXPERTS)
    offered = tl.where(tl.load(slot_of + owners) < 0, offered, -1 - offered)
    offered = tl.where((owners >= base) & (owners < base + count), _KEPT, offered)
    worth, turns = _worth_of(evicted, unsaved, scores, EXPERTS), tl.cumsum(unsaved.to(tl.int32))
    taken, turn, last = tl.full(evicted.shape, _NOWHERE, tl.int32), 1, tl.max(turns)
    while turn <= last:
        price, least = tl.min(offered, 0, return_indices=True)
        takes = unsaved & (turns == turn) & (price < worth)
        offered = tl.where((records == least) & (tl.max(takes.to(tl.int32)) > 0), _KEPT, offered)
        taken = tl.where(takes, least, taken)
        turn += 1
    return taken


@triton.jit(
    do_not_specialize=["routes", "top_k", "first", "count", "base", "scored", "most"],
    do_not_specialize_on_alignment=["chosen"],
)
def _admit(
    chosen: tl.tensor,
    routes: tl.tensor,
    top_k: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    base: tl.tensor,
    scored: tl.tensor,
    moves: tl.tensor,
    most: tl.tensor,
    counts: tl.tensor,
    slot_of: tl.tensor,
    record_of: tl.tensor,
    scores: tl.tensor,
    uses: tl.tensor,
    slot_owners: tl.tensor,
    slot_worth: tl.tensor,
    locked: tl.tensor,
    record_owners: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    RECORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Threads read what others have written, so each phase ends with a barrier."""
    lanes = tl.arange(0, BLOCK)
    experts, real = base + lanes, lanes < count
    pdl_wait(PDL)
    slots = tl.load(slot_of + experts, real, other=_NOWHERE)
    recent, lasting = tl.load(scores + experts, real), tl.load(scores + EXPERTS + experts, real)
    for row in tl.static_range(5):  # the copies, and then the reads
        tl.store(moves + row * most + lanes, _NOWHERE, lanes < most)
    used, real_routes = _count_uses(chosen, routes, first, count, uses + base, BLOCK)
    rows = tl.cdiv(real_routes, top_k)
    if (scored != 0) & (rows > 0):
        recent += used * (_RECENT_GAIN // rows) + (-recent >> _RECENT_SHIFT)
        lasting += used * (_LASTING_GAIN // rows) + (-lasting >> _LASTING_SHIFT)
        tl.store(scores + experts, recent, real)
        tl.store(scores + EXPERTS + experts, lasting, real)
    worth, hit, missing = recent + lasting, (used > 0) & (slots >= 0), (used > 0) & (slots < 0)
    tally = tl.sum(hit.to(tl.int32) + (missing.to(tl.int32) << 16))
    tl.atomic_add(counts + _HITS, (tally & 0xFFFF).to(tl.int64), sem="relaxed")
    tl.store(slot_worth + slots, tl.where(hit & (tally > 0xFFFF), _KEPT, worth), slots >= 0)
    if tally > 0xFFFF:
        records = tl.load(record_of + experts, missing)
        tl.debug_barrier()
        taken = _take_slots(missing, slot_worth, locked, SLOTS)
        evicted = tl.load(slot_owners + taken, missing, other=_NOWHERE)
        tl.debug_barrier()
        tl.store(slot_of + evicted, _NOWHERE, evicted >= 0)
        tl.store(slot_of + experts, taken, missing)
        tl.store(slot_owners + taken, experts, missing)
        tl.store(slot_worth + tl.where(missing, taken, slots), worth, used > 0)
        unrecorded = missing & (records < 0)
        copy = moves + tl.cumsum(missing.to(tl.int32)) - 1
        tl.store(copy, taken, missing)
        tl.store(copy + 2 * most, records, missing)
        _count(counts + _FETCHES, missing & (records >= 0))
        read = moves + 3 * most + tl.cumsum(unrecorded.to(tl.int32)) - 1
        tl.store(read, taken, unrecorded)
        tl.store(read + most, experts, unrecorded)
        _count(counts + _READS, unrecorded)
        if RECORDS > 0:
            unsaved = tl.load(record_of + evicted, evicted >= 0, other=0) < 0
            tl.debug_barrier()
            if tl.max(unsaved.to(tl.int32)) > 0:
                given = _take_records(evicted, unsaved, base, count, slot_of, scores, record_owners, EXPERTS, RECORDS)
                dropped = tl.load(record_owners + given, given >= 0)
                tl.debug_barrier()
                tl.store(record_of + dropped, _NOWHERE, given >= 0)
                tl.store(record_of + evicted, given, given >= 0)
                tl.store(record_owners + given, evicted, given >= 0)
                tl.store(copy + most, given, missing)
                _count(counts + _SAVES, given >= 0)


def admit_experts(chosen: Tensor, own: range, base: int, directory: Directory, counts: Tensor, scored: bool) -> Moves:
    most = min(chosen.numel(), len(own))
    moves = chosen.new_empty(5, most)
    routing = (chosen.contiguous(), chosen.numel(), chosen.shape[1], own.start, len(own), base, int(scored))
    sizes = map(len, (directory.slot_of, directory.slot_owners, directory.record_owners))
    block = max(triton.next_power_of_2(len(own)), 32 * _PLANNER_WARPS)
    _admit[(1,)](
        *routing, moves, most, counts, *vars(directory).values(), *sizes, block,
        num_warps=_PLANNER_WARPS, **pdl_launch(),
    )  # fmt: skip
    return Moves(moves[:3], moves[3:])


@triton.jit(do_not_specialize=["most"], do_not_specialize_on_alignment=["slots", "saves", "fetches"])
def _copy(
    in_slots: tl.tensor,
    in_records: tl.tensor,
    slots: tl.tensor,
    saves: tl.tensor | None,
    fetches: tl.tensor | None,
    most: tl.tensor,
    SLOT_STRIDES: tl.constexpr,
    RECORD_STRIDES: tl.constexpr,
    SIZES: tl.constexpr,
    WORDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A thread saves the words that it replaces, so the link carries both experts at once, one in each direction."""
    pdl_wait(PDL)
    move, slot = 0, tl.load(slots)
    while slot != _NOWHERE:
        saved = tl.full([], _NOWHERE, tl.int32) if saves is None else tl.load(saves + move)
        fetched = move if fetches is None else tl.load(fetches + move)
        for part in tl.static_range(len(SIZES)):
            held = in_slots[part] + slot * tl.full([], SLOT_STRIDES[part], tl.int64)
            stride, chunk = tl.full([], RECORD_STRIDES[part], tl.int64), tl.program_id(0)
            while chunk * WORDS < SIZES[part]:
                words = chunk * WORDS + tl.arange(0, WORDS)
                leaves, comes = (words < SIZES[part]) & (saved >= 0), (words < SIZES[part]) & (fetched >= 0)
                old = tl.load(held + words, leaves)
                new = tl.load(in_records[part] + fetched * stride + words, comes, volatile=True)  # the host may write
                tl.store(in_records[part] + saved * stride + words, old, leaves)
                tl.store(held + words, new, comes)
                chunk += tl.num_programs(0)
        move += 1
        slot = tl.load(slots + move, move < most, other=_NOWHERE)


def _launch_copy(
    in_slots: Sequence[Tensor],
    in_records: Sequence[Tensor],
    slots: Tensor,
    saves: Tensor | None = None,
    fetches: Tensor | None = None,
) -> None:
    """Without `fetches`, the records are taken in order."""
    sides = [tuple(each.flatten(1).view(torch.int32) for each in side) for side in (in_slots, in_records)]
    strides = (tuple(each.stride(0) for each in side) for side in sides)
    sizes = tuple(each.shape[1] for each in sides[0])
    _copy[(min(_COPIERS, triton.cdiv(max(sizes), _COPIED_WORDS)),)](
        *sides, slots, saves, fetches, len(slots), *strides, sizes, _COPIED_WORDS,
        num_warps=_COPIER_WARPS, **pdl_launch(),
    )  # fmt: skip


def copy_experts(slots: Sequence[Tensor], records: Sequence[Tensor], copies: Tensor) -> None:
    _launch_copy(slots, records, *copies)


def store_experts(stored: Fp4Experts, pool: Fp4Experts, slots: Tensor) -> None:
    _launch_copy((pool.codes, pool.scales), (stored.codes, stored.scales), slots)
