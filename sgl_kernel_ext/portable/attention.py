"""Attention straight from the packed records. A program serves some heads of one row, a tile of entries at a time.

The tiling depends on the chip and the layer's sizes alone, so a row is summed in one order in every step,
whether one kernel streams its tiles or two share the work.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.formats import Q8, MixedFormat, RecordFormat
from sgl_kernel_ext.portable import linear
from sgl_kernel_ext.portable.entries import (
    SPAN,
    Records,
    load_entries,
    locate,
    piece_owners,
    records_of,
    window_entries,
)
from sgl_kernel_ext.portable.formats import dot_bf16, rotate, round_bf16, to_bf16
from sgl_kernel_ext.portable.launch import chip, loop_bound, pdl_launch, pdl_wait
from sgl_kernel_ext.portable.packed_gemm import as_staged, pitch
from sgl_kernel_ext.portable.unpack import SHRINK
from sgl_kernel_ext.reference.attention import HeadProjection, Picked
from sgl_kernel_ext.rows import Recent, Rows

_LOG2_E = tl.constexpr(math.log2(math.e))
_SHARE = 64  # the most entries of a program that only scores
_MAX_SHARES = 256  # of a whole step. So few are scored side by side, and a second kernel then weighs them
_OWN_HEADS, _OWN_FEATURES = 16, 64  # of a program of that kernel


@triton.jit
def _logits(q: tl.tensor, entries: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """In base 2, for a tile whose first `count` entries are seen."""
    dots = dot_bf16(q, tl.trans(entries), tl.zeros([q.shape[0], entries.shape[0]], tl.float32))
    return tl.where(tl.arange(0, entries.shape[0]) < count, dots * (WIDTH**-0.5 * _LOG2_E * SHRINK), -float("inf"))


@triton.jit
def _empty_state(HEADS: tl.constexpr, FEATURES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of the online softmax. The first tile holds a fresh record, so the maximum is finite from then on."""
    row_max = tl.full([HEADS], -float("inf"), tl.float32)
    return row_max, tl.zeros([HEADS, 2], tl.float32), tl.zeros([HEADS, FEATURES], tl.float32)


@triton.jit
def _weigh(logits: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """A tile's weights, the factor for what came before them, and the new maximum and sum."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    weights, rescale = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
    # Summed in fixed point, so that it does not matter which thread holds which. Two sums, each for a half of the
    # tile, need no exchange between groups of warps.
    steps = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    steps = tl.sum(tl.reshape(steps, [logits.shape[0], 2, logits.shape[1] // 2]), 2)
    return to_bf16(weights), rescale, new_max, tl.fma(row_sum, rescale[:, None], steps.to(tl.float32) * 2.0**-23)


@triton.jit
def _result(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    sinks: tl.tensor,
    angles: tl.tensor,
    turning: tl.tensor,
    ROPE: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """bfloat16 [heads, features], with the rotation undone. `turning` numbers features from the first that turns.

    With a RUN, they are staged for an FP8 GEMM.
    """
    total = tl.sum(row_sum, 1) + tl.exp2(tl.fma(sinks, _LOG2_E, -row_max))
    values = round_bf16(acc * (1.0 / total * SHRINK)[:, None])
    values = to_bf16(rotate(values, angles, turning, ROPE, True))
    return as_staged(values, INPUT_BLOCK, 8, RUN) if RUN else values


@triton.jit
def _attend_to(q: tl.tensor, entries: tl.tensor, count: tl.tensor, state: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    row_max, row_sum, acc = state
    weights, rescale = tl.zeros([q.shape[0], entries.shape[0]], tl.bfloat16), tl.full([q.shape[0]], 1.0, tl.float32)
    # Always true. If Triton saw one dot feed the other, it would give the whole first one to every group of warps.
    if count != -1:
        weights, rescale, row_max, row_sum = _weigh(_logits(q, entries, count, WIDTH), row_max, row_sum)
    return row_max, row_sum, dot_bf16(weights, entries, acc * rescale[:, None])


@triton.jit
def _prepare_queries(
    q: tl.tensor,
    out: tl.tensor,
    real: tl.tensor,
    eps: float | None,
    angles: tl.tensor,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:
    """From the heads at `q` [heads, 1] to those at `out`. Only rotated features are written, or with `eps` all."""
    turning = tl.arange(0, triton.next_power_of_2(ROPE))[None, :]
    turned = tl.load(q + WIDTH - ROPE + turning, real & (turning < ROPE), other=0.0).to(tl.float32)
    if eps is not None:
        columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
        values = tl.load(q + columns, real & (columns < WIDTH), other=0.0).to(tl.float32)
        mean = round_bf16(tl.sum(round_bf16(values * values), 1, keep_dims=True) * (1.0 / WIDTH))
        inverse_rms = round_bf16(tl.rsqrt(round_bf16(mean + eps)))
        tl.store(out + columns, to_bf16(values * inverse_rms), real & (columns < WIDTH - ROPE))
        turned = round_bf16(turned * inverse_rms)
    turned = to_bf16(rotate(turned, angles, turning, ROPE, False))
    tl.store(out + WIDTH - ROPE + turning, turned, real & (turning < ROPE))


@triton.jit(
    do_not_specialize=["field_stride", "page_table_stride"],
    do_not_specialize_on_alignment=["row_table", "page_table", "picks", "sink", "fresh", "ring", "pool"],
)
def _attend(
    q: tl.tensor,
    q_stride: int,
    q_eps: float | None,
    sink: tl.tensor,
    rope: tl.tensor,
    row_table: tl.tensor,
    field_stride: int,
    fresh: tl.tensor,
    fresh_stride: int,
    ring: tl.tensor,
    ring_stride: int,
    window_form: Records,
    out: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    RING: tl.constexpr,
    ROPE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
    POOL_STAGES: tl.constexpr = 1,
    pool: tl.tensor | None = None,
    entry_form: Records = None,  # type: ignore[assignment]  # comes with `pool`
    page_table: tl.tensor | None = None,
    page_table_stride: int = 0,
    PER_PAGE: tl.constexpr = 1,
    RATIO: tl.constexpr = 1,
    picks: tl.tensor | None = None,
    picks_stride: int = 0,
    places: tl.tensor | None = None,
    TOP_K: tl.constexpr = 0,
    scored: tl.tuple | None = None,
    SHARE: tl.constexpr = 0,
) -> None:
    """With `scored`, a program only unpacks and scores the SHARE entries that the grid's second axis numbers."""
    BLOCK: tl.constexpr = max(triton.next_power_of_2(WIDTH), SPAN)
    PARTS: tl.constexpr = triton.cdiv(HEADS, HEAD_BLOCK)
    row = (tl.program_id(0) // PARTS).to(tl.int64)
    heads, columns = tl.program_id(0) % PARTS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, BLOCK)[None, :]
    real, inside = heads[:, None] < HEADS, (heads[:, None] < HEADS) & (columns < WIDTH)
    q, out = q + row * q_stride + heads[:, None] * WIDTH, out + (row * HEADS + heads[:, None]) * WIDTH
    pdl_wait(PDL)
    position, slot = tl.load(row_table + row), tl.load(row_table + field_stride + row).to(tl.int64)
    before, floor = tl.load(row_table + 2 * field_stride + row), tl.load(row_table + 4 * field_stride + row)
    angles = rope + position.to(tl.int64) * ROPE
    pooled = 0
    if pool is not None:
        pages, pooled = page_table + slot * page_table_stride, (position + 1) // RATIO
    if picks is not None:
        picks, ranks = picks + row * picks_stride, tl.arange(0, triton.next_power_of_2(TOP_K))
        pick = tl.load(picks + ranks, ranks < TOP_K, other=-1)
    # Queries change by way of `out`. Loaded whole, they go straight to shared memory.
    _prepare_queries(q, out, real, q_eps, angles, WIDTH, ROPE)
    tl.debug_barrier()
    unchanged = columns < (WIDTH - ROPE if q_eps is None else 0)
    query = tl.load(tl.where(unchanged, q + columns, out + columns), inside, other=0.0)

    newest = row
    if BLOCK_ROWS > 0:  # every row of a block sees what its last one would
        first = row - row % BLOCK_ROWS
        position = tl.load(row_table + first) + BLOCK_ROWS - 1
        slot = tl.load(row_table + field_stride + first).to(tl.int64)
        newest, before, floor = first + BLOCK_ROWS - 1, BLOCK_ROWS - 1, 0

    recent = tl.minimum(position - floor + 1, WINDOW)
    window = fresh + newest * fresh_stride, fresh_stride, ring + slot * ring_stride, position, before, recent

    if scored is not None:
        if picks is not None:
            pooled = tl.sum((pick >= 0).to(tl.int32))
        tile_counts, all_logits, all_entries = scored
        start, within = tl.program_id(1) * SHARE, piece_owners(SHARE, BLOCK)
        tile, own, window_tiles = start // TILE, start % TILE + tl.arange(0, SHARE), tl.cdiv(recent, TILE)
        tiles = window_tiles + tl.cdiv(pooled, TILE)
        tl.store(tile_counts + tl.program_id(0), tiles, start == 0)
        if tile < tiles:
            count, entries = recent - start, tl.zeros([SHARE, BLOCK], tl.bfloat16)
            if tile < window_tiles:
                entries = window_entries(window, start + within, window_form, RING, BLOCK)
            elif pool is not None:
                start -= window_tiles * TILE
                count, numbers = pooled - start, start + within
                if picks is not None:
                    numbers = tl.load(picks + numbers, within < count)
                records = pool + locate(pages, numbers, within < count, PER_PAGE).to(tl.int64) * entry_form.size
                entries = load_entries(records, within < count, entry_form, BLOCK)
            tile += tl.program_id(0) * (tl.num_programs(1) * SHARE // TILE)
            tl.store(all_entries + (tile * TILE + own[:, None]) * BLOCK + columns, entries)
            logit_rows = tile * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
            tl.store(all_logits + logit_rows * TILE + own, _logits(query, entries, count, WIDTH))
    else:
        if picks is not None:  # all are located at once, which takes a dependent load out of every tile
            located = locate(pages, pick, pick >= 0, PER_PAGE)
        state, within = _empty_state(HEAD_BLOCK, BLOCK), piece_owners(TILE, BLOCK)
        # Hoisted out of these loops, the MMAs' descriptors would make registers spill.
        if WINDOW > TILE:
            for start in tl.range(0, loop_bound(recent), TILE, disable_licm=True):
                entries = window_entries(window, start + within, window_form, RING, BLOCK)
                state = _attend_to(query, entries, recent - start, state, WIDTH)
        else:  # the accumulator's registers are still free while this tile is loaded
            entries = window_entries(window, within, window_form, RING, BLOCK)
            if recent > 0:  # always true, as in `_attend_to`
                state = _attend_to(query, entries, recent, state, WIDTH)
        if picks is not None:
            places += tl.program_id(0).to(tl.int64) * TOP_K
            tl.store(places + ranks, located, pick >= 0)
            pooled = tl.sum((pick >= 0).to(tl.int32))
            tl.debug_barrier()
        if pool is not None:
            for start in tl.range(0, loop_bound(pooled), TILE, num_stages=POOL_STAGES, disable_licm=True):
                numbers = start + within
                seen = numbers < pooled
                place = locate(pages, numbers, seen, PER_PAGE) if picks is None else tl.load(places + numbers, seen, 0)
                entries = load_entries(pool + place.to(tl.int64) * entry_form.size, seen, entry_form, BLOCK)
                state = _attend_to(query, entries, pooled - start, state, WIDTH)
        row_max, row_sum, acc = state
        sinks = tl.load(sink + heads, heads < HEADS, other=0.0)
        values = _result(row_max, row_sum, acc, sinks, angles, columns - (WIDTH - ROPE), ROPE, INPUT_BLOCK, RUN)
        tl.store(out + columns, values, inside)


@triton.jit(do_not_specialize=["most_tiles"], do_not_specialize_on_alignment=["positions", "sink"])
def _attend_to_scored(
    scored: tl.tuple,
    most_tiles: int,
    sink: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    ROPE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    OWN_HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The rest of `_attend`, for some of the heads and features of one of its programs."""
    BLOCK: tl.constexpr = max(triton.next_power_of_2(WIDTH), SPAN)
    PARTS: tl.constexpr = triton.cdiv(HEADS, HEAD_BLOCK)
    tile_counts, all_logits, all_entries = scored
    row, within = tl.program_id(0) // PARTS, tl.arange(0, TILE)
    own = tl.program_id(1) * OWN_HEADS + tl.arange(0, OWN_HEADS)
    heads = tl.program_id(0) % PARTS * HEAD_BLOCK + own
    columns = tl.program_id(2) * FEATURES + tl.arange(0, FEATURES)[None, :]
    sinks = tl.load(sink + heads, heads < HEADS, other=0.0)
    pdl_wait(PDL)
    angles = rope + tl.load(positions + row).to(tl.int64) * ROPE
    row_max, row_sum, acc = _empty_state(OWN_HEADS, FEATURES)
    first = tl.program_id(0) * most_tiles
    for tile in range(loop_bound(first), loop_bound(first + tl.load(tile_counts + tl.program_id(0)))):
        logits = tl.load(all_logits + (tile * HEAD_BLOCK + own[:, None]) * TILE + within)
        entries = tl.load(all_entries + (tile * TILE + within[:, None]) * BLOCK + columns)
        weights, rescale, row_max, row_sum = _weigh(logits, row_max, row_sum)
        acc = dot_bf16(weights, entries, acc * rescale[:, None])
    values = _result(row_max, row_sum, acc, sinks, angles, columns - (WIDTH - ROPE), ROPE, INPUT_BLOCK, RUN)
    inside = (heads[:, None] < HEADS) & (columns < WIDTH)
    tl.store(out + (row * HEADS + heads[:, None]) * WIDTH + columns, values, inside)


def _tiling(heads: int, width: int, window: int, form: RecordFormat) -> dict[str, int]:
    """Only Hopper has the shared memory, and reads MMA operands from it, for the large tiles."""
    most, stages, pool_stages = (64, 3, 5) if chip().major == 9 else (32, 1, 1)
    sizes = {"HEAD_BLOCK": min(max(triton.next_power_of_2(heads), _OWN_HEADS), most), "TILE": most}
    if isinstance(form, MixedFormat):  # its bfloat16 part would be buffered at a whole tile's width
        stages = pool_stages = 1
    elif sizes["HEAD_BLOCK"] == 64 and window <= 128:  # fewer steps of the softmax gain more than buffers would
        sizes["TILE"], stages, pool_stages = 128, 1, 1
    return sizes | {"num_warps": 8 if width > 128 else 4, "num_stages": stages, "POOL_STAGES": pool_stages}


def _launch(
    q: Tensor,
    sink: Tensor,
    rope: Tensor,
    rows: Rows,
    recent: Recent,
    window: int,
    picked: Picked | None,
    form: RecordFormat,
    q_eps: float | None,
    block_rows: int,
    input_block: int = 0,
    run: int = 0,
) -> Tensor:
    (count, heads, width), out = q.shape, q.new_empty(q.shape)
    common = {"INPUT_BLOCK": input_block, "RUN": run, **pdl_launch()}
    options: dict[str, object] = {**(tiling := _tiling(heads, width, window + block_rows, form)), **common}
    head_block, tile = tiling["HEAD_BLOCK"], tiling["TILE"]
    programs, tiles, picks = count * -(-heads // head_block), -(-(window + block_rows) // tile), None
    if picked:
        pool, table, picks = picked.entries.pool, picked.entries.page_table, picked.picks
        options |= {"pool": pool, "entry_form": records_of(picked.form, width, pool), "page_table": table}
        options |= {"page_table_stride": table.stride(0), "PER_PAGE": pool.shape[1]}
        tiles += -(-(table.shape[1] * pool.shape[1] if picks is None else picks.shape[1]) // tile)
        if picks is None:
            options["RATIO"] = picked.entries.ratio
        else:
            options |= {"picks": picks, "picks_stride": picks.stride(0), "TOP_K": picks.shape[1]}
    strided = (each for x in (rows.table, recent.fresh, recent.ring) for each in (x, x.stride(0)))
    sizes = 2 * rope.shape[1], heads, width
    arguments = (q, q.stride(0), q_eps, sink, rope, *strided, records_of(form, width, recent.fresh, recent.ring), out)
    arguments += (window + block_rows, block_rows, recent.ring.shape[1], *sizes)
    share = min(tile, _SHARE)
    if programs * tiles * tile > _MAX_SHARES * share:
        places = None if picks is None else picks.new_empty(programs, picks.shape[1], dtype=torch.int32)
        _attend[(programs,)](*arguments, places=places, **options)
        return out
    if programs * tiles * tile <= _SHARE // 2 * chip().multi_processor_count:
        share = _SHARE // 2
    block, features = max(triton.next_power_of_2(width), SPAN.value), max(_OWN_FEATURES, input_block)
    logits = q.new_empty(programs, tiles, head_block, tile, dtype=torch.float32)
    scored = q.new_empty(programs, dtype=torch.int32), logits, q.new_empty(programs, tiles, tile, block)
    _attend[programs, tiles * tile // share](*arguments, scored=scored, SHARE=share, **options)
    _attend_to_scored[programs, head_block // _OWN_HEADS, -(-width // features)](
        *(scored, tiles, sink, rope, rows.positions, out, *sizes, head_block, tile, _OWN_HEADS, features),
        num_stages=3 if tile > 64 else 6,
        **common,
    )
    return out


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
    return _launch(q, sink, rope, rows, recent, window, picked, form, q_eps, 0)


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
    return _launch(q, sink, rope, rows, recent, window, None, form, q_eps, block)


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
    """Attention stages the first GEMM's input, which spares a pass over the widest tensor."""
    inputs = (q, sink, rope, rows, recent, window, picked, form, q_eps, 0)
    down, shape = projection.down, (len(q), projection.groups, projection.down.codes.shape[1])
    if q.shape[2] % pitch(1):  # a staged row would be padded, or a block would lie across heads
        low_rank = linear.grouped_linear(_launch(*inputs).view(shape), down, projection.round_input)
    else:
        tiling = linear.plan(len(q), len(down.codes))
        staged = _launch(*inputs, down.input_block * projection.round_input, tiling.run(shape[2]))
        low_rank = linear.multiply_staged(staged.view(shape), down, tiling)
    return linear.linear(low_rank, projection.up)
