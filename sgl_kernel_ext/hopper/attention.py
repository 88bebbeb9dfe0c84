"""Attention straight from the packed records, for heads of 512 features of which 64 rotate."""

import functools
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from sgl_kernel_ext.formats import Q4C, Q8, MixedFormat, RecordFormat
from sgl_kernel_ext.hopper import linear
from sgl_kernel_ext.hopper.device import multiprocessors
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.hopper.linear import QuantizedInput, TiledWeight
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.portable import attention as portable
from sgl_kernel_ext.reference.attention import HeadProjection, Picked
from sgl_kernel_ext.rows import Recent, Rows

_MAX_WINDOW = 192
_MAX_PICKS = 512  # of a segment. Only with mixed records may a row have several segments
_MIXED = MixedFormat(kept=64)
_ENTRY_FORMATS: dict[RecordFormat, RecordFormat] = {Q8: Q4C, _MIXED: _MIXED}  # by the window's
_TILE = 64
_STREAM_HEADS, _NARROW_HEADS = 64, 16
_MAX_SPLIT_TILES, _MAX_SPLIT_VALUE_TILES = 10, 12  # as in attention_slices.cuh
# The split kernel's heads for a cluster and blocks in it, fastest first.
_SPLITS = {Q8: ((8, 8), (16, 8), (8, 4), (16, 4), (32, 4)), _MIXED: ((8, 8), (16, 8), (32, 8))}


class _Kernel(IntEnum):
    """As in attention.cu. Each has a header of its name."""

    SPLIT = 0
    NARROW = 1
    STREAM = 2


class _Plan(NamedTuple):
    kernel: _Kernel
    heads: int  # of a block
    cluster: int = 1  # the blocks that share those heads of a row


@functools.cache
def _library(form: RecordFormat, query_norm: bool) -> Library:
    return Library.of(
        "attention.cu",
        MAX_WINDOW=_MAX_WINDOW,
        MAX_PICKS=_MAX_PICKS,
        MIXED_RECORDS=form == _MIXED,
        QUERY_NORM=query_norm,
    )


def _plan(rows: int, heads: int, window: int, top_k: int, sms: int, form: RecordFormat) -> _Plan:
    """Share a row among the most blocks that each still get an SM. All plans give the same bits."""
    window_tiles = -(-window // _TILE)
    tiles = window_tiles + -(-min(top_k, _MAX_PICKS) // _TILE)
    if tiles <= _MAX_SPLIT_TILES and tiles + window_tiles * (form == Q8) <= _MAX_SPLIT_VALUE_TILES:
        for share, size in _SPLITS[form]:
            # A cluster stays within one GPC of about 16 SMs, and one GPC may be much smaller.
            if rows * -(-heads // share) <= (sms // 16 - 1) * (16 // size):
                return _Plan(_Kernel.SPLIT, share, size)
    # The narrow kernel's blocks are slow until several share an SM.
    if heads <= _NARROW_HEADS and rows > 2 * sms:
        return _Plan(_Kernel.NARROW, 8 if heads <= 8 else _NARROW_HEADS)
    paired = 2 * rows * -(-heads // _STREAM_HEADS) <= sms and tiles > 1
    return _Plan(_Kernel.STREAM, _STREAM_HEADS, 2 if paired else 1)


def _plan_for(q: Tensor, window: int, picked: Picked | None, form: RecordFormat) -> _Plan:
    top_k = 0 if picked is None else _MAX_PICKS if picked.picks is None else picked.picks.shape[1]
    return _plan(len(q), q.shape[1], window, top_k, multiprocessors(q.device), form)


def _launch(
    out: Tensor | QuantizedInput,
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    picked: Picked | None,
    form: RecordFormat,
    q_eps: float | None,
    block_rows: int = 0,
) -> None:
    plan, quantized = _plan_for(q, window, picked, form), out if isinstance(out, QuantizedInput) else None
    _library(form, q_eps is not None).launch(
        "attend",
        q=q,
        sink=sink,
        rope=rope,
        row_table=rows.table,
        fresh=recent.fresh,
        ring=recent.ring,
        window=window,
        block_rows=block_rows,
        pool=picked.entries.pool if picked else None,
        page_table=picked.entries.page_table if picked else None,
        picks=picked.picks if picked else None,
        ratio=picked.entries.ratio if picked else 0,
        q_eps=q_eps or 0.0,
        out=out if isinstance(out, Tensor) else None,
        quantized=quantized.memory if quantized else None,
        padded_rows=quantized.padded_rows if quantized else 0,
        kernel=plan.kernel,
        block_heads=plan.heads,
        cluster=plan.cluster,
        sms=multiprocessors(q.device),
    )


def attend(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    picked: Picked | None,
    form: RecordFormat = Q8,
    q_eps: float | None = None,
) -> Tensor:
    out = q.new_empty(q.shape)
    _launch(out, q, sink, rope, rows, recent, window, picked, form, q_eps)
    return out


def attend_block(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    block: int,
    form: RecordFormat = Q8,
    q_eps: float | None = None,
) -> Tensor:
    if window + block > _MAX_WINDOW:
        return portable.attend_block(q, sink, rope, rows, recent, window, block, form, q_eps)
    out = q.new_empty(q.shape)
    _launch(out, q, sink, rope, rows, recent, window + block, None, form, q_eps, block)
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
    form: RecordFormat = Q8,
    q_eps: float | None = None,
) -> Tensor:
    """With many rows, each kernel writes the next one's FP8 input, which spares two passes over wide tensors."""
    groups, down, up, count = projection.groups, projection.down, projection.up, len(q)
    if not (
        projection.round_input
        and isinstance(down, TiledWeight)
        and isinstance(up, TiledWeight)
        and _plan_for(q, window, picked, form) in (_Plan(_Kernel.STREAM, q.shape[1]), _Plan(_Kernel.NARROW, q.shape[1]))
        and linear.can_quantize_result(count, groups, down)
    ):
        attended = attend(q, sink, rope, rows, recent, window, picked, form, q_eps).view(count, groups, -1)
        return linear.linear(linear.grouped_linear(attended, down, projection.round_input), up)
    heads, low_rank = QuantizedInput.empty(count, groups, down), QuantizedInput.empty(count, 1, up)
    out = q.new_empty(count, up.outputs)
    _launch(heads, q, sink, rope, rows, recent, window, picked, form, q_eps)
    linear.multiply_quantized(heads, down, low_rank)
    linear.multiply_quantized(low_rank, up, out)
    return out


def libraries(shapes: Shapes) -> list[Library]:
    form = shapes.window_format
    fits = (shapes.head_dim, shapes.rope_dim) == (512, 64) and _ENTRY_FORMATS.get(form) == shapes.entry_format
    fits &= shapes.window <= _MAX_WINDOW and shapes.page_size.bit_count() == 1
    fits &= form == _MIXED or (shapes.index_topk <= _MAX_PICKS and not shapes.unpicked_ratio)
    return [_library(form, shapes.query_norm)] if fits else []
