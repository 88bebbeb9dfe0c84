"""Routing, the shared expert's activation and the sum of the experts."""

from collections.abc import Iterator

import torch

from benchmark.comparison import Timing, compare
from benchmark.inputs import HIDDEN, ROW_COUNTS, integers, randn
from benchmark.timing import BF16_FLOP_PER_US, READ_BYTES_PER_US
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.moe import Padding, Router

_TOP_K = 6
_INNER = 2304
_ROTATED_BYTES = 100e6


def _route(ops: Ops, rows: int, experts: int) -> Timing:
    x, slots = randn(rows, HIDDEN), torch.zeros(rows, dtype=torch.int32, device="cuda")
    marks = slots.bool(), Padding(slots, 1)
    bias = randn(experts, dtype=torch.float32)
    calls = int(_ROTATED_BYTES / (2 * experts * HIDDEN)) if rows <= 64 else 4
    routers = [Router(gate, bias, bias, _TOP_K, 1.5) for gate in randn(calls, experts, HIDDEN, scale=0.02)]
    floor = max((x.nbytes + routers[0].gate.nbytes) / READ_BYTES_PER_US, 2 * x.numel() * experts / BF16_FLOP_PER_US)
    return compare(f"route, {experts} experts", rows, floor, lambda i: ops.route(x, routers[i], *marks), calls=calls)


def _elementwise(ops: Ops, rows: int) -> Iterator[Timing]:
    up, routed, shared = randn(rows, 2 * _INNER), randn(rows, _TOP_K, HIDDEN), randn(rows, HIDDEN)
    yield compare("swiglu", rows, 1.5 * up.nbytes / READ_BYTES_PER_US, lambda _: ops.swiglu(up, 10.0))
    floor = (routed.nbytes + 2 * shared.nbytes) / READ_BYTES_PER_US
    chosen = integers(384, rows, _TOP_K, dtype=torch.int32)
    yield compare("sum_experts", rows, floor, lambda _: ops.sum_experts(routed, chosen, range(384), shared))


def measure(ops: Ops) -> Iterator[Timing]:
    for rows in ROW_COUNTS:
        yield _route(ops, rows, 48)
        yield _route(ops, rows, 384)
        yield from _elementwise(ops, rows)
