"""An n-gram input embedding's hashes."""

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.reference.ngram import NgramConstants
from sgl_kernel_ext.rows import Rows

_HASHES = 256  # per program


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["positions", "slots"])
def _hash(
    positions: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    sizes: tl.tensor,
    powers: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    count: int,
    pitch: int,
    TABLES: tl.constexpr,
    NGRAM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows, tables = flat // TABLES, flat % TABLES
    inside = rows < count
    position = tl.load(positions + rows, inside, other=0)
    own = tokens + tl.load(slots + rows, inside, other=0).to(tl.int64) * pitch + position
    sums, visible = tl.zeros([BLOCK], tl.int64), inside
    for back in tl.static_range(NGRAM):
        visible &= back <= position
        token = tl.load(own - back, visible, other=0)
        if back > 0:
            visible &= tl.load(ends + token) == 0
        sums += token * tl.load(powers + tables * NGRAM + back, visible, other=0)
    tl.store(out + flat, sums % tl.load(sizes + tables) * TABLES + tables, inside)


def ngram_hash(rows: Rows, tokens: Tensor, constants: NgramConstants) -> Tensor:
    tables, ngram = constants.powers.shape
    out = constants.sizes.new_empty(len(rows), tables)
    inputs = (rows.positions, rows.slots, tokens, constants.sizes, constants.powers, constants.ends)
    _hash[(triton.cdiv(out.numel(), _HASHES),)](*inputs, out, len(rows), tokens.stride(0), tables, ngram, _HASHES)
    return out
