"""FP4 expert matrices in the order in which Hopper's tensor cores take them.

A strip holds 16 outputs from each half of a matrix (so a gate meets its value), for a step of 128 inputs. Of the 32
lanes that read it, lane 4g + t takes block t of outputs 2g and 2g + 1 of both halves.

Each output keeps its largest block scale as a factor, and each block a 4-bit shift from there, so that its weights
become normal e4m3 numbers. That is exact for scales down to 2^-11 of the largest. A block below that is rounded to
that scale's grid, which moves a weight by at most 2^-12 of the largest scale.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgl_kernel_ext.formats import Q4I, decode_e2m1, decode_e8m0, encode_e2m1
from sgl_kernel_ext.weights import Fp4Experts, lasting_empty

STEP = 128
TOP_SHIFT = 11
UNIT_SHIFT = 5  # the shift under which a code keeps its value
CODE_BYTES, SHIFT_BYTES = 2048, 64  # of a strip
# In a word of eight codes, the nibble that carries each one's sign: a mask then picks out four signs as bytes.
SIGN_NIBBLES = (1, 3, 5, 7, 0, 2, 4, 6)
_SIGN_OWNERS = tuple(SIGN_NIBBLES.index(nibble) for nibble in range(8))


@dataclass(frozen=True)
class StripedExperts(Fp4Experts):
    """`codes` is uint8 [experts, steps, strips, 2112], and `scales` the factors, float32 [experts, strips, 8, 2, 2]."""

    inputs: int

    def values(self, expert: int) -> Tensor:
        codes, pairs = self.codes[expert].split([CODE_BYTES, SHIFT_BYTES], -1)
        # [step, strip, half, parity, g, bytes] -> [half, strip, g, parity, step, bytes]
        codes = codes.unflatten(-1, (2, 2, 8, 64)).permute(2, 1, 4, 3, 0, 5).flatten(0, 3).flatten(1)
        # [step, strip, g, t, half, parity] -> [half, strip, g, parity, step, t]
        shifts = torch.stack([pairs & 15, pairs >> 4], -1).unflatten(2, (8, 4, 2)).permute(4, 1, 2, 5, 0, 3)
        scales = shifts.flatten(0, 3).flatten(1) + (127 - UNIT_SHIFT)
        factors = self.scales[expert].permute(2, 0, 1, 3).reshape(-1, 1)
        return Q4I.dequantize(_move_signs(codes, _SIGN_OWNERS), scales)[:, : self.inputs] * factors


def empty_like(weight: Fp4Experts) -> StripedExperts:
    experts, outputs, blocks = weight.scales.shape
    inputs, strips, device = blocks * Q4I.block, outputs // 32, weight.codes.device
    packed = lasting_empty((experts, -(-inputs // STEP), strips, CODE_BYTES + SHIFT_BYTES), torch.uint8, device)
    factors = lasting_empty((experts, strips, 8, 2, 2), torch.float32, device)
    return StripedExperts(packed, factors, inputs, input_block=weight.input_block)


def prepare_experts(weight: Fp4Experts) -> Fp4Experts:
    """The layout's definition. A server uses `expert_striping`'s kernel."""
    prepared = empty_like(weight)
    packed, factors, (experts, steps, strips, _) = prepared.codes, prepared.scales, prepared.codes.shape
    padding = steps * STEP - prepared.inputs
    for expert in range(experts):
        codes, shifts, factor = _factor_rows(
            pad(weight.codes[expert], (0, padding // 2)), pad(weight.scales[expert], (0, padding // Q4I.block))
        )
        codes = _move_signs(codes, SIGN_NIBBLES).view(2, strips, 8, 2, steps, 64).permute(4, 1, 0, 3, 2, 5)
        shifts = shifts.view(2, strips, 8, 2, steps, 4).permute(4, 1, 2, 5, 0, 3)
        torch.cat([codes.flatten(2), (shifts[..., 0] | shifts[..., 1] << 4).flatten(2)], -1, out=packed[expert])
        factors[expert] = factor.view(2, strips, 8, 2).permute(1, 2, 0, 3)
    return prepared


def _factor_rows(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes and scales -> codes, shifts uint8 [outputs, blocks] and factors float32 [outputs]."""
    blocks = codes.unflatten(1, (-1, Q4I.block // 2))
    # Quantisers give any scale to a block of zeros, so only a NaN scale counts there.
    counts = (blocks.view(torch.int64) & 0x7777777777777777).any(-1) | (scales == 255)
    top = (scales * counts).amax(1, keepdim=True)
    shifts = scales.int() - top + TOP_SHIFT
    faint = counts & (shifts < 0)
    if faint.any():
        blocks = blocks.index_put(
            (faint,), encode_e2m1(torch.ldexp(decode_e2m1(blocks[faint]), shifts[faint][:, None]))
        )
    factors = decode_e8m0(top[:, 0]) * 2.0 ** (UNIT_SHIFT - TOP_SHIFT)
    return blocks.flatten(1), shifts.clamp(0, TOP_SHIFT).to(torch.uint8), factors


def _move_signs(codes: Tensor, places: tuple[int, ...]) -> Tensor:
    """In every 32-bit word, move the top bit of nibble i to nibble `places[i]`."""
    words = codes.contiguous().view(torch.int32)
    moved = words & 0x77777777
    for nibble, place in enumerate(places):
        moved |= ((words >> (4 * nibble + 3)) & 1) << (4 * place + 3)
    return moved.view(torch.uint8)
