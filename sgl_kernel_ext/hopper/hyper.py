"""Hyper-connections of four streams. `hyper_advance` sums in the order of `hyper_step` and `hyper_mix`."""

import torch
from torch import Tensor

from sgl_kernel_ext.hopper.device import multiprocessors
from sgl_kernel_ext.hopper.launch import Argument, Library
from sgl_kernel_ext.mailboxes import Mailboxes
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.portable.routing import sum_experts
from sgl_kernel_ext.reference.hyper import HyperWeights
from sgl_kernel_ext.reference.moe import ExpertOutputs

_BAND, _PARTIAL_VALUES = 256, 28  # as in hyper_mix.cuh: a row has so many sums for each band of so many columns
_MAX_TOP_K = 8  # as in hyper_output.cuh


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


def _launch_mix(name: str, streams: Tensor, weights: HyperWeights, /, **more: Argument) -> Tensor:
    """`name` is that of a source and of its launcher."""
    rows, _, width = streams.shape
    mix = streams.new_empty(rows, len(weights.fn), dtype=torch.float32)
    _library(name, width).launch(
        name,
        streams=streams.contiguous(),
        partials=mix.new_empty(rows, width // _BAND, _PARTIAL_VALUES),
        next_mix=mix,
        multiprocessors=multiprocessors(streams.device),
        iterations=weights.sinkhorn_iters,
        **_mixing(weights),
        **more,
    )
    return mix


def hyper_mix(streams: Tensor, weights: HyperWeights) -> Tensor:
    return _launch_mix("hyper_mix", streams, weights)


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


def sum_and_advance(
    streams: Tensor, output: Tensor | ExpertOutputs, mix: Tensor, norm: Tensor, eps: float, following: HyperWeights
) -> tuple[Tensor, Tensor, Tensor]:
    written, read = streams.new_empty(streams.shape), streams.new_empty(streams[:, 0].shape)
    step = {**_terms(output), "mix": mix.contiguous(), "norm": norm, "written": written, "read": read}
    return written, read, _launch_mix("hyper_advance", streams, following, **step, eps=eps)


def hyper_advance(
    streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float, following: HyperWeights
) -> tuple[Tensor, Tensor, Tensor]:
    return sum_and_advance(streams, output, mix, norm, eps, following)


def libraries(shapes: Shapes) -> list[Library]:
    """A cluster of 2 to 8 blocks, each with 1024 columns, shares a row."""
    if shapes.streams != 4 or shapes.hidden not in range(2048, 8192 + 1, 1024):
        return []
    steps = ["hyper_enter"] if shapes.own_reads else ["hyper_step", "hyper_advance"]
    return [_library(name, shapes.hidden) for name in (*steps, "hyper_mix")]
