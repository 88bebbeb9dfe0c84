"""The routed experts, sorting by expert included."""

import math
from collections.abc import Iterator

import torch

from benchmark.inputs import HIDDEN, randn
from benchmark.timing import FP8_FLOP_PER_US, READ_BYTES_PER_US, Timing, graph_us
from sgl_kernel_ext.formats import Q4I
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.weights import Fp4Experts

_TOP_K = 6
_INNER = 2304
_LIMIT = 10.0
_ROUTINGS = 8
_PEER = "humming, FP8 inputs, sorting excluded"
_PEER_US = {1: 55.0, 8: 216.0, 64: 326.0, 8192: 3590.0}
# One rank's share of the published 384 experts: (name, experts, their width, rows).
_SHARDS = [(f"experts, 384 of width {width}", 384, width, (1, 64, 8192)) for width in (576, 288)]


def _matrices(ops: Ops, experts: int, outputs: int, inputs: int) -> Fp4Experts:
    codes = torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(118, 121, (experts, outputs, inputs // Q4I.block), dtype=torch.uint8, device="cuda")
    return ops.prepare_experts(Fp4Experts(codes, scales))


def _routings(rows: int, experts: int) -> list[torch.Tensor]:
    """Uniform choices. Each avoids the experts of the one before where it can, so that none is still in the L2."""
    routings, used = [], torch.zeros(experts, device="cuda")
    for _ in range(_ROUTINGS):
        scores = torch.rand(rows, experts, device="cuda") - (used if rows == 1 else 0)
        routings.append(scores.topk(_TOP_K).indices.sort().values.int())
        used.index_fill_(0, routings[-1].flatten().long(), 1)
    return routings


def _time(ops: Ops, rows: int, up: Fp4Experts, down: Fp4Experts, inner: int) -> tuple[float, float]:
    """The time and its floor, for weights as large as the checkpoint's."""
    x, weights = randn(rows, HIDDEN), torch.rand(rows, _TOP_K, device="cuda")
    routings = _routings(rows, len(up.codes))[: _ROUTINGS if rows <= 64 else 2]
    us = graph_us(lambda i: ops.experts(x, routings[i], weights, up, down, _LIMIT), len(routings))
    touched = math.fsum(len(chosen.unique()) for chosen in routings) / len(routings)
    read = touched * Q4I.record_bytes(3 * HIDDEN * inner)
    return us, max(read / READ_BYTES_PER_US, 6 * rows * _TOP_K * HIDDEN * inner / FP8_FLOP_PER_US)


def measure(ops: Ops) -> Iterator[Timing]:
    for name, experts, inner, row_counts in [("experts", 48, _INNER, (1, 8, 64, 512, 2048, 8192)), *_SHARDS]:
        up, down = _matrices(ops, experts, 2 * inner, HIDDEN), _matrices(ops, experts, HIDDEN, inner)
        for rows in row_counts:
            peer_us = _PEER_US.get(rows) if inner == _INNER else None
            yield Timing(name, rows, *_time(ops, rows, up, down, inner), _PEER if peer_us else "", peer_us)
        del up, down
