"""Hyper-connections and RMS normalisation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmark.comparison import Peer, Timing, compare
from benchmark.inputs import EPS, HIDDEN, ROW_COUNTS, STREAMS, randn
from benchmark.peers import flashinfer, sglang
from benchmark.timing import READ_BYTES_PER_US, Call
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.hyper import HyperWeights

_MIX = (2 + STREAMS) * STREAMS
_SUBLAYERS = 80
_QUERY_RANK = 1280


def _sublayer_weights() -> HyperWeights:
    fn = randn(_MIX, STREAMS * HIDDEN, scale=0.01, dtype=torch.float32)
    return HyperWeights(fn, randn(_MIX, dtype=torch.float32), randn(3, dtype=torch.float32), 20, 1e-6, EPS)


def _measure_rows(ops: Ops, rows: int, weights: list[HyperWeights]) -> Iterator[Timing]:
    streams, output, norm = randn(rows, STREAMS, HIDDEN), randn(rows, HIDDEN), randn(HIDDEN)
    mix = ops.hyper_mix(streams, weights[0])
    calls = _SUBLAYERS if rows <= 64 else 4
    mix_bytes, step_bytes = streams.nbytes + weights[0].fn.nbytes, 2 * (streams.nbytes + output.nbytes)

    def timing(name: str, moved_bytes: int, ours: Call, *peers: Peer) -> Timing:
        return compare(name, rows, moved_bytes / READ_BYTES_PER_US, ours, *peers, calls=calls)

    def sublayer(i: int) -> tuple[Tensor, Tensor]:
        return ops.hyper_step(streams, output, ops.hyper_mix(streams, weights[i]), norm, EPS)

    def advance(i: int) -> tuple[Tensor, Tensor, Tensor]:
        return ops.hyper_advance(streams, output, mix, norm, EPS, weights[i])

    def time_norm(width: int) -> Timing:
        x, weight = randn(rows, width), randn(width)
        peer = flashinfer.rms_norm(x, weight, EPS)
        return timing(f"rms_norm {width}", 2 * x.nbytes, lambda _: ops.rms_norm(x, weight, EPS), peer)

    peer = sglang.hyper_mix(streams, weights)
    yield timing("hyper_mix", mix_bytes, lambda i: ops.hyper_mix(streams, weights[i]), peer)
    yield timing("hyper_write", step_bytes - output.nbytes, lambda _: ops.hyper_write(streams, output, mix))
    yield timing("hyper_read", step_bytes // 2, lambda _: ops.hyper_read(streams, mix, norm, EPS))
    peer = sglang.hyper_step(streams, output, weights[0], norm, EPS)
    yield timing("hyper_step", step_bytes, lambda _: ops.hyper_step(streams, output, mix, norm, EPS), peer)
    peer = sglang.hyper_sublayer(streams, output, weights, norm, EPS)
    yield timing("hyper_mix, then hyper_step", mix_bytes + step_bytes, sublayer, peer)
    peer = sglang.hyper_advance(streams, output, weights, norm, EPS)
    yield timing("hyper_advance", step_bytes + weights[0].fn.nbytes, advance, peer)
    yield from map(time_norm, (HIDDEN, _QUERY_RANK))


def measure(ops: Ops) -> Iterator[Timing]:
    weights = [_sublayer_weights() for _ in range(_SUBLAYERS)]
    for rows in ROW_COUNTS:
        yield from _measure_rows(ops, rows, weights)
