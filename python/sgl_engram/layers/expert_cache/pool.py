"""The slots on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_engram.layers.weights import PackedSpec
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.weights import Fp4Experts


class SlotPool:
    """Room for `count` experts like those of `specs`, an up and a down, in their kernel's layout."""

    def __init__(self, count: int, specs: Sequence[PackedSpec], ops: Ops, device: torch.device) -> None:
        self.ops, self.device, weights = ops, device, list[Fp4Experts]()
        for spec in specs:
            example = spec.weight(*(tensor.zero_() for tensor in spec.empty(1, device)))
            assert isinstance(example, Fp4Experts)
            weights.append(ops.prepare_experts(example).resized(count))
        self.up, self.down = weights
        self.tensors = [self.up.codes, self.up.scales, self.down.codes, self.down.scales]

    def store(self, stored: Sequence[Tensor], slots: Tensor) -> None:
        """`stored` is like `tensors`, but in the checkpoint's layout."""
        self.ops.store_experts(Fp4Experts(*stored[:2]), self.up, slots)
        self.ops.store_experts(Fp4Experts(*stored[2:]), self.down, slots)
