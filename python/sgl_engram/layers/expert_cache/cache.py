"""What a model and the engine ask of the cache."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.configs.expert_placement import ExpertPlacement
from sgl_engram.layers.expert_cache.tiers import Layer, Tiers
from sgl_engram.layers.weights import Fetch, Fetched, PackedSpec, Weights, WeightSource
from sgl_kernel_ext.reference.expert_cache import Moves
from sgl_kernel_ext.transfer import download

_STILL_AHEAD = 1 << 30  # more than any expert is worth


class ExpertCounts(NamedTuple):
    """Since the start. A call of a layer counts each expert that it needs once."""

    hits: int
    misses: int
    host_bytes: int  # between the slots and host memory, either way
    disk_bytes: int


class ExpertCache:
    """One pool of slots for all of a rank's layers, which are numbered as they were built. The device plans it."""

    def __init__(self, placement: ExpertPlacement, layers: Sequence[Layer], weights: Weights) -> None:
        self.placement, self.tiers = placement, Tiers(placement, layers, weights)
        self._ops, self._device = weights.ops, (device := weights.device)
        self._numbers = {up.stacks[0][0]: number for number, (up, _) in enumerate(layers)}
        edges = itertools.accumulate((len(up.stacks) for up, _ in layers), initial=0)
        self._layers = [slice(*ends) for ends in itertools.pairwise(edges)]  # of the directory's experts
        self._counts, self._uncounted = torch.zeros(2, 4, dtype=torch.int64, device=device)
        self._staged: dict[int, Callable[[], None]] = {}  # each has the current stream wait for the layer's experts
        self._waiting: list[int] = []  # to be staged once there is room
        self._lent = 0  # slots
        self._may_wait = False
        self._copier = _Copier(self.tiers, device) if device.type == "cuda" else None
        self.load(weights.source)

    def load(self, source: WeightSource) -> None:
        self.tiers.load(source)

    def fetcher(self, up: PackedSpec, own: range) -> Fetch:
        return functools.partial(self._fetch, self._numbers[up.stacks[0][0]], own)

    def counts(self) -> Callable[[], ExpertCounts]:
        """The function returned is good once the work queued so far is done."""
        counts, sizes = download(self._counts), self.placement.sizes

        def read() -> ExpertCounts:
            hits, saves, fetches, reads = counts.tolist()
            host_bytes = (saves + fetches) * sizes.slot_bytes
            return ExpertCounts(hits, fetches + reads, host_bytes, reads * sizes.stored_bytes)

        return read

    def stage(self, layer: int) -> None:
        """Start to bring all of a layer's experts, beside the work that is queued later, and keep them until `release`.

        They take the slots of least worth, but those of later layers last, which would have to be copied again. If
        there is no room, this starts with the `release` that makes some. No graph may be replayed meanwhile.
        """
        assert layer not in self._staged and layer not in self._waiting
        self._waiting.append(layer)
        self._stage_waiting()

    def release(self, layer: int) -> None:
        """Once the layer's last call is queued."""
        if layer in self._waiting:
            self._waiting.remove(layer)
            return
        self._staged.pop(layer)()
        self._lock(layer, False)
        self._stage_waiting()

    @contextlib.contextmanager
    def by_copy_engine(self) -> Iterator[None]:
        """For a long step outside graphs: the host waits to learn each layer's misses, which then come faster."""
        self._may_wait = True
        try:
            yield
        finally:
            self._may_wait = False

    @contextlib.contextmanager
    def lend(self, nbytes: int) -> Iterator[Tensor]:
        """uint8 [nbytes] of the pool's memory, for work on the current stream. This waits for the device."""
        assert not (self._staged or self._lent) and nbytes <= self.placement.lendable_bytes(1)
        codes, locked = self.tiers.pool.up.codes, self.tiers.directory.locked
        count = -(-nbytes // codes[0].nbytes)
        self.tiers.vacate_last(count)
        self._lent, lent = count, slice(len(codes) - count, None)
        locked[lent] = 1
        try:
            yield codes[lent].flatten()[:nbytes]
        finally:
            self._lent, locked[lent] = 0, 0

    def _fetch(self, layer: int, own: range, chosen: Tensor) -> Fetched:
        tiers, experts, arrivals = self.tiers, self._layers[layer], None
        if layer in self._staged:
            self._ops.admit_experts(chosen, own, experts.start, tiers.directory, self._uncounted, True)
            self._staged[layer]()
        else:
            assert self._has_room(layer), "the staged layers leave no room for another"
            for wait in self._staged.values():  # their moves may use the same records, and use the same reader
                wait()
            moves = self._ops.admit_experts(chosen, own, experts.start, tiers.directory, self._counts, True)
            if self._may_wait:
                self._start_copies(moves)()
            else:
                arrivals = tiers.move(moves)
        return Fetched(tiers.pool.up, tiers.pool.down, tiers.directory.slot_of[experts], arrivals)

    def _stage_waiting(self) -> None:
        while self._waiting and self._has_room(self._waiting[0]):
            layer = self._waiting.pop(0)
            moves = self._admit_all(layer)
            self._lock(layer, True)
            self._staged[layer] = self._start_copies(moves)

    def _start_copies(self, moves: Moves) -> Callable[[], None]:
        self.tiers.copy_scales(moves)
        if self._copier:
            return self._copier.start(moves)
        self.tiers.move_by_copy_engine(moves, moves)
        return lambda: None

    def _admit_all(self, layer: int) -> Moves:
        experts, count, directory = self._layers[layer], self._size(layer), self.tiers.directory
        everyone = torch.arange(count, dtype=torch.int32, device=self._device)[:, None]
        directory.slot_worth.add_(directory.slot_owners >= experts.stop, alpha=_STILL_AHEAD)
        moves = self._ops.admit_experts(everyone, range(count), experts.start, directory, self._counts, False)
        directory.slot_worth.add_(directory.slot_owners >= experts.stop, alpha=-_STILL_AHEAD)
        return moves

    def _lock(self, layer: int, locked: bool) -> None:
        directory = self.tiers.directory
        directory.locked.index_fill_(0, directory.slot_of[self._layers[layer]].long(), locked)

    def _has_room(self, layer: int) -> bool:
        return self._lent + sum(map(self._size, [*self._staged, layer])) <= self.placement.gpu_experts

    def _size(self, layer: int) -> int:
        return self._layers[layer].stop - self._layers[layer].start


class _Copier:
    """The copy engine must be told what the device has planned. A thread waits for that in place of the caller."""

    def __init__(self, tiers: Tiers, device: torch.device) -> None:
        self._tiers, self._stream = tiers, torch.cuda.Stream(device)
        self._thread = ThreadPoolExecutor(1, "experts", torch.cuda.set_stream, (self._stream,))

    def start(self, moves: Moves) -> Callable[[], None]:
        """After the work queued so far. The function returned has the current stream wait for the copies."""
        on_host, planned = Moves(*map(download, moves)), torch.cuda.current_stream().record_event()

        def copy() -> torch.cuda.Event:
            planned.synchronize()
            self._tiers.move_by_copy_engine(moves, on_host)
            copied: torch.cuda.Event = self._stream.record_event()
            return copied

        return functools.partial(_wait, self._thread.submit(copy), moves)


def _wait(queued: Future[torch.cuda.Event], _in_use: Moves) -> None:
    torch.cuda.current_stream().wait_event(queued.result())
