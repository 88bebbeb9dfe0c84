"""Process groups and their collectives. A group of one needs no `torch.distributed`."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import RankLayout


@contextlib.contextmanager
def _reporting_lost_rank() -> Iterator[None]:
    """The cause lies with another rank, so this one's stack would explain nothing."""
    try:
        yield
    except RuntimeError as error:  # gloo has no class of its own
        cause = re.sub(r"^\[.*?\] ", "", str(error)).partition(". ")[0]  # without its source file and its advice
        raise StartupError(f"Another rank has stopped or cannot be reached ({cause}).") from None


@dataclass(frozen=True)
class Group:
    """Collectives on the model's device."""

    handle: dist.ProcessGroup | None = None

    @property
    def capturable(self) -> bool:
        return self.handle is None or dist.get_backend(self.handle) == "nccl"

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.handle:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's, in place."""
        if self.handle:
            dist.broadcast(tensor, group=self.handle, group_src=0)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[...] -> [ranks, ...]."""
        if self.handle is None:
            return tensor[None]
        gathered = tensor.new_empty(self.handle.size(), *tensor.shape)
        if self.capturable:
            dist.all_gather_into_tensor(gathered, tensor.contiguous(), group=self.handle)
        else:
            dist.all_gather(list(gathered), tensor.contiguous(), group=self.handle)
        return gathered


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
    def all_gather(self, data: bytes) -> list[bytes]:
        sizes = [size for (size,) in self.all_gather_integers([len(data)])]
        if not any(sizes):
            return [b""] * len(sizes)
        gathered = Group(self.handle).all_gather(_tensor(data.ljust(max(sizes), b"\0")))
        return [row[:size].numpy().tobytes() for row, size in zip(gathered, sizes, strict=True)]

    @_reporting_lost_rank()
    def broadcast(self, data: bytes) -> bytes:
        """The first rank's data."""
        if self.handle is None:
            return data
        group = Group(self.handle)
        size = int(group.broadcast(torch.tensor(len(data))))
        if not size:
            return b""
        return group.broadcast(_tensor(data.ljust(size, b"\0")[:size])).numpy().tobytes()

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

    def dp_gather(self, rows: Tensor, common: int, filler: int = 0) -> Tensor:
        """Every group's rows, each padded to `common`: [rows, width] -> [groups * common, width]."""
        if self.layout.dp_size == 1:
            return rows
        return self.dp.all_gather(pad(rows, (0, 0, 0, common - len(rows)), value=filler)).flatten(0, 1)

    def dp_reduce_scatter(self, gathered: Tensor, count: int) -> Tensor:
        """Sum all ranks' partial results for the gathered rows, and keep this group's `count`."""
        first = self.layout.requests.of(len(gathered)).start
        return self.world.all_reduce(gathered)[first : first + count]


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
