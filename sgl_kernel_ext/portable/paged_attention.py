"""Paged attention, grouped-query or latent, that takes every length from the device.

A lane is one row's query for one head. A program takes consecutive lanes of one KV head, so that they share its
keys, and one of several equal splits of their context when there would be too few programs otherwise.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import dot_bf16, to_bf16
from sgl_kernel_ext.portable.launch import loop_bound, pdl_launch, pdl_wait
from sgl_kernel_ext.rows import NEVER, Paged, Rows

_PADDING = tl.constexpr(NEVER)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a lane that has seen nothing yet makes no NaN
_MAX_SPLITS = 64
_WIDE = 128  # values; longer ones leave registers for fewer lanes


class Tiling(NamedTuple):
    lanes: int
    keys: int
    warps: int
    stages: int
    programs: int  # contexts are split until there are about this many


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    group: int  # heads for each KV head
    kv_heads: int
    head_dim: int
    value_dim: int
    latent: bool
    page: int
    keys: int


@triton.jit
def _features(starts: tl.tensor, wanted: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT values from each of `starts` + FIRST, padded with zeros to a size that `tl.dot` takes."""
    columns = tl.arange(0, triton.next_power_of_2(COUNT if COUNT > 16 else 16))
    return tl.load(starts[:, None] + FIRST + columns, wanted[:, None] & (columns < COUNT), other=0.0)


@triton.jit
def _accumulate(
    state: tl.tuple,
    queries: tl.tuple,
    positions: tl.tensor,
    records: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    scale: float,
    FORM: _Form,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Add the keys from `first` to `end` to a running softmax. Unless MASKED, all lanes see whole tiles."""
    RECORD: tl.constexpr = FORM.kv_heads * FORM.head_dim * (1 if FORM.latent else 2)
    peak, total, mixed = state
    for start in range(loop_bound(first), loop_bound(end), FORM.keys):
        context = start + tl.arange(0, FORM.keys)
        real = context < end if MASKED else tl.full([FORM.keys], True, tl.int1)
        if FORM.page % FORM.keys == 0:
            page = tl.load(pages + start // FORM.page)
        else:
            page = tl.load(pages + context // FORM.page, real, other=0)
        starts = records + page.to(tl.int64) * (FORM.page * RECORD) + context % FORM.page * RECORD
        keys = _features(starts, real, 0, FORM.value_dim)
        logits = dot_bf16(queries[0], tl.trans(keys), tl.zeros([peak.shape[0], FORM.keys], tl.float32))
        if FORM.head_dim > FORM.value_dim:
            rest = _features(starts, real, FORM.value_dim, FORM.head_dim - FORM.value_dim)
            logits = dot_bf16(queries[1], tl.trans(rest), logits)
        if MASKED:
            logits = tl.where(context <= positions[:, None], logits, -float("inf"))
        higher = tl.maximum(peak, tl.max(logits, 1) * scale)
        weights, fade = tl.exp2(logits * scale - higher[:, None]), tl.exp2(peak - higher)
        values = keys if FORM.latent else _features(starts, real, FORM.head_dim, FORM.value_dim)
        mixed = dot_bf16(to_bf16(weights), values, mixed * fade[:, None])
        peak, total = higher, total * fade + tl.sum(weights, 1)
    return peak, total, mixed


@triton.jit(
    do_not_specialize=["table_stride", "count"],
    do_not_specialize_on_alignment=["positions", "slots", "after", "write_from"],
)
def _attend(
    q: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    positions: tl.tensor,
    slots: tl.tensor,
    after: tl.tensor,
    write_from: tl.tensor,
    pool: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    out: tl.tensor,
    log_totals: tl.tensor,
    count: int,
    scale: float,
    FORM: _Form,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `log_totals`, `out` gets each split's result in float32. `scale` is for powers of two."""
    # Later rows see more keys, so they start first.
    block = tl.num_programs(0) // FORM.kv_heads - 1 - tl.program_id(0) // FORM.kv_heads
    kv_head, split = tl.program_id(0) % FORM.kv_heads, tl.program_id(1)
    lanes = block * LANES + tl.arange(0, BLOCK)
    rows, heads = lanes // FORM.group, kv_head * FORM.group + lanes % FORM.group
    live = (tl.arange(0, BLOCK) < LANES) & (rows < count)
    starts = q + rows.to(tl.int64) * q_stride + heads * q_head_stride
    places = (rows.to(tl.int64) * tl.num_programs(1) + split) * (FORM.kv_heads * FORM.group) + heads
    records = pool + kv_head * (FORM.head_dim * (1 if FORM.latent else 2))
    pdl_wait(PDL)
    seen_to = tl.load(positions + rows, live, other=0)
    row = block * LANES // FORM.group
    last_row = tl.max(tl.where(tl.load(write_from + rows, live, other=_PADDING) == _PADDING, -1, rows))
    while row <= last_row:  # a turn for each sequence
        final = tl.minimum(row + tl.load(after + row), last_row)
        own, common = live & (rows >= row) & (rows <= final), tl.load(positions + row) + 1
        pages = page_table + tl.load(slots + row).to(tl.int64) * table_stride
        context = common + final - row
        share = tl.cdiv(context, tl.num_programs(1) * FORM.keys) * FORM.keys
        first, end = split * share, tl.minimum((split + 1) * share, context)
        edge = tl.maximum(first, tl.minimum(common, end) // FORM.keys * FORM.keys)
        head = _features(starts, own, 0, FORM.value_dim)
        queries = head, _features(starts, own, FORM.value_dim, FORM.head_dim - FORM.value_dim)
        state = tl.full([BLOCK], _LOWEST, tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros(head.shape, tl.float32)
        state = _accumulate(state, queries, seen_to, records, pages, first, edge, scale, FORM, False)
        peak, total, mixed = _accumulate(state, queries, seen_to, records, pages, edge, end, scale, FORM, True)
        total = tl.where(total == 0, 1.0, total)
        mixed *= (1 / total)[:, None]
        if log_totals is None:
            mixed = to_bf16(mixed)
        else:
            tl.store(log_totals + places, peak + tl.log2(total), own)
        columns = tl.arange(0, head.shape[1])
        tl.store(out + places[:, None] * FORM.value_dim + columns, mixed, own[:, None] & (columns < FORM.value_dim))
        row = final + 1


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: int,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    lane, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places, real = (lane // HEADS * splits + tl.arange(0, SPLITS)) * HEADS + lane % HEADS, tl.arange(0, SPLITS) < splits
    pdl_wait(PDL)
    logs = tl.load(log_totals + places, real, other=-float("inf"))
    parts = tl.load(partials + places[:, None] * VALUE_DIM + columns, real[:, None] & (columns < VALUE_DIM), other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(weights[:, None] * parts.to(tl.float32), 0) / tl.sum(weights)
    tl.store(out + lane * VALUE_DIM + columns, to_bf16(mixed), columns < VALUE_DIM)


def merge_splits(partials: Tensor, log_totals: Tensor, splits: int, out: Tensor) -> None:
    """Join each row's consecutive results, [rows * splits, heads, value_dim], by their totals' logarithms to base 2."""
    rows, heads, value_dim = out.shape
    most, warps = (8, 1) if splits <= 8 else (_MAX_SPLITS, 4)
    _merge[rows * heads, triton.cdiv(value_dim, _WIDE)](
        partials, log_totals, out, splits, heads, value_dim, most, _WIDE, num_warps=warps, **pdl_launch()
    )


@functools.cache
def _roomy(device: torch.device) -> bool:
    """Whether a block may have as much shared memory as on Hopper."""
    if device.type == "cpu":
        return True
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0) >= 227 << 10


def choose_tiling(group: int, value_dim: int, latent: bool, single: bool, device: torch.device) -> Tiling:
    """`single` says that each row is a sequence of its own."""
    if not _roomy(device) or (value_dim > _WIDE and not latent):
        lanes = 16 if value_dim > _WIDE else 64
        return Tiling(min(group, lanes) if single else lanes, keys=32, warps=4, stages=1, programs=256)
    if value_dim > _WIDE:
        return Tiling(min(group, 16), 64, 4, 3, 256) if single else Tiling(64, 64, 8, 2, 128)
    if single:
        return Tiling(min(group, 64), 64, 4, 3, 256) if value_dim > 64 else Tiling(min(group, 16), 32, 2, 5, 1024)
    return Tiling(128, 64, 8, 5, 128) if value_dim > 64 else Tiling(128, 64, 4, 3, 256)


def _as_padding(rows: Rows, chosen: Tensor) -> Rows:
    padded = Rows(rows.table * ~chosen)
    padded.write_from.masked_fill_(chosen, NEVER)
    return padded


def paged_attend(
    q: Tensor, rows: Rows, paged: Paged, kv_heads: int, value_dim: int, scale: float, decoding: bool
) -> Tensor:
    if decoding or rows.on_host is not None:
        single = decoding or len(rows.sequences()[0]) == len(rows)
        return _launch(q, rows, paged, kv_heads, value_dim, scale, single)
    # A program of the prompts' tiling would walk through its decode rows' contexts one after another. So each kind of
    # row gets a launch of its own, in which the other kind is padding.
    lone = (rows.before == 0) & (rows.after == 0)
    decoded, prefilled = (
        _launch(q, _as_padding(rows, others), paged, kv_heads, value_dim, scale, single)
        for others, single in [(~lone, True), (lone, False)]
    )
    return decoded.where(lone[:, None, None], prefilled)


def _launch(q: Tensor, rows: Rows, paged: Paged, kv_heads: int, value_dim: int, scale: float, single: bool) -> Tensor:
    (count, heads, head_dim), (_, page, record) = q.shape, paged.pool.shape
    out = q.new_empty(count, heads, value_dim)
    if count == 0:
        return out
    latent = record == kv_heads * head_dim
    tiling = choose_tiling(heads // kv_heads, value_dim, latent, single, q.device)
    form = _Form(heads // kv_heads, kv_heads, head_dim, value_dim, latent, page, tiling.keys)
    programs = triton.cdiv(count * form.group, tiling.lanes) * kv_heads
    splits = min(tiling.programs // programs, triton.cdiv(paged.page_table.shape[1] * page, tiling.keys), _MAX_SPLITS)
    partials, log_totals = out, None
    if splits > 1:
        partials = q.new_empty(count * splits, heads, value_dim, dtype=torch.float32)
        log_totals = partials.new_empty(count * splits, heads)
    _attend[programs, max(splits, 1)](
        q, *q.stride()[:2], rows.positions, rows.slots, rows.after, rows.write_from,
        paged.pool, paged.page_table, paged.page_table.stride(0), partials, log_totals, count, scale / math.log(2),
        _Form(*map(tl.constexpr, form)), tiling.lanes, max(triton.next_power_of_2(tiling.lanes), 16),
        num_warps=tiling.warps, num_stages=tiling.stages, **pdl_launch(),
    )  # fmt: skip
    if log_totals is not None:
        merge_splits(partials, log_totals, splits, out)
    return out
