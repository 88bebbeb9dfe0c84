"""Hyper-connections."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import dot_bf16, round_bf16, to_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.portable.norm import normalize, row_options
from sgl_kernel_ext.reference.hyper import HyperWeights

# The mix has one tiling at every row count, and so one order of summation.
_ROWS, _DEPTH, _STEPS = 64, 64, 5


@triton.jit
def _add_float32_dot(values: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Three bfloat16 parts hold a float32 exactly. Tensor cores truncate their sums, so those are kept short."""
    high = to_bf16(weights)
    rest = weights - high.to(tl.float32)
    middle = to_bf16(rest)
    small = dot_bf16(values, to_bf16(rest - middle.to(tl.float32)), tl.zeros_like(total))
    return total + dot_bf16(values, high, dot_bf16(values, middle, small))


@triton.jit(do_not_specialize=["count"])
def _partial_mix(
    streams: tl.tensor,
    fn: tl.tensor,
    partials: tl.tensor,
    count: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A split of K into `partials` [rows, splits, PITCH]. The column after the outputs has the sum of squares."""
    split, columns = tl.program_id(0), tl.arange(0, PITCH)[None, :]
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    total, squares = tl.zeros([ROWS, PITCH], tl.float32), tl.zeros([ROWS], tl.float32)
    pdl_wait(PDL)
    for step in range(STEPS):
        inputs = (split * STEPS + step) * DEPTH + tl.arange(0, DEPTH)
        real = inputs < INPUTS
        weights = tl.load(fn + columns * INPUTS + inputs[:, None], real[:, None] & (columns < OUTPUTS), other=0.0)
        values = tl.load(streams + rows * INPUTS + inputs[None, :], real[None, :] & (rows < count), other=0.0)
        total = _add_float32_dot(values, weights, total)
        squares += tl.sum(values.to(tl.float32) * values.to(tl.float32), 1)
    total = tl.where(columns == OUTPUTS, squares[:, None], total)
    tl.store(partials + (rows * tl.num_programs(0) + split) * PITCH + columns, total, rows < count)


@triton.jit
def _pick(vector: tl.tensor, places: tl.tensor) -> tl.tensor:
    """vector[places], for places of two axes."""
    hits = places[:, :, None] == tl.arange(0, vector.shape[0])
    return tl.sum(tl.where(hits, vector, 0.0), 2)


@triton.jit
def _finish_mix(
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    eps: float,
    norm_eps: float,
    mix: tl.tensor,
    SPLITS: tl.constexpr,
    PITCH: tl.constexpr,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    ITERATIONS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = (2 + COPIES) * COPIES
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PITCH)
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    scales = tl.load(scale + tl.minimum(columns // COPIES, 2))
    bases = tl.load(base + columns, columns < SIZE, other=0.0)
    pdl_wait(PDL)
    raw = tl.sum(tl.load(partials + (row * SPLITS + splits) * PITCH + columns, splits < SPLITS, other=0.0), 0)
    squares = tl.sum(tl.where(columns == SIZE, raw, 0.0))
    logits = raw * tl.rsqrt(squares * (1.0 / (COPIES * WIDTH)) + norm_eps) * scales + bases
    gates = tl.sigmoid(logits)
    tl.store(mix + row * SIZE + columns, tl.where(columns < COPIES, gates + eps, 2 * gates), columns < 2 * COPIES)

    copies = tl.arange(0, triton.next_power_of_2(COPIES))
    inside = (copies[:, None] < COPIES) & (copies[None, :] < COPIES)
    places = (2 + copies[:, None]) * COPIES + copies[None, :]
    carry = tl.where(copies[None, :] < COPIES, _pick(logits, places), -float("inf"))
    carry = tl.exp(carry - tl.max(carry, 1, keep_dims=True))
    carry = tl.where(inside, carry / tl.sum(carry, 1, keep_dims=True) + eps, 0.0)
    carry /= tl.sum(carry, 0, keep_dims=True) + eps
    for _ in range(ITERATIONS - 1):
        carry /= tl.sum(carry, 1, keep_dims=True) + eps
        carry /= tl.sum(carry, 0, keep_dims=True) + eps
    tl.store(mix + row * SIZE + places, carry, inside)


def hyper_mix(streams: Tensor, weights: HyperWeights) -> Tensor:
    rows, copies, width = streams.shape
    (outputs, inputs), mix = weights.fn.shape, streams.new_empty(rows, len(weights.fn), dtype=torch.float32)
    splits, pitch = triton.cdiv(inputs, _DEPTH * _STEPS), max(triton.next_power_of_2(outputs + 1), 16)
    partials = mix.new_empty(rows, splits, pitch)
    _partial_mix[splits, triton.cdiv(rows, _ROWS)](
        streams.contiguous(), weights.fn, partials, rows, inputs, outputs, pitch, _ROWS, _DEPTH, _STEPS, **pdl_launch()
    )
    sizes = (*partials.shape[1:], copies, width, weights.sinkhorn_iters)
    _finish_mix[(rows,)](
        partials, weights.base, weights.scale, weights.eps, weights.norm_eps, mix, *sizes, num_warps=1, **pdl_launch()
    )
    return mix


@triton.jit
def _read_weights(streams: tl.tuple, reader: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`reference.hyper.read_weights` of one row's streams."""
    fn, base, scale, eps, norm_eps = reader
    COPIES: tl.constexpr = len(streams)
    squares = tl.zeros(columns.shape, tl.float32)
    for i in tl.static_range(COPIES):
        squares += streams[i].to(tl.float32) * streams[i].to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(squares) * (1.0 / (COPIES * WIDTH)) + norm_eps)
    shares: tl.tuple = ()
    for j in tl.static_range(COPIES):
        terms = tl.zeros(columns.shape, tl.float32)
        for i in tl.static_range(COPIES):
            terms += streams[i] * tl.load(fn + (j * COPIES + i) * WIDTH + columns, columns < WIDTH, other=0.0)
        shares += (tl.sigmoid(tl.sum(terms) * inverse_rms * tl.load(scale) + tl.load(base + j)) + eps,)
    return shares


@triton.jit(do_not_specialize_on_alignment=["mix"])
def _step(
    streams: tl.tensor,
    output: tl.tensor | None,
    mix: tl.tensor,
    norm: tl.tensor | None,
    eps: float,
    written: tl.tensor | None,
    read: tl.tensor | None,
    reader: tl.tuple | None,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes if it has an `output`, and reads if it has a `norm`: by the mix, or else by its `reader`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    mix += row * ((2 + COPIES) * COPIES)
    places = row * (COPIES * WIDTH) + columns
    if norm is not None:
        weight = tl.load(norm + columns, inside)
    pdl_wait(PDL)
    # Everything is loaded before the first store, past which the compiler would move no load.
    old: tl.tuple = ()
    for i in tl.static_range(COPIES):
        old += (tl.load(streams + places + i * WIDTH, inside, other=0.0),)
    shares: tl.tuple = ()
    for i in tl.static_range((2 + COPIES) * COPIES if output is not None else COPIES):
        shares += (tl.load(mix + i),)
    current = old
    if output is not None:
        result = tl.load(output + row * WIDTH + columns, inside, other=0.0).to(tl.float32)
        current = ()
        for j in tl.static_range(COPIES):
            new = shares[COPIES + j] * result
            for i in tl.static_range(COPIES):
                new += shares[(2 + i) * COPIES + j] * old[i].to(tl.float32)
            current += (to_bf16(new),)
            tl.store(written + places + j * WIDTH, current[j], inside)
    if reader is not None:
        shares = _read_weights(current, reader, columns, WIDTH)
    if norm is not None:
        total = tl.zeros([BLOCK], tl.float32)
        for j in tl.static_range(COPIES):
            total += shares[j] * current[j].to(tl.float32)
        tl.store(read + row * WIDTH + columns, normalize(round_bf16(total), weight, eps, WIDTH), inside)


def _launch_step(
    streams: Tensor,
    mix: Tensor,
    output: Tensor | None = None,
    written: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 0.0,
    read: Tensor | None = None,
    reader: HyperWeights | None = None,
) -> None:
    rows, copies, width = streams.shape
    tensors = (streams.contiguous(), output, mix.contiguous(), norm, eps, written, read)
    own = reader and (reader.fn, reader.base, reader.scale, reader.eps, reader.norm_eps)
    _step[(rows,)](*tensors, own, copies, **row_options(width, per_warp=1024), **pdl_launch())


def hyper_write(streams: Tensor, output: Tensor, mix: Tensor) -> Tensor:
    written = streams.new_empty(streams.shape)
    _launch_step(streams, mix, output.contiguous(), written)
    return written


def hyper_read(streams: Tensor, mix: Tensor, norm: Tensor, eps: float) -> Tensor:
    read = streams.new_empty(streams.shape[::2])
    _launch_step(streams, mix, norm=norm, eps=eps, read=read)
    return read


def hyper_step(streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    written, read = streams.new_empty(streams.shape), output.new_empty(output.shape)
    _launch_step(streams, mix, output.contiguous(), written, norm, eps, read)
    return written, read


def hyper_enter(
    streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float, reader: HyperWeights
) -> tuple[Tensor, Tensor]:
    written, read = streams.new_empty(streams.shape), output.new_empty(output.shape)
    _launch_step(streams, mix, output.contiguous(), written, norm, eps, read, reader)
    return written, read


def hyper_advance(
    streams: Tensor, output: Tensor, mix: Tensor, norm: Tensor, eps: float, following: HyperWeights
) -> tuple[Tensor, Tensor, Tensor]:
    written, read = hyper_step(streams, output, mix, norm, eps)
    return written, read, hyper_mix(written, following)
