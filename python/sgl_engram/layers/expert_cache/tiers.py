"""The three places where an expert can be, and the ways from one to another."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgl_engram.configs.expert_placement import ExpertPlacement
from sgl_engram.layers.expert_cache.disk import DiskReader
from sgl_engram.layers.expert_cache.host_records import HostRecords
from sgl_engram.layers.expert_cache.pool import SlotPool
from sgl_engram.layers.weights import PackedSpec, Weights, WeightSource
from sgl_kernel_ext.reference.expert_cache import NOWHERE, Arrivals, Directory, Moves

Layer = tuple[PackedSpec, PackedSpec]  # up and down

_CODES, _SCALES = slice(0, 4, 2), slice(1, 4, 2)  # among an expert's tensors
_BATCH_BYTES = 128 << 20  # of experts that are on their way through the device as they are loaded


class Tiers:
    """A host that cannot hold every expert holds others than the slots do, and takes in those that are evicted."""

    def __init__(self, placement: ExpertPlacement, layers: Sequence[Layer], weights: Weights) -> None:
        sizes, records, ops, device = placement.sizes, placement.host_records, weights.ops, weights.device
        self._placement, self._ops, self._device = placement, ops, device
        self._experts = [(layer, stack) for layer in layers for stack in range(len(layer[0].stacks))]
        self.pool = SlotPool(placement.gpu_experts, layers[0], ops, device)
        self._host = HostRecords(records, self.pool.tensors, device) if records else None
        self._slot_codes = list(zip(*self.pool.tensors[_CODES], strict=True))
        self._record_codes = list(zip(*self._host.for_copy_engine[_CODES], strict=True)) if self._host else []
        buffers = placement.read_buffers
        self.disk = DiskReader(self.pool, layers[0], buffers, sizes.per_layer) if buffers else None
        self.directory = Directory.empty(sizes.count, placement.gpu_experts, records if self.disk else 0, device)
        if self.disk:
            assert weights.files is not None
            names = [name for layer, stack in self._experts for spec in layer for name in spec.tensor_names(stack)]
            self.disk.repoint(*map(weights.files.map, names))
            weights.follow_files(names, self.disk.repoint, self.disk.check)

    def move(self, moves: Moves) -> Arrivals | None:
        """So that a graph can do it: by the experts' op if the host keeps every expert, and otherwise by kernels."""
        if not self.disk:
            assert self._host
            return Arrivals(self._host.for_kernels, moves.copies)
        finish = self.disk.start(moves.reads)
        self._copy_by_kernel(moves.copies)
        finish()
        return None

    def copy_scales(self, moves: Moves) -> None:
        """They are too small for the copy engine, which takes 4 us to start on each."""
        self._copy_by_kernel(moves.copies, _SCALES)

    def move_by_copy_engine(self, moves: Moves, on_host: Moves) -> None:
        """The rest, given a host copy of `moves` too. A kernel is slower, and takes SMs from the GEMMs beside it."""
        listed, reads = (each[:, each[0] != NOWHERE].T.tolist() for each in on_host)
        finish = self.disk.start(moves.reads[:, : len(reads)]) if self.disk and reads else None
        slots, records = self._slot_codes, self._record_codes
        saves = [(records[saved], slots[slot]) for slot, saved, _ in listed if saved != NOWHERE]
        _copy_views(saves + [(slots[slot], records[fetched]) for slot, _, fetched in listed if fetched != NOWHERE])
        if finish:
            finish()

    def load(self, source: WeightSource) -> None:
        """Fill the slots and the host's records anew. Each expert is read at most once."""
        d, slots, (cached, recorded) = self.directory, self._placement.gpu_experts, self._first_occupants
        for tensor in (d.slot_of, d.record_of, d.slot_owners):
            tensor.fill_(NOWHERE)
        for tensor in (d.scores, d.slot_worth):
            tensor.zero_()
        d.slot_worth[len(cached) :], d.slot_owners[: len(cached)] = -1, self._tensor(cached)
        d.slot_of[cached] = self._tensor(range(len(cached)))
        if self.disk:
            d.record_of[recorded] = self._tensor(range(len(recorded)))
            d.record_owners.copy_(self._tensor(recorded))
        else:
            d.record_of.copy_(self._tensor(range(len(self._experts))) % len(recorded))
        records = d.record_of[cached].tolist()
        if self._host:
            for batch in self._batches(range(len(recorded)), slots):  # the first slots serve to convert them
                self._read(source, [recorded[record] for record in batch], range(len(batch)))
                self._copy_listed([(slot, record, NOWHERE) for slot, record in enumerate(batch)])
            self._copy_listed([(slot, NOWHERE, record) for slot, record in enumerate(records)])
        for batch in self._batches([slot for slot, record in enumerate(records) if record == NOWHERE], slots):
            self._read(source, [cached[slot] for slot in batch], batch)

    @functools.cached_property
    def _first_occupants(self) -> tuple[list[int], list[int]]:
        """Of the slots and of the records. Nothing is known of the experts yet, so each layer gets an even share."""
        placement, shares = self._placement, [stack / len(layer[0].stacks) for layer, stack in self._experts]
        order = sorted(range(len(shares)), key=shares.__getitem__)
        recorded = order[len(order) - placement.host_experts :] if self.disk else range(placement.host_records)
        return sorted(order[: placement.gpu_experts]), sorted(recorded)

    def vacate_last(self, count: int) -> None:
        """Empty the last slots. The experts of least worth go, wherever they are, but first those with a record."""
        d = self.directory
        unsaved = (d.slot_owners >= 0) & (d.record_of[d.slot_owners] < 0)
        last = torch.arange(len(unsaved), device=self._device) >= len(unsaved) - count
        dropped = torch.zeros_like(last).index_fill(0, (d.slot_worth + (unsaved.long() << 32)).argsort()[:count], True)
        sources, targets = (last & ~dropped).nonzero()[:, 0], (dropped & ~last).nonzero()[:, 0]
        copies = torch.stack([targets, torch.full_like(targets, NOWHERE), sources]).int()
        self._ops.copy_experts(self.pool.tensors, self.pool.tensors, pad(copies, (0, 1), value=NOWHERE))
        for by_slot in (d.slot_owners, d.slot_worth):
            by_slot[targets] = by_slot[sources]
            by_slot[last] = -1
        owned = (d.slot_owners >= 0).nonzero()[:, 0]
        d.slot_of.fill_(NOWHERE)[d.slot_owners[owned]] = owned.int()

    def _read(self, source: WeightSource, experts: Sequence[int], slots: Sequence[int]) -> None:
        stored = [spec.empty(len(experts), self._device) for spec in self._experts[0][0]]
        parts = []
        for index, (layer, stack) in enumerate(map(self._experts.__getitem__, experts)):
            for spec, (codes, scales) in zip(layer, stored, strict=True):
                parts += spec.parts([stack], codes[index, None], scales[index, None])
        source.fill(parts)
        self.pool.store([*stored[0], *stored[1]], self._tensor(slots))

    def _batches(self, items: Sequence[int], most: int) -> Iterator[Sequence[int]]:
        size = min(max(_BATCH_BYTES // self._placement.sizes.stored_bytes, 1), most)
        return (items[first : first + size] for first in range(0, len(items), size))

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def _copy_listed(self, copies: Sequence[tuple[int, int, int]]) -> None:
        self._copy_by_kernel(torch.stack([self._tensor(row) for row in zip(*copies, strict=True)]))

    def _copy_by_kernel(self, copies: Tensor, tensors: slice = slice(None)) -> None:
        if self._host:
            self._ops.copy_experts(self.pool.tensors[tensors], self._host.for_kernels[tensors], copies)


def _copy_views(copies: Sequence[tuple[Sequence[Tensor], Sequence[Tensor]]]) -> None:
    """Pairs of a target and its source, in one call, or the GIL would change hands for each."""
    if copies:
        targets, sources = (list(itertools.chain(*side)) for side in zip(*copies, strict=True))
        torch._foreach_copy_(targets, sources, non_blocking=True)
