"""Hyper-connections and RMS normalisation."""

from collections.abc import Iterator

import torch

from benchmark.inputs import EPS, HIDDEN, ROW_COUNTS, STREAMS, randn
from benchmark.timing import READ_BYTES_PER_US, Timing, graph_us
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.hyper import HyperWeights

_MIX = (2 + STREAMS) * STREAMS
_SUBLAYERS = 80
_QUERY_RANK = 1280
_PEER_MIX_US = {1: 10.6, 8: 13.7, 64: 14.1, 8192: 149.0}
_PEER_STEP_US = {1: 3.7, 8: 3.9, 64: 5.1, 8192: 397.0}
_PEER_NORM_US = {1: 1.7, 8: 1.8, 64: 1.9, 8192: 66.0}


def _sublayer_weights() -> HyperWeights:
    fn = randn(_MIX, STREAMS * HIDDEN, scale=0.01, dtype=torch.float32)
    return HyperWeights(fn, randn(_MIX, dtype=torch.float32), randn(3, dtype=torch.float32), 20, 1e-6, EPS)


def _measure_rows(ops: Ops, rows: int, weights: list[HyperWeights]) -> Iterator[Timing]:
    streams, output, norm = randn(rows, STREAMS, HIDDEN), randn(rows, HIDDEN), randn(HIDDEN)
    mix = ops.hyper_mix(streams, weights[0])
    calls = _SUBLAYERS if rows <= 64 else 4
    mix_floor = (streams.nbytes + weights[0].fn.nbytes) / READ_BYTES_PER_US
    step_floor = 2 * (streams.nbytes + output.nbytes) / READ_BYTES_PER_US
    mix_peer, step_peer = _PEER_MIX_US[rows], _PEER_STEP_US[rows]

    us = graph_us(lambda i: ops.hyper_mix(streams, weights[i]), calls)
    yield Timing("hyper_mix", rows, us, mix_floor, "SGLang", mix_peer)
    us = graph_us(lambda _: ops.hyper_step(streams, output, mix, norm, EPS), calls)
    yield Timing("hyper_step", rows, us, step_floor, "SGLang", step_peer)
    us = graph_us(lambda i: ops.hyper_step(streams, output, ops.hyper_mix(streams, weights[i]), norm, EPS), calls)
    yield Timing("hyper_mix, then hyper_step", rows, us, mix_floor + step_floor, "SGLang", mix_peer + step_peer)

    us = graph_us(lambda _: ops.rms_norm(output, norm, EPS), calls)
    yield Timing(
        f"rms_norm {HIDDEN}", rows, us, 2 * output.nbytes / READ_BYTES_PER_US, "FlashInfer", _PEER_NORM_US[rows]
    )
    query, query_norm = randn(rows, _QUERY_RANK), randn(_QUERY_RANK)
    us = graph_us(lambda _: ops.rms_norm(query, query_norm, EPS), calls)
    yield Timing(f"rms_norm {_QUERY_RANK}", rows, us, 2 * query.nbytes / READ_BYTES_PER_US)


def measure(ops: Ops) -> Iterator[Timing]:
    weights = [_sublayer_weights() for _ in range(_SUBLAYERS)]
    for rows in ROW_COUNTS:
        yield from _measure_rows(ops, rows, weights)
