"""Making and storing cache records."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.formats import Q4C, Q4I, Q8, RecordFormat
from sgl_kernel_ext.portable.entries import records_of
from sgl_kernel_ext.portable.formats import (
    hadamard,
    pack_nibbles,
    quantize_q4c,
    quantize_q4i,
    quantize_q8,
    rotate,
    round_bf16,
    to_bf16,
)
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.portable.norm import normalize, row_options
from sgl_kernel_ext.rows import Paged, Recent, Rows

_RECENT_ROWS = 4  # per program: copying one row is too little work to pay for starting it
_RECENT_COLUMNS = 1024
_POOLED_AT_ONCE = 16  # positions


@functools.cache
def _format_constants(form: RecordFormat, width: int) -> dict[str, int]:
    records = records_of(form, width)
    constants = {"BITS": records.bits, "PER_SCALE": records.block, "KEPT": records.kept, "BYTES": records.size}
    return {name: constant.value for name, constant in constants.items()}


@triton.jit
def _pack(
    record: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    PER_SCALE: tl.constexpr,
    KEPT: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """Write one padded row of values as a record."""
    BLOCK: tl.constexpr = values.shape[0]
    CODED: tl.constexpr = WIDTH - KEPT
    SCALES_AT: tl.constexpr = CODED * BITS // 8 + 2 * KEPT
    columns, blocks = tl.arange(0, BLOCK), tl.reshape(values, [BLOCK // PER_SCALE, PER_SCALE])
    if BITS == 8:
        codes, scales = quantize_q8(blocks)
        tl.store(record + columns, tl.reshape(codes, [BLOCK]).to(tl.uint8), columns < CODED)
    else:
        codes, scales = quantize_q4c(blocks) if PER_SCALE == 16 else quantize_q4i(blocks)
        pairs = tl.arange(0, BLOCK // 2)
        tl.store(record + pairs, pack_nibbles(tl.reshape(codes, [BLOCK])), pairs < CODED // 2)
    indices = tl.arange(0, BLOCK // PER_SCALE)[:, None]
    tl.store(record + SCALES_AT + indices, scales.to(tl.uint8), indices < CODED // PER_SCALE)
    if KEPT:
        kept = (record + CODED).to(tl.pointer_type(tl.bfloat16))
        tl.store(kept + (columns - CODED), to_bf16(values), (columns >= CODED) & (columns < WIDTH))
        padding = SCALES_AT + CODED // PER_SCALE + tl.arange(0, 8)
        tl.store(record + padding, 0, padding < BYTES)


@triton.jit
def _report(values: tl.tensor, non_finite: tl.tensor, slot: tl.tensor, before: tl.tensor) -> None:
    """A masked atomic for each value, so that finite rows pay for no reduction."""
    faulty = (values.to(tl.int32, bitcast=True) & 0x7F800000) == 0x7F800000
    zeros = tl.zeros(values.shape, tl.int32)
    tl.atomic_min(non_finite + slot + zeros, before + zeros, faulty, sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["positions", "slots", "before"])
def _window_records(
    kv: tl.tensor,
    kv_stride: int,
    norm: tl.tensor,
    eps: float,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    before: tl.tensor,
    non_finite: tl.tensor | None,
    records: tl.tensor,
    ROPE: tl.constexpr,
    BITS: tl.constexpr,
    PER_SCALE: tl.constexpr,
    KEPT: tl.constexpr,
    BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(norm + columns, inside, other=0.0)
    pdl_wait(PDL)
    angles = rope + tl.load(positions + row).to(tl.int64) * ROPE
    slot, preceding = tl.load(slots + row), tl.load(before + row)
    x = normalize(tl.load(kv + row * kv_stride + columns, inside, other=0.0).to(tl.float32), weight, eps, WIDTH)
    x = rotate(x.to(tl.float32), angles, columns - (WIDTH - ROPE), ROPE, False)
    _pack(records + row * BYTES, x, WIDTH, BITS, PER_SCALE, KEPT, BYTES)
    if non_finite is not None:
        _report(x, non_finite, slot, preceding)


def window_records(
    kv: Tensor,
    norm: Tensor,
    eps: float,
    rope: Tensor,
    rows: Rows,
    non_finite: Tensor | None = None,
    form: RecordFormat = Q8,
) -> Tensor:
    count, width = kv.shape
    records = kv.new_empty(count, form.record_bytes(width), dtype=torch.uint8)
    _window_records[(count,)](
        kv,
        kv.stride(0),
        norm,
        eps,
        rope,
        rows.positions,
        rows.slots,
        rows.before,
        non_finite,
        records,
        2 * rope.shape[1],
        **_format_constants(form, width),
        **row_options(width, per_warp=128),
        **pdl_launch(),
    )
    return records


@triton.jit(
    do_not_specialize=["count"], do_not_specialize_on_alignment=["fresh", "ring", "positions", "slots", "after"]
)
def _store_recent(
    fresh: tl.tensor,
    fresh_stride: int,
    ring: tl.tensor,
    slot_stride: int,
    positions: tl.tensor,
    slots: tl.tensor,
    after: tl.tensor,
    count: int,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_wait(PDL)
    places = tl.load(slots + rows, rows < count).to(tl.int64) * slot_stride
    places += tl.load(positions + rows, rows < count) % SIZE * WIDTH
    kept = tl.load(after + rows, rows < count, other=SIZE) < SIZE
    # Wide records are worth the wait for `kept`, since a prompt keeps few of them.
    wanted = kept if fresh.dtype.element_ty.primitive_bitwidth > 8 else rows < count
    records = tl.load(fresh + rows[:, None] * fresh_stride + columns, wanted[:, None] & (columns < WIDTH))
    tl.store(ring + places[:, None] + columns, records, kept[:, None] & (columns < WIDTH))


def store_recent(recent: Recent, rows: Rows) -> None:
    records = (recent.fresh, recent.fresh.stride(0), recent.ring, recent.ring.stride(0))
    fields = (rows.positions, rows.slots, rows.after)
    size, width = recent.ring.shape[1:]
    columns = min(triton.next_power_of_2(width), _RECENT_COLUMNS)
    _store_recent[(triton.cdiv(len(rows), _RECENT_ROWS), triton.cdiv(width, columns))](
        *records, *fields, len(rows), size, width, _RECENT_ROWS, columns, **pdl_launch()
    )


@triton.jit
def _writes(position: tl.tensor, write_from: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    return ((position + 1) % RATIO == 0) & (position >= write_from)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots", "before", "write_from"])
def _pool_groups(
    fresh: tl.tensor,
    fresh_stride: int,
    ring: tl.tensor,
    slot_stride: int,
    ring_stride: int,
    positions: tl.tensor,
    slots: tl.tensor,
    before: tl.tensor,
    write_from: tl.tensor,
    bias: tl.tensor | None,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(norm + columns, inside, other=0.0)
    pdl_wait(PDL)
    position, preceding = tl.load(positions + row), tl.load(before + row)
    ring += tl.load(slots + row).to(tl.int64) * slot_stride
    pooled = tl.zeros([BLOCK], tl.float32)
    if _writes(position, tl.load(write_from + row), RATIO):
        gate_max, gate_sum = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
        for first in range(0, GROUPS * RATIO, TILE):
            back = first + tl.arange(0, TILE)[:, None]
            exists = back <= tl.minimum(position, GROUPS * RATIO - 1)
            channels = (GROUPS - 1 - back // RATIO) * WIDTH + columns
            older = ring + (position - back) % SIZE * ring_stride
            record = tl.where(back <= preceding, fresh + (row - back) * fresh_stride, older)
            values = tl.load(record + channels, exists & inside, other=0.0)
            gates = tl.load(record + GROUPS * WIDTH + channels, exists & inside, other=0.0)
            if bias is not None:
                gates += tl.load(
                    bias + (RATIO - 1 - back % RATIO) * (GROUPS * WIDTH) + channels, exists & inside, other=0.0
                )
            gates = tl.where(exists, gates, -float("inf"))
            new_max = tl.maximum(gate_max, tl.max(gates, 0))
            rescale, weights = tl.exp(gate_max - new_max), tl.exp(gates - new_max)
            pooled, gate_sum = pooled * rescale + tl.sum(values * weights, 0), gate_sum * rescale + tl.sum(weights, 0)
            gate_max = new_max
        pooled = normalize(round_bf16(pooled / gate_sum), weight, eps, WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, to_bf16(pooled), inside)


def pool_groups(
    recent: Recent, rows: Rows, ratio: int, norm: Tensor, eps: float, bias: Tensor | None = None, overlap: bool = False
) -> Tensor:
    fresh, ring, groups = recent.fresh, recent.ring, 1 + overlap
    out = norm.new_empty(len(rows), len(norm))
    records = (fresh, fresh.stride(0), ring, ring.stride(0), ring.stride(1))
    fields = (rows.positions, rows.slots, rows.before, rows.write_from)
    tile = min(triton.next_power_of_2(groups * ratio), _POOLED_AT_ONCE)
    options = row_options(len(norm), per_warp=128 if tile < _POOLED_AT_ONCE else 64) | pdl_launch()
    _pool_groups[(len(rows),)](*records, *fields, bias, norm, eps, out, ring.shape[1], ratio, groups, tile, **options)
    return out


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["positions", "slots", "before", "write_from", "page_table"],
)
def _store_entries(
    x: tl.tensor,
    x_stride: int,
    norm: tl.tensor | None,
    eps: float,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    before: tl.tensor,
    write_from: tl.tensor,
    non_finite: tl.tensor | None,
    pool: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    PER_PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    ROPE: tl.constexpr,
    HADAMARD: tl.constexpr,
    BITS: tl.constexpr,
    PER_SCALE: tl.constexpr,
    KEPT: tl.constexpr,
    BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if norm is not None:
        weight = tl.load(norm + columns, columns < WIDTH, other=0.0)
    pdl_wait(PDL)
    position, slot = tl.load(positions + row), tl.load(slots + row).to(tl.int64)
    values = tl.load(x + row * x_stride + columns, columns < WIDTH, other=0.0).to(tl.float32)
    if _writes(position, tl.load(write_from + row), RATIO):
        entry = (position // RATIO).to(tl.int64)
        page = tl.load(page_table + slot * table_stride + entry // PER_PAGE).to(tl.int64)
        if norm is not None:
            values = normalize(values, weight, eps, WIDTH).to(tl.float32)
        rotated = rotate(values, rope + entry * (RATIO * ROPE), columns - (WIDTH - ROPE), ROPE, False)
        if HADAMARD:
            rotated = hadamard(rotated)
        _pack(pool + (page * PER_PAGE + entry % PER_PAGE) * BYTES, rotated, WIDTH, BITS, PER_SCALE, KEPT, BYTES)
        if non_finite is not None:
            _report(rotated, non_finite, slot, tl.load(before + row))


def _store(
    x: Tensor,
    norm: Tensor | None,
    eps: float,
    rope: Tensor,
    rows: Rows,
    paged: Paged,
    form: RecordFormat,
    non_finite: Tensor | None,
    hadamard: bool = False,
) -> None:
    fields = (rows.positions, rows.slots, rows.before, rows.write_from, non_finite)
    pages = (paged.pool, paged.page_table, paged.page_table.stride(0))
    sizes = (paged.pool.shape[1], paged.ratio, 2 * rope.shape[1], hadamard)
    options = _format_constants(form, x.shape[1]) | row_options(x.shape[1], per_warp=128)
    _store_entries[(len(x),)](x, x.stride(0), norm, eps, rope, *fields, *pages, *sizes, **options, **pdl_launch())


def store_compressed(
    latent: Tensor, rope: Tensor, rows: Rows, paged: Paged, non_finite: Tensor | None = None, form: RecordFormat = Q4C
) -> None:
    _store(latent, None, 0.0, rope, rows, paged, form, non_finite)


def store_index_keys(
    keys: Tensor,
    norm: Tensor | None,
    eps: float,
    rope: Tensor,
    rows: Rows,
    paged: Paged,
    non_finite: Tensor | None = None,
    hadamard: bool = False,
) -> None:
    _store(keys, norm, eps, rope, rows, paged, Q4I, non_finite, hadamard)
