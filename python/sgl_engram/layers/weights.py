"""How a layer asks for its weights, by their names in the checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

import torch
from torch import Tensor

from sgl_kernel_ext.formats import Q4I, Q8
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.weights import Fp4Experts, Fp8Weight

Role = Literal["matrix", "embedding", "gain", "offset", "fp8 codes", "fp8 scales", "fp4 codes", "fp4 scales"]


@dataclass(frozen=True)
class Part:
    """One tensor of a checkpoint, and the contiguous memory that it goes to."""

    name: str
    role: Role
    destination: Tensor  # of the stored shape; uint8 for codes and scales, else of the stored dtype


class WeightSource(Protocol):
    def fill(self, parts: Sequence[Part]) -> None: ...


@dataclass(frozen=True)
class Weights:
    """The weights under one prefix, loaded on request into the form that `ops` wants."""

    source: WeightSource
    ops: Ops
    device: torch.device
    dtype: torch.dtype  # of activations
    prefix: str = ""

    def __truediv__(self, name: object) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def plain(self, name: str, role: Role, *shape: int) -> Tensor:
        """A bfloat16 tensor, in the activations' dtype."""
        return self._load(name, role, shape, torch.bfloat16).to(self.dtype)

    def norm(self, name: str, width: int) -> Tensor:
        return self.plain(f"{name}.weight", "gain", width)

    def matrix(self, names: Sequence[str], outputs: int, inputs: int) -> Tensor:
        """bfloat16 matrices of one shape, stacked, in the activations' dtype."""
        stack = torch.empty(len(names), outputs, inputs, dtype=torch.bfloat16, device=self.device)
        self.source.fill([Part(f"{self.prefix}{name}.weight", "matrix", stack[i]) for i, name in enumerate(names)])
        return stack.flatten(0, 1).to(self.dtype)

    def float32(self, name: str, role: Role, *shape: int) -> Tensor:
        return self._load(name, role, shape, torch.float32)

    def fp8(self, outputs: Mapping[str, int], inputs: int) -> Fp8Weight:
        """Matrices that share an input, stacked in the order given."""
        sizes = list(outputs.values())
        weight = Fp8Weight(self._bytes(sum(sizes), inputs), self._bytes(sum(sizes) // Q8.block, inputs // Q8.block))
        pieces = zip(
            outputs, weight.codes.split(sizes), weight.scales.split([n // Q8.block for n in sizes]), strict=True
        )
        self.source.fill([part for piece in pieces for part in self._packed("fp8", *piece)])
        return self.ops.prepare_fp8(weight)

    def experts(self, names: Sequence[str], count: int, outputs: int, inputs: int) -> Fp4Experts:
        """For each of `count` experts, the matrices of `names`, stacked."""
        shape = (count, len(names), outputs)
        codes, scales = self._bytes(*shape, inputs // 2), self._bytes(*shape, inputs // Q4I.block)
        self.source.fill(
            [
                part
                for expert in range(count)
                for index, name in enumerate(names)
                for part in self._packed("fp4", f"{expert}.{name}", codes[expert, index], scales[expert, index])
            ]
        )
        return self.ops.prepare_experts(Fp4Experts(codes.flatten(1, 2), scales.flatten(1, 2)))

    def table(self, name: str, rows: int, width: int) -> tuple[Tensor, Tensor]:
        """The codes and scales of FP8 rows that each have their own scales."""
        codes, scales = self._bytes(rows, width), self._bytes(rows, width // Q8.block)
        self.source.fill(self._packed("fp8", name, codes, scales))
        return codes, scales

    def _bytes(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def _load(self, name: str, role: Role, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.source.fill([Part(self.prefix + name, role, tensor)])
        return tensor

    def _packed(self, kind: Literal["fp8", "fp4"], name: str, codes: Tensor, scales: Tensor) -> list[Part]:
        return [
            Part(f"{self.prefix}{name}.weight", "fp8 codes" if kind == "fp8" else "fp4 codes", codes),
            Part(f"{self.prefix}{name}.scale", "fp8 scales" if kind == "fp8" else "fp4 scales", scales),
        ]
