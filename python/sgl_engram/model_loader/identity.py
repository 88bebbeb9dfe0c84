"""The identity of a model's weights: the sum of every tensor's checksum, kept up to date as tensors are written."""

import functools
import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from sgl_engram.configs.ranks import Share
from sgl_engram.configs.units import show_bytes
from sgl_engram.distributed.groups import HostGroup
from sgl_engram.layers.weights import Part, WeightSource
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.checksum_cache import ChecksumCache
from sgl_engram.model_loader.checksums import MODULUS, blocks, checksums, definition, key_of, row_checksums

logger = logging.getLogger(__name__)

_BLOCKS_READ_AT_ONCE = 8
_WHOLE = -1  # as a place: all of a tensor, which overrides any parts of it


class WeightIdentity:
    """Each rank computes the checksums of what it writes, and `exchange` adds them up. Random weights count as 0.

    Optional tensors, such as a draft's, must count the same on a server that leaves them out. So they are taken whole
    from the checkpoint or the trainer, each by one rank, whether or not the model holds them.
    """

    def __init__(self, optional_prefixes: tuple[str, ...], rank: Share) -> None:
        self._optional_prefixes, self._rank = optional_prefixes, rank
        # Of all ranks, by tensor and by the place of a block's first value, so that replicas count once.
        self._sums = defaultdict[str, dict[int, int]](dict)
        self._unsent = defaultdict[str, dict[int, int]](dict)
        self._total = 0
        self._optional: dict[str, list[tuple[int, Tensor]]] = {}  # runs of rows: the first, and each one's checksum

    def __str__(self) -> str:
        return f"{self._total:016x}"

    def record(self, parts: Iterable[Part]) -> None:
        """These have just been written. Each starts and ends where a block or this rank's share does."""
        written = [block for part in parts if not self._is_optional(part.name) for block in blocks(part)]
        for block, checksum in zip(written, checksums(written), strict=True):
            self._unsent[block.name][block.origin[0] * math.prod(block.shape[1:]) + sum(block.origin[1:])] = checksum

    def record_optional(self, name: str, first_row: int | None, values: Tensor) -> None:
        """A whole tensor, or its rows from `first_row`. It is ignored unless it is optional and this rank's to sum."""
        if not self._sums_optional(name):
            return
        rows = values.reshape(len(torch.atleast_1d(values)), -1)
        rows = rows.float() if rows.is_floating_point() else rows.view(torch.uint8)
        first, end = first_row or 0, (first_row or 0) + len(rows)
        sums = row_checksums(Part(name, "matrix", rows, (end, rows.shape[1]), (first, 0)))
        runs = [] if first_row is None else self._optional.get(name, [])
        for start, earlier in runs:
            earlier[max(first - start, 0) : max(end - start, 0)] = 0
        # Only plain tensors can be sent in part, so the others need no sum for each row.
        runs.append((first, sums if rows.is_floating_point() else sums.sum(0, keepdim=True)))
        self._optional[name] = [run for run in runs if run[1].any()]
        self._unsent[name][_WHOLE] = sum(int(run.sum()) for _, run in runs) % MODULUS

    def read_optional(self, checkpoint: Checkpoint) -> None:
        """Replace all optional tensors by those of `checkpoint`, which may have none."""
        self._unsent |= {name: {_WHOLE: 0} for name in self._optional}
        self._optional.clear()
        wanted = [name for name, stored in checkpoint.tensors.items() if stored.nbytes and self._sums_optional(name)]
        for part in _read(checkpoint, (_whole(checkpoint, name, torch.float32) for name in wanted)):
            self.record_optional(part.name, None, part.destination)

    def read_files(self, checkpoint: Checkpoint, names: Collection[str], dtype: torch.dtype, share: Share) -> None:
        """For tensors that are served from their files: those in a share of the files, counted as if in memory."""
        by_file = defaultdict[Path, list[str]](list)
        for name in itertools.filterfalse(self._is_optional, names):
            by_file[checkpoint.tensors[name].file].append(name)
        for file in sorted(by_file)[share.index :: share.count]:
            cache = ChecksumCache(file, checkpoint.tensors[by_file[file][0]].stamp, (definition(), dtype))
            if unknown := [name for name in by_file[file] if name not in cache.known]:
                size = sum(checkpoint.tensors[name].nbytes for name in unknown)
                logger.info("Reading %s of %s for the weights' checksum.", show_bytes(size), file)
                cache.add(functools.partial(_read_checksums, checkpoint, unknown, dtype))
            self._unsent |= {name: {_WHOLE: cache.known[name]} for name in by_file[file]}

    def exchange(self, ranks: HostGroup) -> None:
        """All of `ranks` call this together, after which they have the same identity."""
        for sent in ranks.all_gather(msgspec.msgpack.encode(self._unsent)):
            for name, places in msgspec.msgpack.decode(sent).items():
                before = self._checksum(name)
                self._sums[name] |= places
                self._total = (self._total + self._checksum(name) - before) % MODULUS
        self._unsent.clear()

    def _checksum(self, name: str) -> int:
        places = self._sums[name]
        return places[_WHOLE] if _WHOLE in places else sum(places.values())

    def _is_optional(self, name: str) -> bool:
        return name.startswith(self._optional_prefixes)

    def _sums_optional(self, name: str) -> bool:
        return self._is_optional(name) and key_of(name) // 2 % self._rank.count == self._rank.index


@dataclass(frozen=True)
class Checksummed:
    """A `WeightSource` that records what it writes."""

    source: WeightSource
    identity: WeightIdentity

    def fill(self, parts: Sequence[Part]) -> None:
        self.source.fill(parts)
        self.identity.record(parts)


def _whole(checkpoint: Checkpoint, name: str, plain_dtype: torch.dtype) -> Part:
    """A stored tensor as a matrix, with no memory yet."""
    stored, dtype = checkpoint.tensors[name], checkpoint.dtype(name)
    rows = math.prod(stored.shape[:1])
    shape, dtype = (rows, stored.nbytes // dtype.itemsize // rows), plain_dtype if dtype.is_floating_point else dtype
    return Part(name, "matrix", torch.empty(shape, dtype=dtype, device="meta"), shape, (0, 0))


def _read_checksums(checkpoint: Checkpoint, names: Collection[str], dtype: torch.dtype) -> dict[str, int]:
    in_order = sorted(names, key=lambda name: checkpoint.tensors[name].offset)
    read = _read(checkpoint, (block for name in in_order for block in blocks(_whole(checkpoint, name, dtype))))
    totals = Counter[str]()
    while batch := list(itertools.islice(read, _BLOCKS_READ_AT_ONCE)):
        for block, checksum in zip(batch, checksums(batch), strict=True):
            totals[block.name] += checksum
    return {name: total % MODULUS for name, total in totals.items()}


def _read(checkpoint: Checkpoint, parts: Iterable[Part]) -> Iterator[Part]:
    """Into new host memory, a few at a time."""
    unread = (replace(part, destination=torch.empty_like(part.destination, device="cpu")) for part in parts)
    while batch := list(itertools.islice(unread, _BLOCKS_READ_AT_ONCE)):
        checkpoint.fill(batch)
        yield from batch
