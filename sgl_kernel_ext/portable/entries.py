"""Finding and unpacking the records that a row attends to, a tile at a time.

A tile is loaded in *pieces*: one span of features of four entries, then their next span. That gives neighbouring
threads different entries, which they write to different banks of shared memory, while a warp reads few cache lines.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.formats import MixedFormat, RecordFormat
from sgl_kernel_ext.portable.formats import to_bf16
from sgl_kernel_ext.portable.unpack import SHRINK, e4m3_factors, e8m0_factors, load_words, opaque, unpack

SPAN = tl.constexpr(64)
_ABREAST = tl.constexpr(4)  # entries whose pieces alternate


class Records(NamedTuple):
    """A record format at one width, as constants."""

    bits: tl.constexpr
    block: tl.constexpr
    power_of_two: tl.constexpr
    coded: tl.constexpr  # values that have codes
    kept: tl.constexpr  # bfloat16 values after those
    size: tl.constexpr
    alignment: tl.constexpr


def records_of(form: RecordFormat, width: int, *holders: Tensor) -> Records:
    coded, kept = (form.coded, form.kept) if isinstance(form, MixedFormat) else (form, 0)
    size = form.record_bytes(width)
    alignment = math.gcd(16, size, *(n for holder in holders for n in (holder.data_ptr(), holder.stride(0))))
    return Records(
        *map(tl.constexpr, (coded.bits, coded.block, coded.power_of_two, width - kept, kept, size, alignment))
    )


@triton.jit
def piece_owners(TILE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[pieces]: which of a tile's entries each belongs to."""
    pieces = tl.arange(0, BLOCK // SPAN * TILE)
    return pieces // (BLOCK // SPAN * _ABREAST) * _ABREAST + pieces % _ABREAST


@triton.jit
def load_entries(records: tl.tensor, seen: tl.tensor, form: Records, BLOCK: tl.constexpr) -> tl.tensor:
    """Their owners' addresses [pieces] -> bfloat16 [tile, BLOCK] as `unpack` gives them.

    They are zero where unseen and past the width.
    """
    TILE: tl.constexpr = records.shape[0] * SPAN // BLOCK
    WORDS: tl.constexpr = SPAN * form.bits // 32
    SCALES: tl.constexpr = SPAN // form.block
    CODE_BYTES: tl.constexpr = form.coded * form.bits // 8
    seen, spans = seen[:, None], tl.arange(0, records.shape[0])[:, None] // _ABREAST % (BLOCK // SPAN)
    words, coded = spans * WORDS + tl.arange(0, WORDS), seen & (spans * SPAN < form.coded)
    codes = load_words(records, words, seen & (words < CODE_BYTES // 4), form.alignment)
    first, blocks = CODE_BYTES + 2 * form.kept + spans * SCALES, tl.arange(0, SCALES)
    if form.alignment % 4 == 0:  # Triton loads words ahead of their use, but not bytes
        scales = load_words(records, first // 4, coded, 4) >> (first % 4 + blocks) * 8
    else:
        scales = tl.load(records[:, None] + first + blocks, seen & (first + blocks < form.size), other=0)
    factors = e8m0_factors(scales, form.bits) if form.power_of_two else e4m3_factors(scales, form.bits)
    values = tl.reshape(unpack(codes, factors, form.bits), [TILE // _ABREAST, BLOCK // SPAN, _ABREAST, SPAN])
    if form.kept:
        kept = spans * SPAN - form.coded + tl.arange(0, SPAN)
        starts = tl.multiple_of((records + CODE_BYTES).to(tl.pointer_type(tl.bfloat16)), form.alignment)[:, None]
        kept = tl.load(starts + kept, seen & (kept >= 0) & (kept < form.kept), other=0.0)
        kept = to_bf16(kept.to(tl.float32) * (1 / SHRINK))
        values = tl.where(
            tl.arange(0, BLOCK // SPAN)[:, None, None] < form.coded // SPAN, values, tl.reshape(kept, values.shape)
        )
    return opaque(tl.reshape(tl.permute(values, 0, 2, 1, 3), [TILE, BLOCK]))


@triton.jit
def window_entries(
    window: tl.tuple, back: tl.tensor, form: Records, RING: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Those that lie `back` [pieces] positions before the newest."""
    fresh, fresh_stride, ring, position, before, count = window
    places = (position - before) % RING + before - back  # one division for all the pieces
    places = tl.where(places < 0, places + RING, places)
    records = tl.where(back <= before, fresh - back * fresh_stride, ring + places * form.size)
    return load_entries(records, back < count, form, BLOCK)


@triton.jit
def locate(pages: tl.tensor, entries: tl.tensor, seen: tl.tensor, PER_PAGE: tl.constexpr) -> tl.tensor:
    """The entries' places in the pool, counted in records."""
    return tl.load(pages + entries // PER_PAGE, seen, other=0) * PER_PAGE + entries % PER_PAGE
