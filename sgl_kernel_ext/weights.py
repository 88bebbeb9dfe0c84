"""Packed weight matrices, in the checkpoint's layout.

A kernel that wants another layout subclasses these, and its `prepare_*` op converts to it after loading. A subclass
keeps its tensors in fields, and experts' tensors have the expert as their first axis, so that `overwrite` serves all.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor

from sgl_kernel_ext.formats import E4M3_MAX, Q4I, Q8, BlockFormat


@dataclass(frozen=True)
class Fp8Weight:
    """A matrix [outputs, inputs] of e4m3 codes with an e8m0 scale per 32 x 32 block.

    A checkpoint's scales for larger blocks are repeated as they are loaded.
    """

    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # uint8 [outputs / 32, inputs / 32]
    input_block: int = field(default=Q8.block, kw_only=True)  # its input is rounded to Q8 in blocks of so many

    def values(self) -> Tensor:
        """float32 [outputs, inputs]."""
        return Q8.dequantize(self.codes, self.scales.repeat_interleave(Q8.block, 0))

    def stored(self, block: int = Q8.block) -> tuple[Tensor, Tensor]:
        """Codes, and the checkpoint's scale for each `block` x `block`, that give exactly these values."""
        squares = self.values().unflatten(0, (-1, block)).unflatten(2, (-1, block)).transpose(1, 2)
        form = BlockFormat(bits=8, block=block**2, least_peak=E4M3_MAX * 2.0**-126, power_of_two=True)
        codes, scales = form.quantize(squares.flatten(2))
        return codes.view(squares.shape).transpose(1, 2).flatten(2).flatten(0, 1), scales[..., 0]


@dataclass(frozen=True)
class Fp4Experts:
    """One matrix [outputs, inputs] per expert, of e2m1 codes with an e8m0 scale per 32 inputs."""

    codes: Tensor  # uint8 [experts, outputs, inputs / 2]
    scales: Tensor  # uint8 [experts, outputs, inputs / 32]
    input_block: int = field(default=Q8.block, kw_only=True)  # as in `Fp8Weight`

    def values(self, expert: int) -> Tensor:
        """float32 [outputs, inputs]."""
        return Q4I.dequantize(self.codes[expert], self.scales[expert])

    def stored(self, expert: int) -> tuple[Tensor, Tensor]:
        """Codes and scales in the checkpoint's layout that give exactly these values, whatever the layout here."""
        return Q4I.quantize(self.values(expert))

    def resized(self, experts: int) -> "Fp4Experts":
        """Uninitialised memory in this layout, whose experts may change at any time."""
        codes, scales = (lasting_empty((experts, *t.shape[1:]), t.dtype, t.device) for t in (self.codes, self.scales))
        return replace(self, codes=codes, scales=scales)


def overwrite(weight: Fp8Weight | Fp4Experts, new: Fp8Weight | Fp4Experts, experts: Sequence[int] | None) -> None:
    """Copy `new`, which has the same layout, into the memory of `weight` or of some of its `experts`."""
    names = {each.name for each in fields(weight)}
    for name, held in list(vars(weight).items()):
        if name not in names:  # a cached property
            del vars(weight)[name]
        elif isinstance(held, Tensor):
            held[slice(None) if experts is None else experts] = getattr(new, name)


def lasting_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for a weight. Torch keeps each stream's memory apart, so this cannot pin a block that loading has freed.

    Such blocks would otherwise waste about 5% of the weights' size.
    """
    with torch.cuda.stream(_stream_for_weights(device)) if device.type == "cuda" else contextlib.nullcontext():
        return torch.empty(shape, dtype=dtype, device=device)


@functools.cache
def _stream_for_weights(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
