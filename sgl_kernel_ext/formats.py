"""The DeepSeek models' block-scaled number formats, and the cache records that hold them.

A record is one vector's codes followed by its scales, as bytes. Four-bit codes put the even element in the low nibble.
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E2M1_MAX = 6.0
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decode_e4m3(codes: Tensor) -> Tensor:
    return codes.view(E4M3).float()


def decode_e8m0(codes: Tensor) -> Tensor:
    """Byte b is 2^(b - 127), and 255 is NaN."""
    return codes.view(torch.float8_e8m0fnu).float()


@functools.cache
def _e2m1_pairs(device: torch.device) -> Tensor:
    values = [*_E2M1_MAGNITUDES, *(-value for value in _E2M1_MAGNITUDES)]
    return torch.tensor([(low, high) for high in values for low in values], device=device)


def decode_e2m1(codes: Tensor) -> Tensor:
    """uint8 [..., n / 2] -> float32 [..., n]."""
    return torch.embedding(_e2m1_pairs(codes.device), codes.int()).flatten(-2)


def encode_e2m1(x: Tensor) -> Tensor:
    """float32 [..., n] -> uint8 [..., n / 2], to nearest with ties to the even code."""
    size = x.abs()
    codes = torch.signbit(x).to(torch.uint8) * 8
    for below in range(7):
        midpoint = (_E2M1_MAGNITUDES[below] + _E2M1_MAGNITUDES[below + 1]) / 2
        codes += size >= midpoint if below % 2 else size > midpoint
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def _ceil_e8m0(x: Tensor) -> Tensor:
    """The code of the smallest power of two that is at least `x`, read from its bits."""
    return ((x.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)


@dataclass(frozen=True)
class BlockFormat:
    """Codes of `bits` bits that share one scale byte per `block` consecutive values."""

    bits: int
    block: int
    least_peak: float  # a block's largest magnitude counts as at least this
    power_of_two: bool  # scales are e8m0, else e4m3

    def record_bytes(self, width: int) -> int:
        return width * self.bits // 8 + width // self.block

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[..., width] -> codes uint8 [..., width * bits / 8] and scales uint8 [..., width / block]."""
        limit = E4M3_MAX if self.bits == 8 else E2M1_MAX
        blocks = x.float().unflatten(-1, (-1, self.block))
        least = blocks.abs().amax(-1).clamp_min(self.least_peak) / limit
        scales = _ceil_e8m0(least) if self.power_of_two else least.clamp_max(E4M3_MAX).to(E4M3).view(torch.uint8)
        scaled = (blocks / self._decode_scales(scales)[..., None]).clamp(-limit, limit).flatten(-2)
        return scaled.to(E4M3).view(torch.uint8) if self.bits == 8 else encode_e2m1(scaled), scales

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The float32 values, all of which bfloat16 holds exactly."""
        values = decode_e4m3(codes) if self.bits == 8 else decode_e2m1(codes)
        return (torch.unflatten(values, -1, (-1, self.block)) * self._decode_scales(scales)[..., None]).flatten(-2)

    def round(self, x: Tensor) -> Tensor:
        """The nearest values that the format holds. float32 activations stay as they are."""
        return x if x.dtype == torch.float32 else self.dequantize(*self.quantize(x)).to(x.dtype)

    def pack(self, x: Tensor) -> Tensor:
        """[..., width] -> records. float32 activations are their own records."""
        return x if x.dtype == torch.float32 else torch.cat(self.quantize(x), -1)

    def unpack(self, records: Tensor) -> Tensor:
        """Records -> float32 [..., width]."""
        if records.dtype == torch.float32:
            return records
        blocks = records.shape[-1] // self.record_bytes(self.block)
        return self.dequantize(records[..., :-blocks], records[..., -blocks:])

    def _decode_scales(self, scales: Tensor) -> Tensor:
        return decode_e8m0(scales) if self.power_of_two else decode_e4m3(scales)


Q8 = BlockFormat(bits=8, block=32, least_peak=1e-4, power_of_two=True)  # inputs of packed weights, window KV
Q4I = BlockFormat(bits=4, block=32, least_peak=6 * 2.0**-126, power_of_two=True)  # index keys and queries, experts
Q4C = BlockFormat(bits=4, block=16, least_peak=6 * 2.0**-9, power_of_two=False)  # compressed KV


@functools.cache
def q8(block: int) -> BlockFormat:
    """Q8 with a scale for every `block` values."""
    return replace(Q8, block=block)


@dataclass(frozen=True)
class MixedFormat:
    """Q8 in blocks of 64, but for the last `kept` values, which stay bfloat16.

    A record is the codes, the kept values, the scales, and zeros up to a multiple of 8 bytes: 584 for V4's 448 + 64.
    """

    kept: int
    coded: BlockFormat = q8(64)

    def record_bytes(self, width: int) -> int:
        return -(-(self.coded.record_bytes(width - self.kept) + 2 * self.kept) // 8) * 8

    def pack(self, x: Tensor) -> Tensor:
        """[..., width] -> records. float32 activations are their own records."""
        if x.dtype == torch.float32:
            return x
        codes, scales = self.coded.quantize(x[..., : -self.kept])
        record = torch.cat([codes, x[..., -self.kept :].contiguous().view(torch.uint8), scales], -1)
        return pad(record, (0, -record.shape[-1] % 8))

    def unpack(self, records: Tensor) -> Tensor:
        """Records -> float32 [..., width]."""
        if records.dtype == torch.float32:
            return records
        blocks, padding = divmod(records.shape[-1] - 2 * self.kept, self.coded.record_bytes(self.coded.block))
        codes, kept, scales, _ = records.split([blocks * self.coded.block, 2 * self.kept, blocks, padding], -1)
        return torch.cat([self.coded.dequantize(codes, scales), kept.contiguous().view(torch.bfloat16)], -1)


RecordFormat = BlockFormat | MixedFormat
