"""`expert_layout.prepare_experts` as one Triton kernel, which waits for nothing, so that a graph can run it too.

It reads each byte once, and whole rows at a time, since its source may be host memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.hopper import expert_layout as layout
from sgl_kernel_ext.portable.formats import decode_e2m1, decode_e8m0, encode_e2m1
from sgl_kernel_ext.reference.expert_cache import NOWHERE
from sgl_kernel_ext.weights import Fp4Experts

_NOWHERE, _SIGN_NIBBLES = tl.constexpr(NOWHERE), tl.constexpr(layout.SIGN_NIBBLES)
_TOP_SHIFT, _FACTOR = tl.constexpr(layout.TOP_SHIFT), tl.constexpr(2.0 ** (layout.UNIT_SHIFT - layout.TOP_SHIFT))
_CODE_BYTES, _STRIP_BYTES = tl.constexpr(layout.CODE_BYTES), tl.constexpr(layout.CODE_BYTES + layout.SHIFT_BYTES)
_PROGRAMS = 128


@triton.jit
def _restripe(words: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    """Words of eight codes, rounded to a coarser grid where their shift is negative, and with their signs moved."""
    fade = decode_e8m0(127 + tl.maximum(tl.minimum(shifts, 0), -8))
    moved = tl.zeros_like(words)
    for nibble in tl.static_range(8):
        code = words >> 4 * nibble
        moved |= encode_e2m1(decode_e2m1(code & 7) * fade).to(tl.int32) << 4 * nibble
        moved |= ((code >> 3) & 1) << 4 * _SIGN_NIBBLES[nibble] + 3
    return moved


@triton.jit(do_not_specialize=["most"], do_not_specialize_on_alignment=["slots"])
def _stripe(
    codes: tl.tensor,
    code_stride: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    packed: tl.tensor,
    factors: tl.tensor,
    slots: tl.tensor,
    most: tl.tensor,
    STEPS: tl.constexpr,
    STRIPS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A program takes two neighbouring outputs at a time, whose shifts share bytes. A block is 4 words."""
    parity, block = tl.arange(0, 2)[:, None], tl.arange(0, triton.next_power_of_2(4 * STEPS))[None, :]
    word, inside, padded = tl.arange(0, 4)[None, None, :], block < BLOCKS, block < 4 * STEPS
    expert, slot = 0, tl.load(slots)
    while slot != _NOWHERE:
        own_codes, own_scales = codes + expert * code_stride.to(tl.int64), scales + expert * scale_stride.to(tl.int64)
        own_packed = packed + slot.to(tl.int64) * (STEPS * STRIPS * _STRIP_BYTES)
        pair = tl.program_id(0)
        while pair < 16 * STRIPS:
            half, strip, g = pair // (8 * STRIPS), pair // 8 % STRIPS, pair % 8
            at = (2 * pair + parity) * BLOCKS + block
            words = tl.load(own_codes + 4 * at[:, :, None] + word, inside[:, :, None], other=0, volatile=True)
            exponents = tl.load(own_scales + at, inside, other=0, volatile=True).to(tl.int32)
            counts = (tl.max(words & 0x77777777, 2) != 0) | (exponents == 255)
            top = tl.max(tl.where(counts, exponents, 0), 1, keep_dims=True)
            shifts = exponents - top + _TOP_SHIFT
            strips = own_packed + (block // 4 * STRIPS + strip) * _STRIP_BYTES
            places = (strips + ((2 * half + parity) * 8 + g) * 64 + block % 4 * 16).to(tl.pointer_type(tl.int32))
            tl.store(places[:, :, None] + word, _restripe(words, shifts[:, :, None]), padded[:, :, None])
            both = tl.sum(tl.minimum(tl.maximum(shifts, 0), _TOP_SHIFT) << 4 * parity, 0, keep_dims=True)
            tl.store(strips + _CODE_BYTES + 8 * g + block % 4 * 2 + half, both.to(tl.uint8), padded)
            factor = tl.where(top == 255, float("nan"), decode_e8m0(top) * _FACTOR)
            tl.store(factors + ((slot * STRIPS + strip) * 8 + g) * 4 + 2 * half + parity, factor)
            pair += tl.num_programs(0)
        expert += 1
        slot = tl.load(slots + expert, expert < most, other=_NOWHERE)


def prepare_experts(weight: Fp4Experts) -> Fp4Experts:
    pool = layout.empty_like(weight)
    store_experts(weight, pool, torch.arange(len(pool.codes), dtype=torch.int32, device=pool.codes.device))
    return pool


def store_experts(stored: Fp4Experts, pool: Fp4Experts, slots: Tensor) -> None:
    words, (_, steps, strips, _) = stored.codes.view(torch.int32), pool.codes.shape
    _stripe[(min(_PROGRAMS, 16 * strips),)](
        words, words.stride(0), stored.scales, stored.scales.stride(0), pool.codes, pool.scales, slots, len(slots),
        steps, strips, stored.scales.shape[2], num_warps=8,
    )  # fmt: skip
