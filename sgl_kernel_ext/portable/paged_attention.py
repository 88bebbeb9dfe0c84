"""Paged attention, grouped-query or latent, that takes every length from the device.

A lane is one row's query for one head. A program takes consecutive lanes of one KV head, so that they share its
keys, and one of several equal splits of their context when there would be too few programs otherwise.

A mixed step starts with its decode rows, which get a launch of their own. In a graph only the device knows how many
they are, so it also chooses their splits.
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
_SCANNED_ROWS = tl.constexpr(512)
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
    do_not_specialize=["table_stride", "count", "splits"],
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
    splits: int,
    decodes: tl.tensor,
    scale: float,
    FORM: _Form,
    ONLY_DECODES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `log_totals`, `out` gets each split's result in float32. `scale` is for powers of two."""
    pdl_wait(PDL)
    skipped = 0
    if decodes is not None:
        if ONLY_DECODES:
            count, splits = tl.load(decodes), tl.load(decodes + 1)
        else:
            skipped = tl.load(decodes)
    blocks, turn = tl.cdiv(count * FORM.group, LANES), tl.program_id(0) // FORM.kv_heads
    if turn >= blocks * splits:
        return
    # Later rows see more keys, so they start first.
    block, split, kv_head = blocks - 1 - turn % blocks, turn // blocks, tl.program_id(0) % FORM.kv_heads
    lanes = block * LANES + tl.arange(0, BLOCK)
    rows, heads = lanes // FORM.group, kv_head * FORM.group + lanes % FORM.group
    live = (tl.arange(0, BLOCK) < LANES) & (rows < count)
    starts = q + rows.to(tl.int64) * q_stride + heads * q_head_stride
    places = (rows.to(tl.int64) * splits + split) * (FORM.kv_heads * FORM.group) + heads
    records = pool + kv_head * (FORM.head_dim * (1 if FORM.latent else 2))
    seen_to = tl.load(positions + rows, live, other=0)
    row = tl.maximum(block * LANES // FORM.group, skipped)
    last_row = tl.max(tl.where(tl.load(write_from + rows, live, other=_PADDING) == _PADDING, -1, rows))
    while row <= last_row:  # a turn for each sequence
        final = tl.minimum(row + tl.load(after + row), last_row)
        own, common = live & (rows >= row) & (rows <= final), tl.load(positions + row) + 1
        pages = page_table + tl.load(slots + row).to(tl.int64) * table_stride
        context = common + final - row
        share = tl.cdiv(context, splits * FORM.keys) * FORM.keys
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
    decodes: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    lane, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_wait(PDL)
    if decodes is not None:
        if lane // HEADS >= tl.load(decodes):
            return
        splits = tl.load(decodes + 1)
    places, real = (lane // HEADS * splits + tl.arange(0, SPLITS)) * HEADS + lane % HEADS, tl.arange(0, SPLITS) < splits
    logs = tl.load(log_totals + places, real, other=-float("inf"))
    parts = tl.load(partials + places[:, None] * VALUE_DIM + columns, real[:, None] & (columns < VALUE_DIM), other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(weights[:, None] * parts.to(tl.float32), 0) / tl.sum(weights)
    tl.store(out + lane * VALUE_DIM + columns, to_bf16(mixed), columns < VALUE_DIM)


@triton.jit(do_not_specialize=["count", "room", "most"], do_not_specialize_on_alignment=["after"])
def _count_decodes(after: tl.tensor, decodes: tl.tensor, count: int, room: int, most: int, PDL: tl.constexpr) -> None:
    """Rows get at `most` so many splits each, and share `room` for more than one."""
    pdl_wait(PDL)
    leading = count
    for start in range(0, loop_bound(count), _SCANNED_ROWS):
        rows = start + tl.arange(0, _SCANNED_ROWS)
        leading = tl.minimum(leading, tl.min(tl.where(tl.load(after + rows, rows < count, other=0) > 0, rows, count)))
    tl.store(decodes, leading)
    tl.store(decodes + 1, tl.minimum(tl.maximum(room // tl.maximum(leading, 1), 1), most))


def merge_splits(partials: Tensor, log_totals: Tensor, splits: int, out: Tensor, decodes: Tensor | None = None) -> None:
    """Join each row's consecutive results, [rows * splits, heads, value_dim], by their totals' logarithms to base 2."""
    rows, heads, value_dim = out.shape
    most, warps = (8, 1) if splits <= 8 else (_MAX_SPLITS, 4)
    _merge[rows * heads, triton.cdiv(value_dim, _WIDE)](
        partials, log_totals, out, splits, decodes, heads, value_dim, most, _WIDE, num_warps=warps, **pdl_launch()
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


def paged_attend(
    q: Tensor, rows: Rows, paged: Paged, kv_heads: int, value_dim: int, scale: float, decoding: bool
) -> Tensor:
    out = q.new_empty(*q.shape[:2], value_dim)
    if len(q) == 0:
        return out
    if decoding or rows.on_host is not None:
        single = decoding or len(rows.sequences()[0]) == len(rows)
        _Launch(q, rows, paged, kv_heads, out, single).run(scale)
        return out
    # A program of the prompts' tiling would walk through its decode rows' contexts one after another.
    lead = slice(len(paged.page_table))  # each decode row has a slot of its own
    decode_launch = _Launch(q[lead], rows[lead], paged, kv_heads, out[lead], single=True)
    decodes = decode_launch.count_decodes()
    _Launch(q, rows, paged, kv_heads, out, single=False).run(scale, decodes)
    decode_launch.run(scale, decodes)  # last, since the prompts' merge writes every row
    return out


class _Launch:
    def __init__(self, q: Tensor, rows: Rows, paged: Paged, kv_heads: int, out: Tensor, single: bool) -> None:
        self._q, self._rows, self._paged, self._out, self._single = q, rows, paged, out, single
        (_, heads, head_dim), (_, page, record), value_dim = q.shape, paged.pool.shape, out.shape[2]
        group, latent = heads // kv_heads, record == kv_heads * head_dim
        self._tiling = tiling = choose_tiling(group, value_dim, latent, single, q.device)
        self._form = _Form(group, kv_heads, head_dim, value_dim, latent, page, tiling.keys)
        self._most_splits = min(triton.cdiv(paged.page_table.shape[1] * page, tiling.keys), _MAX_SPLITS)

    def count_decodes(self) -> Tensor:
        """int32 [2]: the number of leading rows that are each a sequence, and of the splits of each one's context."""
        decodes = self._q.new_empty(2, dtype=torch.int32)
        _count_decodes[(1,)](self._rows.after, decodes, len(self._q), self._room, self._most_splits, **pdl_launch())
        return decodes

    def run(self, scale: float, decodes: Tensor | None = None) -> None:
        """With `decodes`, it computes only those rows if it is `single`, and else only the others."""
        q, rows, paged, out, tiling = self._q, self._rows, self._paged, self._out, self._tiling
        count, split_on_device = len(q), self._single and decodes is not None
        if split_on_device:
            splits, results = self._most_splits, max(count, self._room)
            programs = results * self._programs(1)
        else:
            splits = max(min(tiling.programs // self._programs(count), self._most_splits), 1)
            results, programs = count * splits, self._programs(count) * splits
        partials, log_totals = out, None
        if splits > 1:
            partials = q.new_empty(results, *out.shape[1:], dtype=torch.float32)
            log_totals = partials.new_empty(partials.shape[:2])
        _attend[(programs,)](
            q, *q.stride()[:2], rows.positions, rows.slots, rows.after, rows.write_from,
            paged.pool, paged.page_table, paged.page_table.stride(0), partials, log_totals, count, splits, decodes,
            scale / math.log(2), _Form(*map(tl.constexpr, self._form)), split_on_device,
            tiling.lanes, max(triton.next_power_of_2(tiling.lanes), 16),
            num_warps=tiling.warps, num_stages=tiling.stages, **pdl_launch(),
        )  # fmt: skip
        if log_totals is not None:
            merge_splits(partials, log_totals, splits, out, decodes if split_on_device else None)

    @property
    def _room(self) -> int:
        """The splits of all decode rows together that fill the GPU."""
        return self._tiling.programs // self._programs(1)

    def _programs(self, rows: int) -> int:
        count: int = triton.cdiv(rows * self._form.group, self._tiling.lanes) * self._form.kv_heads
        return count
