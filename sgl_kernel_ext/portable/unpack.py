"""Turning 32-bit words of FP4 or FP8 codes into scaled bfloat16 values, two at a time and with no FP8 instruction.

A code's sign, exponent and mantissa are moved to their places in a bfloat16. That is the code's value but for the
exponent's bias, subnormal codes included, and one multiplication mends this and applies the block's scale. To keep
that factor within bfloat16's range, values come out `SHRINK` times too small, and callers scale their sums back.
"""

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from sgl_kernel_ext.portable.formats import decode_e2m1, decode_e4m3, to_bf16

_SHRINK_BITS = tl.constexpr(40)  # scales from 2^-77 to 2^41 are exact, and larger ones saturate
SHRINK = tl.constexpr(2.0**_SHRINK_BITS.value)
_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)


def _ptx(pairs: int, low_shift: int, selectors: range, shift: int, mask: int) -> str:
    """A word and a factor -> its values. `prmt` puts a code's byte in each half of `pair`, and extends its sign."""
    word, factor = f"${2 * pairs}", f"${2 * pairs + 1}"
    steps = (
        f"prmt.b32 pair, low, {word}, {selector}; shl.b32 pair, pair, {shift}; and.b32 pair, pair, {mask * 0x10001};"
        f"fma.rn.bf16x2 pair, pair, {factor}, zero;"  # sm_80 has no `mul` for them
        f"mov.b32 {{${2 * i}, ${2 * i + 1}}}, pair;"
        for i, selector in enumerate(selectors[:pairs])
    )
    return (
        f"{{.reg .b32 low, pair, zero; mov.b32 zero, 0x80008000; shl.b32 low, {word}, {low_shift}; {''.join(steps)}}}"
    )


_E2M1 = tl.constexpr(_ptx(4, low_shift=4, selectors=range(0xC480, 1 << 16, 0x1111), shift=2, mask=0x81C0))
_E4M3 = tl.constexpr(_ptx(2, low_shift=0, selectors=range(0x9180, 1 << 16, 0x2222), shift=4, mask=0x87F0))


@triton.constexpr_function
def _lift(bits: int) -> int:
    """What a factor's exponent has above its scale's."""
    return 127 - (1 if bits == 4 else 7) - int(_SHRINK_BITS.value)


@triton.jit
def e8m0_factors(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """For `unpack`, from the low 8 bits."""
    return tl.minimum(codes.to(tl.int32) & 0xFF, 254 - _lift(BITS)) * 0x800080 + _lift(BITS) * 0x800080


@triton.jit
def e4m3_factors(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """For `unpack`, from the low 7 bits."""
    values = ((codes.to(tl.int32) & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120 * 2.0 ** _lift(BITS)
    return (values.to(tl.int32, bitcast=True) >> 16) * 0x10001


@triton.jit
def unpack(words: tl.tensor, factors: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """int32 [rows, n] -> bfloat16 [rows, n * 32 / BITS]. Each of `factors` [rows, blocks] is one bfloat16, twice."""
    ROWS: tl.constexpr = words.shape[0]
    factors = tl.broadcast_to(factors[:, :, None], [ROWS, factors.shape[1], words.shape[1] // factors.shape[1]])
    factors = tl.reshape(factors, words.shape)
    if not _HAS_PTX:
        codes = words[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS)
        values = (decode_e2m1(codes) if BITS == 4 else decode_e4m3(codes)) * (2.0 ** -_lift(BITS) / SHRINK)
        values = to_bf16(values * (factors << 16).to(tl.float32, bitcast=True)[:, :, None])
    elif BITS == 4:
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            _E2M1, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, factors], (tl.bfloat16,) * 8, is_pure=True, pack=1
        )
        values = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            _E4M3, "=h,=h,=h,=h,r,r", [words, factors], (tl.bfloat16,) * 4, is_pure=True, pack=1
        )
        values = tl.join(tl.join(a, c), tl.join(b, d))
    return tl.reshape(values, [ROWS, words.shape[1] * 32 // BITS])


@triton.jit
def opaque(values: tl.tensor) -> tl.tensor:
    """bfloat16 `values`, of unknown origin. Traced to narrow loads or a join, they would change an MMA's order of K."""
    if _HAS_PTX:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.bfloat16, is_pure=False, pack=2)
    return values


@triton.jit
def after_wgmma(factors: tl.tensor) -> tl.tensor:
    """`factors`, once Hopper's MMAs have ended. Triton 3.6 lets a loop overwrite registers that they have yet to read.

    Only unpacking writes those, and all of it needs the factors. So the MMAs still cover the loop's loads and barriers.
    """
    if _HAS_PTX and cuda_capability_geq(9) and not cuda_capability_geq(10):
        wait: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, $1;"
        factors = tl.inline_asm_elementwise(wait, "=r,r,~{memory}", [factors], tl.int32, is_pure=True, pack=1)
    return factors


@triton.jit
def as_loaded(values: tl.tensor, anywhere: tl.tensor) -> tl.tensor:
    """`values`, from a load that reads nothing. Triton places an MMA's operand well only if it comes from loads."""
    places = tl.arange(0, values.shape[-1]) + tl.zeros(values.shape, tl.int32)
    return tl.load(anywhere.to(tl.pointer_type(values.dtype)) + places, places < 0, values)


@triton.jit
def load_words(starts: tl.tensor, words: tl.tensor, mask: tl.tensor | None, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """The 32-bit `words` after the byte addresses `starts` [rows], multiples of ALIGNMENT. Zero where masked."""
    other: tl.constexpr = None if mask is None else 0
    if ALIGNMENT % 4 == 0:
        starts = tl.multiple_of(starts.to(tl.pointer_type(tl.int32)), ALIGNMENT)
        return tl.load(starts[:, None] + words, mask, other)
    total = tl.load(starts[:, None] + 4 * words, mask, other).to(tl.int32)
    for byte in tl.static_range(1, 4):
        total |= tl.load(starts[:, None] + 4 * words + byte, mask, other).to(tl.int32) << (8 * byte)
    return total
