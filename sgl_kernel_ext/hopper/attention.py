"""Attention straight from the packed records, for heads of 512 features of which 64 rotate."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from sgl_kernel_ext.hopper import linear
from sgl_kernel_ext.hopper.build import load
from sgl_kernel_ext.hopper.device import multiprocessors
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.hopper.linear import QuantizedInput, TiledWeight
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.reference.attention import HeadProjection, Picked
from sgl_kernel_ext.rows import Recent, Rows

_MAX_WINDOW = 192
_MAX_PICKS = 512
_TILE = 64
_STREAM_HEADS = 64
_SPLIT_HEADS = 16
_LEAST_NARROW_TILES = 24  # for each multiprocessor: that kernel's blocks are slow until several share one


class _Kernel(IntEnum):
    """As in attention.cu. Each has a header of its name."""

    SPLIT = 0
    NARROW = 1
    STREAM = 2


class _Plan(NamedTuple):
    kernel: _Kernel
    cluster: int = 1  # the blocks that share a row's tiles


def _plan(rows: int, heads: int, tiles: int, processors: int) -> _Plan:
    """Share a row among the most blocks for which each still has a multiprocessor of its own."""
    clusters = rows * -(-heads // _SPLIT_HEADS)
    # A cluster stays within one group of about 16 multiprocessors, and one such group may be much smaller.
    groups = processors // 16 - 1
    for size in (10, 5, 4, 3, 2):
        if size <= tiles and clusters <= (processors // 2 if size == 2 else groups * (16 // size)):
            return _Plan(_Kernel.SPLIT, size)
    if heads != _STREAM_HEADS:
        return _Plan(_Kernel.NARROW if clusters * tiles >= _LEAST_NARROW_TILES * processors else _Kernel.SPLIT)
    if tiles <= 2 and clusters <= processors:
        return _Plan(_Kernel.SPLIT)
    return _Plan(_Kernel.STREAM, 2 if 2 * rows <= processors and tiles > 4 else 1)


def _picked_arguments(picked: Picked | None) -> tuple[Tensor | int | None, ...]:
    if picked is None:
        return None, 0, 0, None, 0, 0, None, 0, 0
    pool, table, picks = picked.entries.pool, picked.entries.page_table, picked.picks
    return (
        pool,
        pool.shape[0],
        pool.shape[1],
        table,
        table.stride(0),
        table.shape[1],
        picks,
        picks.stride(0),
        picks.shape[1],
    )


def _plan_for(q: Tensor, window: int, picked: Picked | None) -> _Plan:
    top_k = picked.picks.shape[1] if picked else 0
    return _plan(len(q), q.shape[1], -(-window // _TILE) + -(-top_k // _TILE), multiprocessors(q.device))


def _launch(
    out: Tensor | QuantizedInput,
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    picked: Picked | None,
) -> None:
    count, heads, _ = q.shape
    fresh, ring = recent.fresh, recent.ring
    load("attention.cu", MAX_WINDOW=_MAX_WINDOW, MAX_PICKS=_MAX_PICKS).launch(
        "attend",
        *(q, q.stride(0), count, heads, sink, rope, len(rope), rows.table, rows.table.stride(0)),
        *(fresh, fresh.stride(0), ring, ring.stride(0), ring.shape[0], ring.shape[1], window),
        *_picked_arguments(picked),
        *((out, None, 0) if isinstance(out, Tensor) else (None, out.memory, out.padded_rows)),
        *_plan_for(q, window, picked),
        multiprocessors(q.device),
    )


def attend(
    q: Tensor, sink: Tensor, rope: Tensor, rows: Rows, recent: Recent, window: int, picked: Picked | None
) -> Tensor:
    out = q.new_empty(q.shape)
    _launch(out, q, sink, rope, rows, recent, window, picked)
    return out


def attend_and_project(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    picked: Picked | None,
    projection: HeadProjection,
) -> Tensor:
    """With many rows, each kernel writes the next one's FP8 input, which spares two passes over wide tensors."""
    groups, down, up, count = projection.groups, projection.down, projection.up, len(q)
    if not (
        projection.round_input
        and isinstance(down, TiledWeight)
        and isinstance(up, TiledWeight)
        and _plan_for(q, window, picked) == _Plan(_Kernel.STREAM)
        and linear.can_quantize_result(count, groups, down)
    ):
        attended = attend(q, sink, rope, rows, recent, window, picked).view(count, groups, -1)
        return linear.linear(linear.grouped_linear(attended, down, projection.round_input), up)
    heads, low_rank = QuantizedInput.empty(count, groups, down), QuantizedInput.empty(count, 1, up)
    out = q.new_empty(count, up.outputs)
    _launch(heads, q, sink, rope, rows, recent, window, picked)
    linear.multiply_quantized(heads, down, low_rank)
    linear.multiply_quantized(low_rank, up, out)
    return out


def libraries(shapes: Shapes) -> list[Library]:
    fits = shapes.window <= _MAX_WINDOW and shapes.index_topk <= _MAX_PICKS and shapes.page_size.bit_count() == 1
    if not fits or (shapes.head_dim, shapes.rope_dim) != (512, 64):
        return []
    return [Library.of("attention.cu", MAX_WINDOW=_MAX_WINDOW, MAX_PICKS=_MAX_PICKS)]
