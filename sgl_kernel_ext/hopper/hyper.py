"""Hyper-connections of four streams. `hyper_advance` sums in the order of `hyper_step` and `hyper_mix`."""

from math import ceil

import torch
from torch import Tensor

from sgl_kernel_ext.hopper.device import multiprocessors
from sgl_kernel_ext.hopper.launch import Argument, Library
from sgl_kernel_ext.mailboxes import Mailboxes
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.portable.routing import sum_experts
from sgl_kernel_ext.reference.hyper import HyperWeights
from sgl_kernel_ext.reference.moe import ExpertOutputs

_SPLITS = 8
_MIX_PARTIALS = 64  # of a row, in hyper_mix.cu
_PARTIAL_PITCH = 32
_MAX_TOP_K = 8  # as in hyper_output.cuh
_MIN_FUSED_ROWS = 540  # hyper_advance.cu takes nearly as long for fewer, and the other two less
_MAX_FUSED_WIDTH = 6144  # for which what is read fits in shared memory


def _library(name: str, width: int) -> Library:
    return Library.of(f"{name}.cu", WIDTH=width)


def _mixing(weights: HyperWeights) -> dict[str, Argument]:
    epsilons = {"mix_eps": weights.eps, "norm_eps": weights.norm_eps}
    return {"fn": weights.fn, "base": weights.base, "scale": weights.scale, **epsilons}


def _terms(output: Tensor | ExpertOutputs) -> dict[str, Argument]:
    """The fields of hyper_output.cuh."""
    if isinstance(output, Tensor):
        return {"output": output.contiguous(), "routed": None, "chosen": None, "first_expert": 0, "experts": 0}
    routed, chosen, own, shared = output
    if chosen.shape[1] > _MAX_TOP_K:
        return _terms(sum_experts(*output))
    routes = {"routed": routed.contiguous(), "chosen": chosen.contiguous().flatten()}
    return {"output": shared.contiguous(), **routes, "first_expert": own.start, "experts": len(own)}


def _launch_mix(name: str, streams: Tensor, weights: HyperWeights, partials: int, /, **more: Argument) -> Tensor:
    """`name` is that of a source and of its launcher."""
    rows, _, width = streams.shape
    mix = streams.new_empty(rows, len(weights.fn), dtype=torch.float32)
    _library(name, width).launch(
        name,
        streams=streams.contiguous(),
        partials=mix.new_empty(rows, partials, _PARTIAL_PITCH),
        next_mix=mix,
        iterations=weights.sinkhorn_iters,
        **_mixing(weights),
        **more,
    )
    return mix


def hyper_mix(streams: Tensor, weights: HyperWeights) -> Tensor:
    row_blocks = min(ceil(len(streams) / 16), 2 * multiprocessors(streams.device) // _MIX_PARTIALS)
    return _launch_mix("hyper_mix", streams, weights, _MIX_PARTIALS, row_blocks=row_blocks)


def sum_and_step(
    streams: Tensor,
    output: Tensor | ExpertOutputs,
    mailboxes: Mailboxes | None,
    mix: Tensor,
    norm: Tensor,
    eps: float,
    reader: HyperWeights | None,
) -> tuple[Tensor, Tensor]:
    written, read = streams.new_empty(streams.shape), streams.new_empty(streams[:, 0].shape)
    if mailboxes:
        mailboxes.check_fits(read)
    name, reading = "hyper_step", dict[str, Argument]()
    if reader:
        name, reading = "hyper_enter", _mixing(reader)
    _library(name, streams.shape[2]).launch(
        name,
        streams=streams.contiguous(),
        **_terms(output),
        mailboxes=mailboxes.state if mailboxes else None,
        mix=mix.contiguous(),
        norm=norm,
        written=written,
        read=read,
        eps=eps,
        **reading,
    )
    return written, read


def hyper_step(streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return sum_and_step(streams, output, None, mix, norm, eps, None)


def hyper_enter(
    streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float, reader: HyperWeights
) -> tuple[Tensor, Tensor]:
    return sum_and_step(streams, output, None, mix, norm, eps, reader)


def hyper_advance(
    streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float, following: HyperWeights
) -> tuple[Tensor, Tensor, Tensor]:
    if streams.shape[2] > _MAX_FUSED_WIDTH or len(streams) < _MIN_FUSED_ROWS:
        written, read = hyper_step(streams, output, mix, norm, eps)
        return written, read, hyper_mix(written, following)
    written, read = streams.new_empty(streams.shape), output.new_empty(output.shape)
    step = {"output": output.contiguous(), "mix": mix.contiguous(), "norm": norm, "written": written, "read": read}
    return written, read, _launch_mix("hyper_advance", streams, following, _SPLITS, **step, eps=eps)


def libraries(shapes: Shapes) -> list[Library]:
    """A cluster of 2 to 8 blocks, each with 1024 columns, shares a row."""
    if shapes.streams != 4 or shapes.hidden not in range(2048, 8192 + 1, 1024):
        return []
    shifted = ["hyper_step", *["hyper_advance"] * (shapes.hidden <= _MAX_FUSED_WIDTH)]
    steps = ["hyper_enter"] if shapes.own_reads else shifted
    return [_library(name, shapes.hidden) for name in (*steps, "hyper_mix")]
