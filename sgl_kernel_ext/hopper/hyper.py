"""Hyper-connections of four streams."""

from typing import NamedTuple

import torch
from torch import Tensor

from sgl_kernel_ext.hopper.build import load
from sgl_kernel_ext.ops import Kernels, Shapes
from sgl_kernel_ext.reference.hyper import HyperWeights


class _MixTiling(NamedTuple):
    """The macros of hyper_mix.cu, which explains them."""

    TILES: int
    ROW_WARPS: int
    DEPTH_WARPS: int
    SPLITS: int
    BUFFERS: int


_FEW_ROWS = 512
# The splits do not follow the row count, so that a row's mix is the same in every large batch.
_MANY = _MixTiling(TILES=4, ROW_WARPS=1, DEPTH_WARPS=4, SPLITS=4, BUFFERS=3)
_PARTIAL_PITCH = 32


def hyper_mix(streams: Tensor, weights: HyperWeights) -> Tensor:
    rows, _, width = streams.shape
    few = _MixTiling(TILES=1, ROW_WARPS=1, DEPTH_WARPS=8, SPLITS=width // 64, BUFFERS=0)
    tiling = few if rows <= _FEW_ROWS else _MANY
    partials = streams.new_empty(rows, tiling.SPLITS, _PARTIAL_PITCH, dtype=torch.float32)
    mix = partials.new_empty(rows, len(weights.fn))
    tensors = (streams.contiguous(), weights.fn, weights.base, weights.scale, partials, mix)
    library = load("hyper_mix.cu", WIDTH=width, **tiling._asdict())
    library.launch("hyper_mix", *tensors, rows, weights.sinkhorn_iters, float(weights.eps), float(weights.norm_eps))
    return mix


def hyper_step(streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, _, width = streams.shape
    written, read = streams.new_empty(streams.shape), output.new_empty(output.shape)
    tensors = (streams.contiguous(), output.contiguous(), mix.contiguous(), norm, written, read)
    load("hyper_step.cu", WIDTH=width).launch("hyper_step", *tensors, rows, float(eps))
    return written, read


def kernels(shapes: Shapes) -> Kernels:
    """A cluster of 2 to 8 blocks, each with 1024 columns, shares a row."""
    if shapes.streams != 4 or shapes.hidden not in range(2048, 8192 + 1, 1024):
        return {}
    return {"hyper_mix": hyper_mix, "hyper_step": hyper_step}
