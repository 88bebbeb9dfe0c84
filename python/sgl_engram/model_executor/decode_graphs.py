"""A CUDA graph of the whole decode step for each batch bucket."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.model_executor.forward import map_carry
from sgl_kernel_ext.graphs import BreakableGraph
from sgl_kernel_ext.transfer import upload


class Decoded(NamedTuple):
    logits: Tensor  # float32 [rows, vocabulary]
    routing: Tensor | None
    next_positions: Tensor  # int32 [rows]


def decode_buckets(largest: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, largest, 32)]
    return [size for size in sizes if size < largest] + [largest]


class DecodeGraphs:
    """`decode` takes the slots and must serve any context, since it is captured on padding rows alone."""

    def __init__(
        self, decode: Callable[[Tensor], Decoded], buckets: Sequence[int], padding_slot: int, pool: tuple[int, int]
    ) -> None:
        self._buckets, self._padding_slot = buckets, padding_slot
        self._slots = torch.full((buckets[-1],), padding_slot, dtype=torch.int32, device="cuda")
        self._graphs: dict[int, tuple[BreakableGraph[None], Decoded]] = {}
        for size in reversed(buckets):  # the largest first, so that the others fit in its memory
            step = functools.partial(decode, self._slots[:size])
            step()  # compiles its kernels
            graph = BreakableGraph[None](pool)
            self._graphs[size] = graph, graph.capture(step)

    def fits(self, rows: int) -> bool:
        return rows <= self._buckets[-1]

    def __call__(self, slots: list[int], common: int) -> Decoded:
        """All data-parallel groups replay the bucket of their `common` row count.

        The result is only good until the next replay of any graph.
        """
        size = self._buckets[bisect.bisect_left(self._buckets, common)]
        padded = slots + [self._padding_slot] * (size - len(slots))
        self._slots[:size] = upload(padded, torch.int32, self._slots.device)
        graph, decoded = self._graphs[size]
        graph.replay(None)
        return Decoded(*map_carry(decoded, lambda _, tensor: tensor[: len(slots)]))
