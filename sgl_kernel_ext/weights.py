"""Packed weight matrices, in the checkpoint's layout.

A kernel that wants another layout subclasses these, and its `prepare_*` op converts to it once after loading.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_kernel_ext.formats import Q4I, Q8


@dataclass(frozen=True)
class Fp8Weight:
    """A matrix [outputs, inputs] of e4m3 codes with an e8m0 scale per 32 x 32 block."""

    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # uint8 [outputs / 32, inputs / 32]

    def values(self) -> Tensor:
        """float32 [outputs, inputs]."""
        return Q8.dequantize(self.codes, self.scales.repeat_interleave(Q8.block, 0))


@dataclass(frozen=True)
class Fp4Experts:
    """One matrix [outputs, inputs] per expert, of e2m1 codes with an e8m0 scale per 32 inputs."""

    codes: Tensor  # uint8 [experts, outputs, inputs / 2]
    scales: Tensor  # uint8 [experts, outputs, inputs / 32]

    def values(self, expert: int) -> Tensor:
        """float32 [outputs, inputs]."""
        return Q4I.dequantize(self.codes[expert], self.scales[expert])


def lasting_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for a weight. Torch keeps each stream's memory apart, so this cannot pin a block that loading has freed.

    Such blocks would otherwise waste about 5% of the weights' size.
    """
    with torch.cuda.stream(_stream_for_weights(device)) if device.type == "cuda" else contextlib.nullcontext():
        return torch.empty(shape, dtype=dtype, device=device)


@functools.cache
def _stream_for_weights(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
