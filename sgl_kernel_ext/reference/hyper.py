"""Hyper-connections: a token's residual is several streams, which each sublayer reads from and writes to.

A mix is float32 [rows, (2 + copies) * copies]: the read weights, the write weights, then the matrix that carries
stream i into stream j, row by row. In V4.1 a sublayer's read weights serve the sublayer after it. In V4 they serve
its own input, which `hyper_enter` reads.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgl_kernel_ext.reference.norm import inverse_rms, rms_norm


@dataclass(frozen=True)
class HyperWeights:
    fn: Tensor  # float32 [(2 + copies) * copies, copies * width]
    base: Tensor  # float32 [(2 + copies) * copies]
    scale: Tensor  # float32 [3]: of the read weights, the write weights and the matrix
    sinkhorn_iters: int
    eps: float
    norm_eps: float


def _split(mix: Tensor, copies: int) -> tuple[Tensor, Tensor, Tensor]:
    read, write, carry = mix.split([copies, copies, copies * copies], -1)
    return read, write, carry.unflatten(-1, (copies, copies))


def _sinkhorn(matrices: Tensor, iterations: int, eps: float) -> Tensor:
    """Normalise the columns of `matrices` [count, n, n], then the rows and columns in each further iteration."""
    # These calls are a third of a step's. They are quicker along the count, and on a CPU through NumPy's view.
    matrices = matrices.permute(1, 2, 0).contiguous()
    values: Any = matrices.numpy() if matrices.is_cpu else matrices
    for axis in [0] + [1, 0] * (iterations - 1):
        values /= values.sum(axis, keepdims=True) + eps
    return matrices.permute(2, 0, 1)


def hyper_mix(streams: Tensor, weights: HyperWeights) -> Tensor:
    """streams [rows, copies, width] -> the mix of the sublayer that they enter."""
    copies, eps = streams.shape[1], weights.eps
    flat = streams.flatten(1).float()
    raw = _split(flat @ weights.fn.T * inverse_rms(flat, weights.norm_eps), copies)
    read, write, carry = (r * s + b for r, s, b in zip(raw, weights.scale, _split(weights.base, copies), strict=True))
    carry = _sinkhorn(carry.softmax(-1) + eps, weights.sinkhorn_iters, eps)
    return torch.cat([read.sigmoid() + eps, 2 * write.sigmoid(), carry.flatten(1)], 1)


def hyper_write(streams: Tensor, output: Tensor, mix: Tensor) -> Tensor:
    """The streams after a sublayer whose result is `output` [rows, width]."""
    _, write, carry = _split(mix, streams.shape[1])
    return (write[..., None] * output.float()[:, None] + carry.mT @ streams.float()).to(streams.dtype)


def read_weights(streams: Tensor, weights: HyperWeights) -> Tensor:
    """The first `copies` values of `hyper_mix`. It needs only so many rows of `weights`, as V4's head has."""
    flat, copies = streams.flatten(1).float(), streams.shape[1]
    raw = flat @ weights.fn[:copies].T * inverse_rms(flat, weights.norm_eps)
    return (raw * weights.scale[0] + weights.base[:copies]).sigmoid() + weights.eps


def collapse(streams: Tensor, read: Tensor) -> Tensor:
    """The streams' sum, [rows, width], weighted by `read` [rows, copies]."""
    return (read[..., None] * streams.float()).sum(1).to(streams.dtype)


def hyper_read(streams: Tensor, mix: Tensor, norm: Tensor, eps: float) -> Tensor:
    """The next sublayer's normalised input, [rows, width]."""
    read, _, _ = _split(mix, streams.shape[1])
    return rms_norm(collapse(streams, read), norm, eps)


def hyper_step(streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`hyper_write`, then `hyper_read` of its result."""
    streams = hyper_write(streams, output, mix)
    return streams, hyper_read(streams, mix, norm, eps)


def hyper_advance(
    streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float, following: HyperWeights
) -> tuple[Tensor, Tensor, Tensor]:
    """`hyper_step`, and the mix of the sublayer that the new streams enter."""
    streams, x = hyper_step(streams, output, mix, norm, eps)
    return streams, x, hyper_mix(streams, following)


def hyper_enter(
    streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float, reader: HyperWeights
) -> tuple[Tensor, Tensor]:
    """Like `hyper_step`, but the new streams are read with the `read_weights` that `reader` makes of them."""
    streams = hyper_write(streams, output, mix)
    return streams, rms_norm(collapse(streams, read_weights(streams, reader)), norm, eps)
