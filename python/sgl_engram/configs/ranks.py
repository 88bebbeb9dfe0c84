"""Which part of the model each rank holds."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    """One of `count` consecutive parts."""

    index: int = 0
    count: int = 1

    def of(self, size: int) -> range:
        return range(size * self.index // self.count, size * (self.index + 1) // self.count)

    def among(self, parts: int) -> "Share":
        """This share of something that has only `parts` to give. With too few, neighbours hold the same one."""
        return self if self.count <= parts else Share(self.index * parts // self.count, parts)


WHOLE = Share()


@dataclass(frozen=True)
class RankLayout:
    """All ranks divide the experts. Neighbouring ranks form a group that divides attention and has its own requests."""

    rank: int = 0
    tp_size: int = 1
    ep_size: int = 1
    dp_size: int = 1
    nnodes: int = 1

    @property
    def world(self) -> Share:
        return Share(self.rank, self.tp_size)

    @property
    def machine(self) -> Share:
        """This rank among those on its machine."""
        return self._within(self.nnodes)

    @property
    def requests(self) -> Share:
        return self._among(self.dp_size)

    @property
    def attention(self) -> Share:
        return self._within(self.dp_size)

    @property
    def experts(self) -> Share:
        return self._among(self.ep_size)

    @property
    def expert_width(self) -> Share:
        return self._within(self.ep_size)

    def shared_expert(self, blocks: int) -> Share:
        """Of its width, which is so many scale blocks. If all ranks cannot divide those, neighbours hold the same."""
        return self.world.among(math.gcd(blocks, self.tp_size))

    def _among(self, groups: int) -> Share:
        return Share(self.rank // (self.tp_size // groups), groups)

    def _within(self, groups: int) -> Share:
        return Share(self.rank % (self.tp_size // groups), self.tp_size // groups)


@dataclass(frozen=True)
class Rendezvous:
    """Who a process is, and where it finds the other ranks."""

    rank: int = 0
    host: str = "127.0.0.1"
    port: int = 0
    listener: int | None = None  # for rank 0, the descriptor of the socket that is bound there


ALONE = Rendezvous()


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
