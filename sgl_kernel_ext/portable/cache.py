"""Making and storing cache records."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.formats import Q4C, Q4I, Q8, BlockFormat, RecordFormat
from sgl_kernel_ext.portable.formats import pack_nibbles, quantize_q4c, quantize_q4i, quantize_q8, rotate, round_bf16
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.portable.norm import normalize, row_options
from sgl_kernel_ext.rows import Paged, Recent, Rows

_RECENT_ROWS = 4  # per program: copying one row is too little work to pay for starting it


@triton.jit
def _store_scales(after_codes: tl.tensor, scales: tl.tensor, COUNT: tl.constexpr) -> None:
    blocks = tl.arange(0, scales.shape[0])[:, None]
    tl.store(after_codes + blocks, scales.to(tl.uint8), blocks < COUNT)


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
    codes, scales = quantize_q8(tl.reshape(x, [BLOCK // 32, 32]))
    record = records + row * (WIDTH + WIDTH // 32)
    tl.store(record + columns, tl.reshape(codes, [BLOCK]).to(tl.uint8), inside)
    _store_scales(record + WIDTH, scales, WIDTH // 32)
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
    assert form == Q8
    count, width = kv.shape
    records = kv.new_empty(count, Q8.record_bytes(width), dtype=torch.uint8)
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
    PDL: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    pdl_wait(PDL)
    places = tl.load(slots + rows, rows < count).to(tl.int64) * slot_stride
    places += tl.load(positions + rows, rows < count) % SIZE * WIDTH
    kept = tl.load(after + rows, rows < count, other=SIZE) < SIZE
    records = tl.load(fresh + rows[:, None] * fresh_stride + columns, (rows < count)[:, None] & (columns < WIDTH))
    tl.store(ring + places[:, None] + columns, records, kept[:, None] & (columns < WIDTH))


def store_recent(recent: Recent, rows: Rows) -> None:
    records = (recent.fresh, recent.fresh.stride(0), recent.ring, recent.ring.stride(0))
    fields = (rows.positions, rows.slots, rows.after)
    _store_recent[(triton.cdiv(len(rows), _RECENT_ROWS),)](
        *records, *fields, len(rows), *recent.ring.shape[1:], _RECENT_ROWS, **pdl_launch()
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
    positions: tl.tensor,
    slots: tl.tensor,
    before: tl.tensor,
    write_from: tl.tensor,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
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
    wanted = inside & _writes(position, tl.load(write_from + row), RATIO)
    gate_max = tl.full([BLOCK], -float("inf"), tl.float32)
    total, gate_sum = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for back in tl.static_range(RATIO):
        older = ring + (position - back) % SIZE * (2 * WIDTH)
        record = tl.where(back <= preceding, fresh + (row - back) * fresh_stride, older)
        values = tl.load(record + columns, wanted, other=0.0)
        gates = tl.load(record + WIDTH + columns, wanted, other=0.0)
        new_max = tl.maximum(gate_max, gates)
        rescale, gate = tl.exp(gate_max - new_max), tl.exp(gates - new_max)
        gate_max, total, gate_sum = new_max, total * rescale + values * gate, gate_sum * rescale + gate
    tl.store(out + row * WIDTH + columns, normalize(round_bf16(total / gate_sum), weight, eps, WIDTH), inside)


def pool_groups(
    recent: Recent, rows: Rows, ratio: int, norm: Tensor, eps: float, bias: Tensor | None = None, overlap: bool = False
) -> Tensor:
    assert bias is None and not overlap
    fresh, ring = recent.fresh, recent.ring
    out = norm.new_empty(len(rows), len(norm))
    records = (fresh, fresh.stride(0), ring, ring.stride(0))
    fields = (rows.positions, rows.slots, rows.before, rows.write_from)
    options = row_options(len(norm), per_warp=128)
    _pool_groups[(len(rows),)](*records, *fields, norm, eps, out, ring.shape[1], ratio, **options, **pdl_launch())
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
    PER_SCALE: tl.constexpr,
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
        blocks = tl.reshape(rotated, [BLOCK // PER_SCALE, PER_SCALE])
        codes, scales = quantize_q4c(blocks) if PER_SCALE == 16 else quantize_q4i(blocks)
        record = pool + (page * PER_PAGE + entry % PER_PAGE) * (WIDTH // 2 + WIDTH // PER_SCALE)
        pairs = tl.arange(0, BLOCK // 2)
        tl.store(record + pairs, pack_nibbles(tl.reshape(codes, [BLOCK])), pairs < WIDTH // 2)
        _store_scales(record + WIDTH // 2, scales, WIDTH // PER_SCALE)
        if non_finite is not None:
            _report(rotated, non_finite, slot, tl.load(before + row))


def _store(
    x: Tensor,
    norm: Tensor | None,
    eps: float,
    rope: Tensor,
    rows: Rows,
    paged: Paged,
    form: BlockFormat,
    non_finite: Tensor | None,
) -> None:
    fields = (rows.positions, rows.slots, rows.before, rows.write_from, non_finite)
    pages = (paged.pool, paged.page_table, paged.page_table.stride(0))
    sizes = (paged.pool.shape[1], paged.ratio, 2 * rope.shape[1], form.block)
    options = row_options(x.shape[1], per_warp=128)
    _store_entries[(len(x),)](x, x.stride(0), norm, eps, rope, *fields, *pages, *sizes, **options, **pdl_launch())


def store_compressed(
    latent: Tensor, rope: Tensor, rows: Rows, paged: Paged, non_finite: Tensor | None = None, form: RecordFormat = Q4C
) -> None:
    assert form == Q4C
    _store(latent, None, 0.0, rope, rows, paged, Q4C, non_finite)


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
    assert not hadamard
    _store(keys, norm, eps, rope, rows, paged, Q4I, non_finite)
