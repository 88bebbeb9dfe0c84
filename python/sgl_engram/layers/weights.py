"""How a layer asks for its weights, by their names in the checkpoint."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_engram.configs.ranks import WHOLE, Share
from sgl_engram.configs.table_placement import Placement
from sgl_engram.distributed.groups import Parallel
from sgl_kernel_ext.formats import Q4I, Q8
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.weights import Fp4Experts, Fp8Weight, lasting_empty

Packing = Literal["fp8 codes", "fp8 scales", "fp4 codes", "fp4 scales", "table codes", "table scales"]
Role = Literal["matrix", "embedding", "gain", "offset"] | Packing


@dataclass(frozen=True)
class Part:
    """A rectangle of a checkpoint's tensor, and the memory that it goes to. Only a table's rows may be strided."""

    name: str
    role: Role
    destination: Tensor  # uint8 for codes and scales, else of the stored dtype
    shape: tuple[int, ...]  # of the whole tensor
    origin: tuple[int, ...]  # the rectangle's first index on each axis

    @classmethod
    def share(cls, name: str, role: Role, destination: Tensor, *shares: Share) -> Self:
        """`shares` divide the first axes evenly."""
        axes = list(zip(destination.shape, itertools.chain(shares, itertools.repeat(WHOLE)), strict=False))
        shape = tuple(size * share.count for size, share in axes)
        return cls(name, role, destination, shape, tuple(size * share.index for size, share in axes))


class WeightSource(Protocol):
    def fill(self, parts: Sequence[Part]) -> None: ...


class CheckpointFiles(Protocol):
    def map(self, name: str) -> NDArray[np.uint8]:
        """A matrix of bytes where it is stored, read-only. Nothing is read before it is touched."""

    def drop_cache(self) -> None: ...


@dataclass(frozen=True)
class Weights:
    """The weights under one prefix, loaded on request into the form that `ops` wants.

    Sizes are those of whole tensors. `rows` and `columns` say which share of them this rank takes.
    """

    source: WeightSource
    ops: Ops
    device: torch.device
    dtype: torch.dtype  # of activations
    parallel: Parallel
    placement: Placement = "gpu"  # of Engram tables
    files: CheckpointFiles | None = None
    prefix: str = ""

    def __truediv__(self, name: object) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def plain(self, name: str, role: Role, *shape: int) -> Tensor:
        """A bfloat16 tensor, in the activations' dtype."""
        return self._load(name, role, shape, torch.bfloat16, WHOLE).to(self.dtype)

    def norm(self, name: str, width: int) -> Tensor:
        return self.plain(f"{name}.weight", "gain", width)

    def float32(self, name: str, role: Role, *shape: int, rows: Share = WHOLE) -> Tensor:
        return self._load(name, role, shape, torch.float32, rows)

    def matrix(self, names: Sequence[str], outputs: int, inputs: int, rows: Share = WHOLE) -> Tensor:
        """bfloat16 matrices of one shape, stacked, in the activations' dtype."""
        stack = lasting_empty((len(names), outputs // rows.count, inputs), torch.bfloat16, self.device)
        self.source.fill(
            [Part.share(f"{self.prefix}{n}.weight", "matrix", stack[i], rows) for i, n in enumerate(names)]
        )
        return stack.flatten(0, 1).to(self.dtype)

    def fp8(self, outputs: Mapping[str, int], inputs: int, rows: Share = WHOLE, columns: Share = WHOLE) -> Fp8Weight:
        """Matrices that share an input, stacked in the order given."""
        sizes, inputs = [size // rows.count for size in outputs.values()], inputs // columns.count
        codes, scales = self._bytes(sum(sizes), inputs), self._bytes(sum(sizes) // Q8.block, inputs // Q8.block)
        pieces = zip(outputs, codes.split(sizes), scales.split([size // Q8.block for size in sizes]), strict=True)
        self.source.fill([part for piece in pieces for part in self._packed("fp8", *piece, rows, columns)])
        return self.ops.prepare_fp8(Fp8Weight(codes, scales))

    def experts(
        self, names: Sequence[str], own: range, outputs: int, inputs: int, rows: Share = WHOLE, columns: Share = WHOLE
    ) -> Fp4Experts:
        """For each expert in `own`, the matrices of `names`, stacked."""
        shape, inputs = (len(own), len(names), outputs // rows.count), inputs // columns.count
        codes, scales = self._bytes(*shape, inputs // 2), self._bytes(*shape, inputs // Q4I.block)
        pieces = zip(itertools.product(own, names), codes.flatten(0, 1), scales.flatten(0, 1), strict=True)
        self.source.fill(
            [part for (e, n), c, s in pieces for part in self._packed("fp4", f"{e}.{n}", c, s, rows, columns)]
        )
        return self.ops.prepare_experts(Fp4Experts(codes.flatten(1, 2), scales.flatten(1, 2)))

    def fill_table(self, name: str, rows: int, own: range, codes: Tensor, scales: Tensor) -> None:
        """Load the `own` rows of a table that has `rows`."""
        name, origin = self.prefix + name, (own.start, 0)
        self.source.fill(
            [
                Part(f"{name}.weight", "table codes", codes, (rows, codes.shape[1]), origin),
                Part(f"{name}.scale", "table scales", scales, (rows, scales.shape[1]), origin),
            ]
        )

    def _bytes(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def _load(self, name: str, role: Role, shape: Sequence[int], dtype: torch.dtype, rows: Share) -> Tensor:
        tensor = lasting_empty((shape[0] // rows.count, *shape[1:]), dtype, self.device)
        self.source.fill([Part.share(self.prefix + name, role, tensor, rows)])
        return tensor

    def _packed(
        self, kind: Literal["fp8", "fp4"], name: str, codes: Tensor, scales: Tensor, *shares: Share
    ) -> list[Part]:
        return [
            Part.share(f"{self.prefix}{name}.weight", "fp8 codes" if kind == "fp8" else "fp4 codes", codes, *shares),
            Part.share(f"{self.prefix}{name}.scale", "fp8 scales" if kind == "fp8" else "fp4 scales", scales, *shares),
        ]
