"""Dense products, the quantisation of their inputs included."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmark.inputs import HIDDEN, ROW_COUNTS, randn
from benchmark.timing import BF16_FLOP_PER_US, FP8_FLOP_PER_US, READ_BYTES_PER_US, Timing, graph_us
from sgl_kernel_ext.formats import E4M3, Q8
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.weights import Fp8Weight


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
_PEERS_OF_LAYER = {1: ("Humming", 95.0), 8: ("Humming", 96.0), 64: ("Humming", 113.0), 8192: ("cuBLAS", 3250.0)}
_PEERS_OF_ENGRAM = {1: ("Humming", 63.0), 8: ("Humming", 64.0), 64: ("Humming", 74.0), 8192: ("cuBLAS", 3040.0)}
_PEER_HEAD_US = {1: 467.0, 8: 469.0, 64: 487.0}


def _random_weight(ops: Ops, matrix: _Matrix) -> Fp8Weight:
    codes = randn(matrix.outputs, matrix.inputs, scale=64).to(E4M3).view(torch.uint8)
    blocks = (matrix.outputs // Q8.block, matrix.inputs // Q8.block)
    return ops.prepare_fp8(Fp8Weight(codes, torch.randint(112, 116, blocks, dtype=torch.uint8, device=codes.device)))


def _chain_us(ops: Ops, inputs: Sequence[Tensor], copies: Sequence[Sequence[Fp8Weight]]) -> float:
    def chain(i: int) -> None:
        for x, weight in zip(inputs, copies[i % _COPIES], strict=True):
            ops.grouped_linear(x, weight, True)

    return graph_us(chain, 4 * _COPIES if len(inputs[0]) <= 64 else 2)


def _measure_chain(
    ops: Ops, name: str, matrices: Sequence[_Matrix], peers: dict[int, tuple[str, float]]
) -> Iterator[Timing]:
    copies = [[_random_weight(ops, matrix) for matrix in matrices] for _ in range(_COPIES)]
    size = sum(matrix.outputs * matrix.inputs for matrix in matrices)
    for rows in ROW_COUNTS:
        us = _chain_us(ops, [randn(rows, matrix.groups, matrix.inputs) for matrix in matrices], copies)
        yield Timing(name, rows, us, max(size / READ_BYTES_PER_US, 2 * rows * size / FP8_FLOP_PER_US), *peers[rows])


def _measure_head(ops: Ops, head: Tensor, rows: int) -> Timing:
    x = randn(rows, HIDDEN)
    floor = max(head.nbytes / READ_BYTES_PER_US, 2 * rows * head.numel() / BF16_FLOP_PER_US)
    us = graph_us(lambda _: ops.dense(x, head, True), 4)
    return Timing("output head", rows, us, floor, "cuBLAS", _PEER_HEAD_US[rows])


def measure(ops: Ops) -> Iterator[Timing]:
    yield from _measure_chain(ops, "a layer's six FP8 products", _LAYER, _PEERS_OF_LAYER)
    yield from _measure_chain(ops, "Engram projection", [_ENGRAM], _PEERS_OF_ENGRAM)
    head = randn(_VOCABULARY, HIDDEN)
    for rows in _PEER_HEAD_US:
        yield _measure_head(ops, head, rows)
