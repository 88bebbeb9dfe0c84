"""How much memory a packed weight takes in its kernel's layout, without making it."""

from dataclasses import dataclass
from typing import Self

from sgl_kernel_ext.formats import Q4I, Q8
from sgl_kernel_ext.hopper import experts
from sgl_kernel_ext.ops import Ops, Shapes
from sgl_kernel_ext.weights import Fp4Experts, Fp8Weight

_TILE = 128  # Hopper's layouts pad to this


@dataclass(frozen=True)
class Layout:
    """Which weights are in Hopper's layouts. The others stay as they are stored."""

    tiled_fp8: bool = False
    striped_experts: bool = False

    @classmethod
    def of(cls, ops: Ops) -> Self:
        return cls(ops.providers["prepare_fp8"] == "hopper", ops.providers["prepare_experts"] == "hopper")

    @classmethod
    def on_hopper(cls, shapes: Shapes) -> Self:
        """What a Hopper GPU would get. This needs neither one nor Triton."""
        return cls(tiled_fp8=True, striped_experts=bool(experts.libraries(shapes)))


def prepared_bytes(weight: Fp8Weight | Fp4Experts, layout: Layout) -> int:
    if isinstance(weight, Fp8Weight) and layout.tiled_fp8:
        outputs, inputs = map(_padded, weight.codes.shape)
        return outputs * inputs + 4 * (outputs // Q8.block) * (inputs // _TILE)
    if isinstance(weight, Fp4Experts) and layout.striped_experts:
        count, outputs, blocks = weight.scales.shape
        inputs = _padded(blocks * Q4I.block)
        return count * outputs * ((inputs + inputs // Q4I.block) // 2 + 4)  # codes and shifts, and a factor
    return weight.codes.nbytes + weight.scales.nbytes


def _padded(size: int) -> int:
    return -(-size // _TILE) * _TILE
