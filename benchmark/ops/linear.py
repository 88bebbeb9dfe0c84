"""Linear layers, the quantisation of their inputs included."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmark.comparison import Timing, compare
from benchmark.inputs import HIDDEN, ROW_COUNTS, fp8_weight, randn
from benchmark.peers import humming, pytorch
from benchmark.timing import BF16_FLOP_PER_US, FP8_FLOP_PER_US, READ_BYTES_PER_US
from sgl_kernel_ext.ops import Ops


@dataclass(frozen=True)
class _Matrix:
    outputs: int
    inputs: int
    groups: int = 1


_LAYER = (
    _Matrix(1792, HIDDEN),
    _Matrix(32768, 1280),
    _Matrix(8192, 4096, groups=8),
    _Matrix(HIDDEN, 8192),
    _Matrix(4608, HIDDEN),
    _Matrix(HIDDEN, 2304),
)
_ENGRAM = _Matrix(25600, 6144)
_VOCABULARY = 129280
_COPIES = 3  # enough for the weights to rotate past the L2 cache


def _measure_chain(ops: Ops, name: str, matrices: Sequence[_Matrix]) -> Iterator[Timing]:
    stored = [[fp8_weight(matrix.outputs, matrix.inputs) for matrix in matrices] for _ in range(_COPIES)]
    copies = [[ops.prepare_fp8(weight) for weight in weights] for weights in stored]
    size = sum(matrix.outputs * matrix.inputs for matrix in matrices)

    def time(rows: int) -> Timing:
        inputs = [randn(rows, matrix.groups, matrix.inputs) for matrix in matrices]
        ungrouped = [x[:, 0].contiguous() for x in inputs]  # the peers run one product of a grouped one's size
        peers = [pytorch.products(ungrouped, stored), *([humming.products(ungrouped, stored)] if rows <= 64 else [])]

        def chain(i: int) -> Tensor:
            return [ops.grouped_linear(x, own, True) for x, own in zip(inputs, copies[i % _COPIES], strict=True)][-1]

        floor = max(size / READ_BYTES_PER_US, 2 * rows * size / FP8_FLOP_PER_US)
        return compare(name, rows, floor, chain, *peers, calls=4 * _COPIES if rows <= 64 else 2)

    return map(time, ROW_COUNTS)


def _measure_head(ops: Ops, head: Tensor, rows: int) -> Timing:
    x = randn(rows, HIDDEN)
    floor = max(head.nbytes / READ_BYTES_PER_US, 2 * rows * head.numel() / BF16_FLOP_PER_US)
    return compare(
        "output head",
        rows,
        floor,
        lambda _: ops.dense(x, head, out_dtype=torch.float32),
        pytorch.dense(x, head),
        calls=4,
    )


def measure(ops: Ops) -> Iterator[Timing]:
    yield from _measure_chain(ops, "a layer's six FP8 products", _LAYER)
    yield from _measure_chain(ops, "Engram projection", [_ENGRAM])
    head = randn(_VOCABULARY, HIDDEN)
    for rows in (1, 8, 64):
        yield _measure_head(ops, head, rows)
