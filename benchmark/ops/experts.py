"""The routed experts, sorting by expert included."""

import math
from collections.abc import Iterator, Sequence

import torch

from benchmark.comparison import Timing, compare
from benchmark.inputs import HIDDEN, randn
from benchmark.peers import humming
from benchmark.timing import FP8_FLOP_PER_US, READ_BYTES_PER_US
from sgl_kernel_ext.formats import Q4I
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.weights import Fp4Experts

_TOP_K = 6
_INNER = 2304
_LIMIT = 10.0
_ROUTINGS = 8
# One rank's share of the published 384 experts: (name, experts, their width, rows).
_SHARDS = [(f"experts, 384 of width {width}", 384, width, (1, 64, 8192)) for width in (576, 288)]


def _matrices(experts: int, outputs: int, inputs: int) -> Fp4Experts:
    codes = torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(118, 121, (experts, outputs, inputs // Q4I.block), dtype=torch.uint8, device="cuda")
    return Fp4Experts(codes, scales)


def _routings(rows: int, experts: int) -> list[torch.Tensor]:
    """Uniform choices. Each avoids the experts of the one before where it can, so that none is still in the L2."""
    routings, used = [], torch.zeros(experts, device="cuda")
    for _ in range(_ROUTINGS):
        scores = torch.rand(rows, experts, device="cuda") - (used if rows == 1 else 0)
        routings.append(scores.topk(_TOP_K).indices.sort().values.int())
        used.index_fill_(0, routings[-1].flatten().long(), 1)
    return routings


def _floor_us(routings: list[torch.Tensor], inner: int) -> float:
    """For weights as large as the checkpoint's."""
    touched = math.fsum(len(chosen.unique()) for chosen in routings) / len(routings)
    read = touched * Q4I.record_bytes(3 * HIDDEN * inner)
    return max(read / READ_BYTES_PER_US, 6 * routings[0].numel() * HIDDEN * inner / FP8_FLOP_PER_US)


def _measure_layer(ops: Ops, name: str, experts: int, inner: int, row_counts: Sequence[int]) -> Iterator[Timing]:
    stored = _matrices(experts, 2 * inner, HIDDEN), _matrices(experts, HIDDEN, inner)
    up, down = map(ops.prepare_experts, stored)

    def time(rows: int) -> Timing:
        x, weights = randn(rows, HIDDEN), torch.ones(rows, _TOP_K, device="cuda")  # the peer applies none
        routings = _routings(rows, experts)[: _ROUTINGS if rows <= 64 else 2]
        peer = humming.experts(x, routings, *stored, lambda both: ops.swiglu(both, _LIMIT))
        return compare(
            name,
            rows,
            _floor_us(routings, inner),
            lambda i: ops.experts(x, routings[i], weights, up, down, _LIMIT, 0, experts),
            *([peer] if inner == _INNER else []),
            calls=len(routings),
        )

    return map(time, row_counts)


def measure(ops: Ops) -> Iterator[Timing]:
    for layer in [("experts", 48, _INNER, (1, 8, 64, 512, 2048, 8192)), *_SHARDS]:
        yield from _measure_layer(ops, *layer)
