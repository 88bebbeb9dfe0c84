"""Hyper-connections of four streams."""

from typing import NamedTuple

import torch
from torch import Tensor

from sgl_kernel_ext.hopper.build import load
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.reference.hyper import HyperWeights


class _MixTiling(NamedTuple):
    """The macros of hyper_mix.cuh, which explains them."""

    TILES: int
    WARPS: int
    SPLITS: int
    BUFFERS: int  # steps in shared memory


_FEW_ROWS = 512
# The splits do not follow the row count, so that a row's mix is the same in every large batch.
_MANY = _MixTiling(TILES=4, WARPS=4, SPLITS=4, BUFFERS=3)
_ADVANCING = _MixTiling(TILES=4, WARPS=8, SPLITS=8, BUFFERS=2)
_MAX_ADVANCING_WIDTH = 6144  # for which what is read fits in shared memory
_PARTIAL_PITCH = 32


def _few(width: int) -> _MixTiling:
    return _MixTiling(TILES=1, WARPS=8, SPLITS=width // 64, BUFFERS=0)


def _launch_mix(name: str, tiling: _MixTiling, weights: HyperWeights, streams: Tensor, *more: Tensor | float) -> Tensor:
    """`name` is that of a source and of its launcher, which takes `more` after the streams."""
    rows, _, width = streams.shape
    partials = streams.new_empty(rows, tiling.SPLITS, _PARTIAL_PITCH, dtype=torch.float32)
    mix = partials.new_empty(rows, len(weights.fn))
    tensors = (streams.contiguous(), *more, weights.fn, weights.base, weights.scale, partials, mix)
    library = load(f"{name}.cu", WIDTH=width, **tiling._asdict())
    library.launch(name, *tensors, rows, weights.sinkhorn_iters, float(weights.eps), float(weights.norm_eps))
    return mix


def hyper_mix(streams: Tensor, weights: HyperWeights) -> Tensor:
    rows, _, width = streams.shape
    return _launch_mix("hyper_mix", _few(width) if rows <= _FEW_ROWS else _MANY, weights, streams)


def hyper_step(streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, _, width = streams.shape
    written, read = streams.new_empty(streams.shape), output.new_empty(output.shape)
    tensors = (streams.contiguous(), output.contiguous(), mix.contiguous(), norm, written, read)
    load("hyper_step.cu", WIDTH=width).launch("hyper_step", *tensors, rows, float(eps))
    return written, read


def hyper_advance(
    streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float, following: HyperWeights
) -> tuple[Tensor, Tensor, Tensor]:
    if len(streams) <= _FEW_ROWS or streams.shape[2] > _MAX_ADVANCING_WIDTH:
        written, read = hyper_step(streams, output, mix, norm, eps)
        return written, read, hyper_mix(written, following)
    written, read = streams.new_empty(streams.shape), output.new_empty(output.shape)
    step = (output.contiguous(), mix.contiguous(), norm, written, read, float(eps))
    return written, read, _launch_mix("hyper_advance", _ADVANCING, following, streams, *step)


def libraries(shapes: Shapes) -> list[Library]:
    """A cluster of 2 to 8 blocks, each with 1024 columns, shares a row."""
    width = shapes.hidden
    if shapes.streams != 4 or width not in range(2048, 8192 + 1, 1024):
        return []
    mixes = [("hyper_mix.cu", _few(width)), ("hyper_mix.cu", _MANY)]
    mixes += [("hyper_advance.cu", _ADVANCING)] * (width <= _MAX_ADVANCING_WIDTH)
    step = Library.of("hyper_step.cu", WIDTH=width)
    return [step, *(Library.of(source, WIDTH=width, **tiling._asdict()) for source, tiling in mixes)]
