"""Process groups and their collectives. A group of one needs no `torch.distributed`.

NCCL and gloo only move bytes. Their own reductions round after each rank, in an order that depends on the message's
size, so a row's sum would depend on its batch.
"""

import contextlib
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import RankLayout
from sgl_kernel_ext.mailboxes import Mailboxes
from sgl_kernel_ext.rank_sum import sum_in_order

# Up to this size a collective's latency dominates, so one that moves more bytes beats two.
ONE_SHOT_BYTES = 256 << 10
_CAUSE_SECONDS = 1.0


def raise_lost_rank(cause: str) -> NoReturn:
    """The front reports the first failure that it hears of, so this leaves it time to see how that rank has ended."""
    time.sleep(_CAUSE_SECONDS)
    raise StartupError(f"Another rank has stopped or cannot be reached ({cause}).") from None


@contextlib.contextmanager
def _reporting_lost_rank() -> Iterator[None]:
    """The cause lies with another rank, so this one's stack would explain nothing."""
    try:
        yield
    except RuntimeError as error:  # gloo has no class of its own
        cause = re.sub(r"^\[.*?\] ", "", str(error)).partition(". ")[0]  # without its source file and its advice
        raise_lost_rank(cause)


@dataclass(frozen=True)
class Group:
    """Collectives on the model's device."""

    handle: dist.ProcessGroup | None = None
    mailboxes: Mailboxes | None = None
    mailbox_values: int = 0  # the largest sum that is faster through them

    @property
    def size(self) -> int:
        return self.handle.size() if self.handle else 1

    @property
    def rank(self) -> int:
        """This rank's index in the group."""
        return self.handle.rank() if self.handle else 0

    @property
    def capturable(self) -> bool:
        return self.handle is None or dist.get_backend(self.handle) == "nccl"

    def mailboxes_for(self, tensor: Tensor) -> Mailboxes | None:
        """If they are the faster route for a sum of this size and dtype."""
        return self.mailboxes if tensor.dtype == torch.bfloat16 and 0 < tensor.numel() <= self.mailbox_values else None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum in float32 and in rank order, which has the same bits by every route."""
        if self.handle is None:
            return tensor
        if mailboxes := self.mailboxes_for(tensor):
            return mailboxes.all_reduce(tensor)
        if self.size == 2 or tensor.nbytes <= ONE_SHOT_BYTES:  # two ranks move the same bytes either way
            return sum_in_order(self.all_gather(tensor))
        own = self.reduce_scatter(_split(tensor.reshape(1, -1), self.size))
        return self.all_gather(own).flatten()[: tensor.numel()].view(tensor.shape)

    def reduce_scatter(self, parts: Tensor) -> Tensor:
        """[ranks, ...] -> [...]: rank i gets the sum of every rank's `parts[i]`, in float32 and in rank order."""
        if mailboxes := self.mailboxes_for(parts[0]):
            return mailboxes.reduce_scatter(parts)
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(bytes_of(received), bytes_of(parts.contiguous()), group=self.handle)
        return sum_in_order(received)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Each rank in turn is sent the next so many of the contiguous `rows`, and gives so many of the result's."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        width = math.prod(rows.shape[1:]) * rows.itemsize
        incoming, outgoing = ([count * width for count in counts] for counts in (received, sent))
        dist.all_to_all_single(bytes_of(result), bytes_of(rows), incoming, outgoing, group=self.handle)
        return result

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """In place. `source` is an index in this group."""
        if self.handle:
            dist.broadcast(bytes_of(tensor), group=self.handle, group_src=source)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[...] -> [ranks, ...]."""
        if self.handle is None:
            return tensor[None]
        gathered = tensor.new_empty(self.size, *tensor.shape)
        if self.capturable:
            dist.all_gather_into_tensor(gathered, tensor.contiguous(), group=self.handle)
        else:
            dist.all_gather(list(gathered), tensor.contiguous(), group=self.handle)
        return gathered


LONE = Group()


@dataclass(frozen=True)
class HostGroup:
    """Small exchanges between hosts, which never wait for the device. Nothing is pickled."""

    handle: dist.ProcessGroup | None = None

    @_reporting_lost_rank()
    def all_gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        """Each rank's values, of which all must have as many."""
        gathered: list[list[int]] = Group(self.handle).all_gather(torch.tensor(values, dtype=torch.int64)).tolist()
        return gathered

    @_reporting_lost_rank()
    def all_gather(self, data: bytes, inline: int = 0) -> list[bytes]:
        """Each rank's data. It takes one round if none is longer than `inline`, which all ranks must agree on."""
        group, first = Group(self.handle), len(data).to_bytes(8, "little") + data[:inline].ljust(inline, b"\0")
        gathered = []
        for rank, row in enumerate(group.all_gather(_tensor(first)).numpy()):
            size = int.from_bytes(row[:8], "little")
            gathered.append(row[8 : 8 + size].tobytes())
            if size > inline:
                rest = _tensor(data[inline:size].ljust(size - inline, b"\0"))
                gathered[-1] += group.broadcast(rest, rank).numpy().tobytes()
        return gathered

    def broadcast(self, data: bytes) -> bytes:
        """The first rank's data."""
        return self.all_gather(data)[0]

    def barrier(self) -> None:
        self.all_gather_integers([0])


@dataclass(frozen=True)
class Parallel:
    """A rank's place and its groups. Without groups it only describes the place, as planning needs."""

    layout: RankLayout = RankLayout()
    world: Group = Group()
    attention: Group = Group()  # the ranks that have the same requests
    dp: Group = Group()  # one rank of each such group
    host: HostGroup = HostGroup()  # all ranks
    peers: HostGroup = HostGroup()  # the ranks that have the same requests
    machine: HostGroup = HostGroup()  # the ranks on this machine

    def check_sums(self) -> None:
        """Raises if a sum that the GPU has finished gave up on a rank."""
        for group in (self.world, self.attention):
            if group.mailboxes and (index := group.mailboxes.missing_rank()) is not None:
                rank, first = self.layout.rank, self.layout.rank - group.rank
                waited = f"{group.mailboxes.timeout:g} s, which is the --dist-timeout"
                raise StartupError(f"Rank {rank} waited {waited}, for rank {first + index} to send its part of a sum.")

    def dp_gather(self, rows: Tensor, common: int, filler: int = 0) -> Tensor:
        """Every group's rows, each padded to `common`: [rows, width] -> [groups * common, width]."""
        if self.layout.dp_size == 1:
            return rows
        return self.dp.all_gather(pad(rows, (0, 0, 0, common - len(rows)), value=filler)).flatten(0, 1)

    def dp_reduce_scatter(self, gathered: Tensor, count: int) -> Tensor:
        """Sum all ranks' partial results for the gathered rows. Each group gets its own first `count`."""
        if self.layout.dp_size == 1:
            return self.world.all_reduce(gathered)[:count]
        blocks, ranks = gathered.reshape(self.layout.dp_size, -1), self.attention.size
        if ranks == 1:
            own = self.world.reduce_scatter(blocks)
        elif blocks[0].nbytes <= ONE_SHOT_BYTES:
            own = self.world.reduce_scatter(blocks[:, None].expand(-1, ranks, -1).flatten(0, 1))
        else:
            own = self.attention.all_gather(self.world.reduce_scatter(_split(blocks, ranks))).flatten()
        return own[: count * gathered.shape[1]].view(count, gathered.shape[1])


def bytes_of(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.view(-1).view(torch.uint8)


def _split(blocks: Tensor, parts: int) -> Tensor:
    """[blocks, size] -> [blocks * parts, size / parts], padding each block with zeros if it has to."""
    padding = -blocks.shape[1] % parts
    return (pad(blocks, (0, padding)) if padding else blocks).reshape(len(blocks) * parts, -1)


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
