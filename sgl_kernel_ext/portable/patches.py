"""Attention among the patches of one image. One compiled kernel serves every size of image."""

import math

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import dot_bf16, to_bf16
from sgl_kernel_ext.portable.launch import loop_bound

_ROTATED_PATCHES = 32
_TILING = {"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 3}


@triton.jit(do_not_specialize=["count"])
def _rotate(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    turned: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PATCHES: tl.constexpr,
) -> None:
    """`turned` is [2 * heads, patches, width]: the queries' heads, then the keys'."""
    HALF: tl.constexpr = WIDTH // 2
    head, patches = tl.program_id(1), tl.program_id(0) * PATCHES + tl.arange(0, PATCHES)[:, None]
    pairs = tl.arange(0, BLOCK // 2)
    inside = (patches < count) & (pairs < HALF)
    source = qkv + (patches * (3 * HEADS) + head) * WIDTH + pairs
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    cos, sin = tl.load(cos + patches * HALF + pairs, inside), tl.load(sin + patches * HALF + pairs, inside)
    target = turned + (head * count + patches) * WIDTH + pairs
    tl.store(target, to_bf16(first * cos - second * sin), inside)
    tl.store(target + HALF, to_bf16(second * cos + first * sin), inside)


@triton.jit
def _accumulate(state: tl.tuple, logits: tl.tensor, values: tl.tensor, scale: float) -> tl.tuple:
    """Add a tile of keys to a running softmax. `scale` is for powers of two."""
    peak, total, mixed = state
    higher = tl.maximum(peak, tl.max(logits, 1) * scale)
    weights, fade = tl.exp2(logits * scale - higher[:, None]), tl.exp2(peak - higher)
    return higher, total * fade + tl.sum(weights, 1), dot_bf16(to_bf16(weights), values, mixed * fade[:, None])


@triton.jit(do_not_specialize=["count"])
def _attend(
    turned: tl.tensor,
    qkv: tl.tensor,
    out: tl.tensor,
    count: int,
    scale: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, rows = tl.program_id(1), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    features, tile = tl.arange(0, BLOCK)[None, :], tl.arange(0, KEYS)
    real = features < WIDTH if WIDTH < BLOCK else tl.full([1, BLOCK], True, tl.int1)
    queries = tl.load(turned + (head * count + rows) * WIDTH + features, (rows < count) & real, other=0.0)
    keys = turned + ((HEADS + head) * count + tile[:, None]) * WIDTH + features
    values = qkv + (tile[:, None] * (3 * HEADS) + 2 * HEADS + head) * WIDTH + features
    zeros, whole = tl.zeros([QUERIES, KEYS], tl.float32), (count - 1) // KEYS * KEYS
    peak = tl.full([QUERIES], -float("inf"), tl.float32)
    state = peak, tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, BLOCK], tl.float32)
    for start in range(0, loop_bound(whole), KEYS):
        logits = dot_bf16(queries, tl.trans(tl.load(keys + start * WIDTH, real, other=0.0)), zeros)
        state = _accumulate(state, logits, tl.load(values + start * (3 * HEADS * WIDTH), real, other=0.0), scale)

    left = whole + tile < count  # in the last tile, which alone may be short
    inside = left[:, None] & real
    logits = dot_bf16(queries, tl.trans(tl.load(keys + whole * WIDTH, inside, other=0.0)), zeros)
    last = tl.load(values + whole * (3 * HEADS * WIDTH), inside, other=0.0)
    _, total, mixed = _accumulate(state, tl.where(left, logits, -float("inf")), last, scale)
    tl.store(out + (rows * HEADS + head) * WIDTH + features, to_bf16(mixed / total[:, None]), (rows < count) & real)


def attend_patches(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    count, _, heads, width = qkv.shape
    sizes = heads, width, max(triton.next_power_of_2(width), 16)
    qkv, turned, out = qkv.contiguous(), qkv.new_empty(2 * heads, count, width), qkv.new_empty(count, heads * width)
    angles = cos.contiguous(), sin.contiguous()
    _rotate[triton.cdiv(count, _ROTATED_PATCHES), 2 * heads](qkv, *angles, turned, count, *sizes, _ROTATED_PATCHES)
    scale = math.log2(math.e) / math.sqrt(width)
    _attend[triton.cdiv(count, _TILING["QUERIES"]), heads](turned, qkv, out, count, scale, *sizes, **_TILING)
    return out
