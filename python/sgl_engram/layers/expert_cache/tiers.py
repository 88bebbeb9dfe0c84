"""The three places where an expert can be, and the ways from one to another."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from sgl_engram.configs.expert_placement import ExpertPlacement
from sgl_engram.layers.expert_cache.disk import DiskReader
from sgl_engram.layers.expert_cache.host_records import HostRecords
from sgl_engram.layers.expert_cache.pool import SlotPool
from sgl_engram.layers.weights import PackedSpec, Weights, WeightSource
from sgl_kernel_ext.reference.expert_cache import NOWHERE, Directory, Moves

Layer = tuple[PackedSpec, PackedSpec]  # up and down

_BATCH_BYTES = 128 << 20  # of experts that are on their way through the device as they are loaded


class Tiers:
    """A host that cannot hold every expert holds others than the slots do, and takes in those that are evicted."""

    def __init__(self, placement: ExpertPlacement, layers: Sequence[Layer], weights: Weights) -> None:
        sizes, records, ops, device = placement.sizes, placement.host_records, weights.ops, weights.device
        self._placement, self._ops, self._device = placement, ops, device
        self._experts = [(layer, stack) for layer in layers for stack in range(len(layer[0].stacks))]
        self.pool = SlotPool(placement.gpu_experts, layers[0], ops, device)
        self._host = HostRecords(records, self.pool.tensors, device) if records else None
        buffers = placement.read_buffers
        self.disk = DiskReader(self.pool, layers[0], buffers, sizes.per_layer) if buffers else None
        self.directory = Directory.empty(sizes.count, placement.gpu_experts, records if self.disk else 0, device)
        if self.disk:
            assert weights.files is not None
            names = [name for layer, stack in self._experts for spec in layer for name in spec.tensor_names(stack)]
            self.disk.repoint(*map(weights.files.map, names))
            weights.follow_files(names, self.disk.repoint, self.disk.check)

    def move(self, moves: Moves) -> None:
        """By kernels, so that a graph can do it."""
        finish = self.disk.start(moves.reads) if self.disk else None
        if self._host and self.disk:
            self._ops.copy_experts(self.pool.tensors, self._host.for_kernels, moves.write_backs)
        if self._host:
            self._ops.copy_experts(self._host.for_kernels, self.pool.tensors, moves.fetches)
        if finish:
            finish()

    def move_by_copy_engine(self, moves: Moves, on_host: Moves) -> None:
        """The same, given a host copy too. A kernel would take SMs from the GEMMs that run beside it."""
        write_backs, fetches, reads = (pairs[:, pairs[1] != NOWHERE].T.tolist() for pairs in on_host)
        finish = self.disk.start(moves.reads[:, : len(reads)]) if self.disk and reads else None
        if self._host:
            slots, records = self._views
            copies = [(records[to], slots[at]) for at, to in write_backs]
            copies += [(slots[to], records[at]) for at, to in fetches]
            if copies:  # in one call, or the GIL would change hands for each
                targets, sources = (list(itertools.chain(*side)) for side in zip(*copies, strict=True))
                torch._foreach_copy_(targets, sources, non_blocking=True)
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
                self._ops.copy_experts(self.pool.tensors, self._host.for_kernels, self._pairs(enumerate(batch)))
            if fetches := [(record, slot) for slot, record in enumerate(records) if record != NOWHERE]:
                self._ops.copy_experts(self._host.for_kernels, self.pool.tensors, self._pairs(fetches))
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
        if len(sources):
            self._ops.copy_experts(self.pool.tensors, self.pool.tensors, torch.stack([sources, targets]).int())
        for by_slot in (d.slot_owners, d.slot_worth):
            by_slot[targets] = by_slot[sources]
            by_slot[last] = -1
        owned = (d.slot_owners >= 0).nonzero()[:, 0]
        d.slot_of.fill_(NOWHERE)[d.slot_owners[owned]] = owned.int()

    @functools.cached_property
    def _views(self) -> list[list[tuple[Tensor, ...]]]:
        """Each slot's tensors, and each record's."""
        assert self._host
        return [list(zip(*tensors, strict=True)) for tensors in (self.pool.tensors, self._host.for_copy_engine)]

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

    def _pairs(self, pairs: Iterable[tuple[int, int]]) -> Tensor:
        return torch.tensor(list(zip(*pairs, strict=True)), dtype=torch.int32, device=self._device)
