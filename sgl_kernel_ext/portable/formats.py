"""Triton functions for the roundings of `sgl_kernel_ext.formats`, equal to it byte for byte on finite values.

Values are float32 and codes are int32, one per value. `blocks` is [..., block] and `scales` is [..., 1].
A NaN code decodes to some finite value or to infinity.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    """float32 -> the nearest bfloat16. The interpreter's own cast truncates."""
    if _INTERPRETED:
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
        x = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return x.to(tl.bfloat16)


@triton.jit
def round_bf16(x: tl.tensor) -> tl.tensor:
    """The nearest values that bfloat16 holds, still as float32."""
    return to_bf16(x).to(tl.float32)


@triton.jit
def dot_bf16(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`tl.dot` of bfloat16 operands, which the interpreter would multiply as integers."""
    if _INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def _power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return (biased_exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _encode(x: tl.tensor, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr, SIGN: tl.constexpr) -> tl.tensor:
    """Adding a float whose last place is the format's step makes the adder round, and leaves the steps in low bits."""
    bits = x.to(tl.int32, bitcast=True)
    exponent = tl.maximum((bits >> 23) & 0xFF, 127 + LEAST_EXPONENT)
    steps = (tl.abs(x) + _power_of_two(exponent + (23 - MANTISSA))).to(tl.int32, bitcast=True) & 0xFF
    return (((exponent - (127 + LEAST_EXPONENT)) << MANTISSA) + steps) | ((bits >> 31) & SIGN)


@triton.jit
def _round(x: tl.tensor, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr) -> tl.tensor:
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, (127 + LEAST_EXPONENT) << 23)
    large = (exponent + (((23 - MANTISSA) << 23) | 0x400000)).to(tl.float32, bitcast=True)
    return (x + large) - large


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """For magnitudes up to 448."""
    return _encode(x, 3, -6, 0x80)


@triton.jit
def encode_e2m1(x: tl.tensor) -> tl.tensor:
    """For magnitudes up to 6."""
    return _encode(x, 1, 0, 0x8)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """Codes of any integer type, of which the low 8 bits count."""
    codes = codes.to(tl.int32)
    half = ((codes & 0x80) << 8) | ((codes & 0x7F) << 7)
    return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    """Codes of any integer type, of which the low 4 bits count."""
    codes = codes.to(tl.int32)
    half = ((codes & 0x8) << 12) | ((codes & 0x7) << 9)
    return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """Codes from 0 to 255, as uint8 or wider."""
    return tl.maximum(codes.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True)


@triton.jit
def pack_nibbles(codes: tl.tensor) -> tl.tensor:
    """[..., n] -> uint8 [..., n / 2]."""
    low, high = tl.split(tl.reshape(codes, codes.shape[:-1] + [codes.shape[-1] // 2, 2]))
    return ((low & 0xF) | (high << 4)).to(tl.uint8)


@triton.jit
def _peak(blocks: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(blocks), -1, keep_dims=True), LEAST)


@triton.jit
def _ceil_e8m0(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23


@triton.jit
def scale_q8(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[..., block] -> the values divided by their scales but not yet rounded, and the e8m0 scales."""
    scales = _ceil_e8m0(_peak(blocks, 1e-4) * (1.0 / 448.0))
    return blocks * _power_of_two(254 - scales), scales


@triton.jit
def scale_q4i(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[..., 32] -> the values divided by their scales but not yet rounded, and the e8m0 scales."""
    scales = _ceil_e8m0(_peak(blocks, 6.0 * 2.0**-126) * (1.0 / 6.0))
    return blocks * _power_of_two(254 - scales), scales


@triton.jit
def quantize_q8(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[..., block] -> e4m3 codes and e8m0 scales."""
    scaled, scales = scale_q8(blocks)
    return encode_e4m3(scaled), scales


@triton.jit
def quantize_q4i(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[..., 32] -> e2m1 codes and e8m0 scales."""
    scaled, scales = scale_q4i(blocks)
    return encode_e2m1(scaled), scales


@triton.jit
def quantize_q4c(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[..., 16] -> e2m1 codes and e4m3 scales."""
    scales = encode_e4m3(tl.minimum(_peak(blocks, 6.0 * 2.0**-9) * (1.0 / 6.0), 448.0))
    scaled = tl.div_rn(blocks, decode_e4m3(scales))  # an approximate quotient would miss ties
    return encode_e2m1(tl.minimum(tl.maximum(scaled, -6.0), 6.0)), scales


@triton.jit
def round_q8(blocks: tl.tensor) -> tl.tensor:
    """[..., 32] -> the nearest values that Q8 holds."""
    scaled, scales = scale_q8(blocks)
    return _round(scaled, 3, -6) * _power_of_two(scales)


@triton.jit
def round_q4i(blocks: tl.tensor) -> tl.tensor:
    """[..., 32] -> the nearest values that Q4I holds."""
    scaled, scales = scale_q4i(blocks)
    return _round(scaled, 1, 0) * _power_of_two(scales)


@triton.jit
def rotate(
    x: tl.tensor, angles: tl.tensor, features: tl.tensor, ROPE: tl.constexpr, INVERSE: tl.constexpr
) -> tl.tensor:
    """Turn adjacent pairs of x [..., n] and round to bfloat16 values.

    `angles` points at the position's row of the rope table, and `features` numbers x's elements from the first
    that turns; both broadcast against x. Only the features from 0 up to `ROPE` turn.
    """
    turns = (features >= 0) & (features < ROPE)
    table = tl.broadcast_to(tl.load(angles + features, turns, other=0.0), x.shape)
    cos, sin = tl.split(tl.reshape(table, x.shape[:-1] + [x.shape[-1] // 2, 2]))
    even, odd = tl.split(tl.reshape(x, x.shape[:-1] + [x.shape[-1] // 2, 2]))
    if INVERSE:
        sin = -sin
    # Left to itself, the compiler could fuse the other product in another kernel.
    turned = tl.interleave(tl.fma(even, cos, -(odd * sin)), tl.fma(even, sin, odd * cos))
    return round_bf16(tl.where(turns, turned, x))


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """`reference.norm.hadamard_rotate` of x [..., n], with its sums in the same order."""
    WIDTH: tl.constexpr = x.shape[-1]
    COUNT: tl.constexpr = x.numel // WIDTH
    values = tl.reshape(x, [COUNT, WIDTH])
    for _ in tl.static_range(WIDTH.value.bit_length() - 1):  # each round brings the next bit of the index to the end
        even, odd = tl.split(tl.reshape(values, [COUNT, WIDTH // 2, 2]))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), [COUNT, WIDTH])
    return round_bf16(tl.reshape(values, x.shape) * WIDTH**-0.5)
