"""Normalisation, rotary embedding and the Hadamard rotation."""

import torch
from torch import Tensor


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """float32 [..., 1]."""
    return x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """[rows, width] -> the same, with one rounding at the end. The input's rows may be strided."""
    return (weight.float() * (x.float() * inverse_rms(x, eps))).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum, each rounded once. A kernel may overwrite both inputs."""
    total = x.float() + residual
    return rms_norm(total, weight, eps).to(x.dtype), total.to(x.dtype)


def head_norm(q: Tensor, eps: float) -> Tensor:
    """Scale each head of q [..., head_dim] to unit RMS.

    The squares, their mean, its sum with `eps`, the inverse root and the product are each rounded to q's dtype.
    """
    mean = q.square().float().mean(-1, keepdim=True).to(q.dtype)
    return q * (mean.float() + eps).to(q.dtype).float().rsqrt().to(q.dtype)


def hadamard_rotate(x: Tensor) -> Tensor:
    """Multiply the last axis, a power of two wide, by Sylvester's Hadamard matrix over sqrt(width). One rounding."""
    width, values = x.shape[-1], x.float()
    for level in range(width.bit_length() - 1):
        low, high = values.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        values = torch.stack([low + high, low - high], -2).flatten(-3)
    return values.mul(width**-0.5).to(x.dtype)


def rotate(x: Tensor, rope: Tensor, positions: Tensor, inverse: bool = False) -> Tensor:
    """Turn the last features of x [rows, ..., width] as adjacent pairs.

    `rope` is float32 [positions, pairs, 2], the cosine and sine of each pair's angle.
    """
    pairs = rope.shape[1]
    cos, sin = rope.index_select(0, positions).view(len(x), *[1] * (x.dim() - 2), pairs, 2).unbind(-1)
    if inverse:
        sin = -sin
    kept, last = x.split([x.shape[-1] - 2 * pairs, 2 * pairs], -1)
    even, odd = last.float().unflatten(-1, (pairs, 2)).unbind(-1)
    turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    return torch.cat([kept, turned.to(x.dtype)], -1)


def rotate_halves(x: Tensor, rope: Tensor, positions: Tensor) -> Tensor:
    """Like `rotate`, for x [rows, heads, width], with each pair's features one in either half of those that turn."""
    pairs = rope.shape[1]
    cos, sin = rope[positions, None].unbind(-1)
    kept, low, high = x.split([x.shape[2] - 2 * pairs, pairs, pairs], -1)
    return torch.cat([kept, low * cos - high * sin, low * sin + high * cos], -1).to(x.dtype)
