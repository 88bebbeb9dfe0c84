"""Sampling in Triton, with no sort.

The token is the noisy best of those that the filters keep, and every filter is a floor under the logits. So chunks of
the vocabulary first draw with no filter. The best of their draws stands if it passes; otherwise the floor rises past
it, and chunks draw again as they come to lead. Each rejection halves the remaining probability on average.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.reference import sampling
from sgl_kernel_ext.reference.sampling import Draws

_CHUNK = 1024
_FILTER_TILE = 16384
_DRAW_WARPS = 1
_REDRAW_WARPS = 2
_SELECT_WARPS = 16

_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_GOLDEN = tl.constexpr(sampling.GOLDEN % 2**64)
_MIX_1 = tl.constexpr(sampling.MIX_1 % 2**64)
_MIX_2 = tl.constexpr(sampling.MIX_2 % 2**64)
_LOG2_E = tl.constexpr(math.log2(math.e))
_BOUND_TO_ODDS = tl.constexpr(1.001 * math.log(2))  # with room for rounding, and for the bits that a place takes
_ONE = tl.constexpr(0x3F800000)  # as float32 bits
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    return x ^ (x >> 31)


@triton.jit
def _noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _mix(_mix(seed.to(tl.uint64)) + (position.to(tl.int64) + 1).to(tl.uint64) * _GOLDEN)


@triton.jit
def _rate(temperature: tl.tensor) -> tl.tensor:
    """What turns a difference of logits into one of log2 probabilities. It is neither 0 nor infinite."""
    return _LOG2_E / tl.minimum(tl.maximum(temperature, 1e-37), 1e37)


@triton.jit
def _noise_bits(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return (_mix(key + _GOLDEN + tokens.to(tl.uint32).to(tl.uint64) * _GOLDEN) >> 32).to(tl.uint32)


@triton.jit
def _draw(
    logits: tl.tensor, values: tl.tensor, start: tl.tensor, top: tl.tensor, rate: tl.tensor, key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The noisy best of a chunk's `values`: its token, and its noisy log2 probability relative to the chunk's maximum.

    The Gumbel noise is -log(-log1p(-uniform)). Its outer logarithm keeps order, so only the winner's is taken.
    The inner one is spared too: 1 / -log1p(-u) is just under 1 / u - 1 / 2, so tokens are weighed in the order of
    that bound until none can lead, which is mostly after one.
    """
    PLACES: tl.constexpr = values.shape[0] - 1
    places = tl.arange(0, values.shape[0])
    one_more = ((_noise_bits(key + start.to(tl.uint64) * _GOLDEN, places) >> 9) + _ONE).to(tl.float32, bitcast=True)
    root = tl.rsqrt(tl.maximum(one_more - 1.0, 2.0**-33))  # of the uniform, rounded down
    bounds = tl.exp2((values - top) * rate) * (root * root - 0.5)
    ranks = (bounds.to(tl.int32, bitcast=True) & ~PLACES) | places  # one maximum gives the bound and its place
    rank, best, winner = tl.max(ranks), 0.0, start
    while rank.to(tl.float32, bitcast=True) * _BOUND_TO_ODDS >= best:
        token = start + (rank & PLACES)
        uniform = tl.minimum((_noise_bits(key, token).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        rest = tl.minimum(1.0 - uniform, 1 - 2.0**-24)
        # log1p(-uniform) is log(rest) * uniform / (1 - rest), in which the rounding of `rest` cancels.
        odds = tl.exp2((tl.load(logits + token) - top) * rate) * (rest - 1.0) / (tl.log2(rest) * uniform)
        winner = tl.where((odds > best) | ((odds == best) & (token < winner)), token, winner)
        rank, best = tl.max(tl.where(ranks < rank, ranks, -1)), tl.maximum(odds, best)
    return winner, tl.log2(best)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "seeds", "positions"])
def _draw_chunks(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    results: tl.tensor,
    stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write each chunk's maximum (infinite if it holds NaN), token and noisy score."""
    pdl_wait(PDL)
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK
    logits, tokens = logits + row * stride, start + tl.arange(0, CHUNK)
    values = tl.load(logits + tokens, tokens < VOCABULARY, other=-_INFINITY)
    temperature, key = tl.load(temperatures + row), _noise_key(tl.load(seeds + row), tl.load(positions + row))
    top = tl.max(tl.where(values == values, values, _INFINITY))
    if (temperature == 0) | (tl.abs(top) == _INFINITY):
        token, score = tl.min(tl.where(values == top, tokens, VOCABULARY - 1)), 0.0
    else:
        token, score = _draw(logits, values, start, top, _rate(temperature), key)
    own = results + (row * tl.num_programs(1) + tl.program_id(1)) * 3
    tl.store(own, top)
    tl.store(own + 1, token.to(tl.float32, bitcast=True))
    tl.store(own + 2, score)


@triton.jit
def _top_k_floor(maxima: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """The best of the chunks' maxima that top_k others beat. Nothing up to it is kept."""
    beaten = tl.sum((maxima[:, None] > maxima[None, :]).to(tl.int32), 0) >= top_k
    return tl.max(tl.where(beaten, maxima, -_INFINITY))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "seeds", "positions"])
def _redraw_chunks(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    results: tl.tensor,
    stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Chunks that reach above `_top_k_floor` draw again from there. Left to `_select_token`, they would take turns."""
    pdl_wait(PDL)
    row, start, count = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK, tl.num_programs(1)
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    if (temperature > 0) & (top_k > 0) & (top_k < count):
        chunks = tl.arange(0, triton.next_power_of_2((VOCABULARY + CHUNK - 1) // CHUNK))
        own = results + (row * count + tl.program_id(1)) * 3
        top, maxima = (
            tl.load(own),
            tl.load(results + (row * count + chunks) * 3, chunks < count, other=-_INFINITY),
        )
        if (tl.abs(top) < _INFINITY) & (tl.sum((maxima > top).to(tl.int32)) < top_k):
            logits, tokens = logits + row * stride, start + tl.arange(0, CHUNK)
            values = tl.load(logits + tokens, tokens < VOCABULARY, other=-_INFINITY)
            values = tl.where(values > _top_k_floor(maxima, top_k), values, -_INFINITY)
            key = _noise_key(tl.load(seeds + row), tl.load(positions + row))
            token, score = _draw(logits, values, start, top, _rate(temperature), key)
            tl.store(own + 1, token.to(tl.float32, bitcast=True))
            tl.store(own + 2, score)


@triton.jit
def _passes_top_k_top_p(
    logits: tl.tensor,
    logit: tl.tensor,
    top: tl.tensor,
    rate: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Whether top_k and top_p keep a token with this logit."""
    betters, heavier, total = 0, 0.0, 0.0
    if (logit < top) & ((top_k > 0) | (top_p < 1)):
        counts = tl.zeros((TILE // 8,), tl.int32)
        above, weights = tl.zeros((TILE // 8,), tl.float32), tl.zeros((TILE // 8,), tl.float32)
        for start in range(0, VOCABULARY, TILE):
            for part in tl.static_range(0, TILE, TILE // 8):
                tokens = start + part + tl.arange(0, TILE // 8)
                values = tl.load(logits + tokens, tokens < VOCABULARY, other=-_INFINITY)
                weight = tl.exp2((values - top) * rate)
                counts += (values > logit).to(tl.int32)
                above += tl.where(values > logit, weight, 0.0)
                weights += weight
        betters, heavier, total = tl.sum(counts), tl.sum(above), tl.sum(weights)
    return (betters == 0) | (((top_k == 0) | (betters < top_k)) & ((top_p >= 1) | (heavier < top_p * total)))


@triton.jit
def _allowed(logits: tl.tensor, floor: tl.tensor, top: tl.tensor, rate: tl.tensor, log_min_p: tl.tensor) -> tl.tensor:
    """Which logits are above the floor and pass min_p, whose log2 is `log_min_p`."""
    return (logits > floor) & ~((logits - top) * rate < log_min_p)


@triton.jit
def _leader(
    lead: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    other_lead: tl.tensor,
    other_token: tl.tensor,
    other_max: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    stays = (lead > other_lead) | ((lead == other_lead) & (token < other_token))
    return tl.where(stays, lead, other_lead), tl.where(stays, token, other_token), tl.where(stays, top, other_max)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps", "seeds", "positions"])
def _select_token(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    results: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, count = tl.program_id(0).to(tl.int64), (VOCABULARY + CHUNK - 1) // CHUNK
    chunks = tl.arange(0, triton.next_power_of_2((VOCABULARY + CHUNK - 1) // CHUNK))
    logits, results = logits + row * stride, results + (row * count + chunks) * 3
    maxima = tl.load(results, chunks < count, other=-_INFINITY)
    tokens = tl.load(results + 1, chunks < count, other=0.0).to(tl.int32, bitcast=True)
    scores = tl.load(results + 2, chunks < count, other=0.0)
    temperature = tl.load(temperatures + row)
    rate, log_min_p = _rate(temperature), tl.log2(tl.minimum(tl.load(min_ps + row), 1.0))
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    key, top = _noise_key(tl.load(seeds + row), tl.load(positions + row)), tl.max(maxima)

    token = tl.where(tl.abs(top) < _INFINITY, tl.min(tl.where(maxima == top, tokens, VOCABULARY)), _NO_TOKEN)
    drawing = (temperature > 0) & (token != _NO_TOKEN)
    floor = -_INFINITY
    if drawing & (top_k > 0) & (top_k < count):
        floor = _top_k_floor(maxima, top_k)
    while drawing:
        leads = tl.where(_allowed(maxima, floor, top, rate, log_min_p), (maxima - top) * rate + scores, -_INFINITY)
        _, token, chunk_max = tl.reduce((leads, tokens, maxima), 0, _leader)
        start = token // CHUNK * CHUNK
        members = start + tl.arange(0, CHUNK)
        logit, values = tl.load(logits + token), tl.load(logits + members, members < VOCABULARY, other=-_INFINITY)
        if _allowed(logit, floor, top, rate, log_min_p):
            drawing = not _passes_top_k_top_p(logits, logit, top, rate, top_k, top_p, VOCABULARY, TILE)
            floor = logit
        else:
            values = tl.where(_allowed(values, floor, top, rate, log_min_p), values, -_INFINITY)
            token, score = _draw(logits, values, start, chunk_max, rate, key)
            tokens = tl.where(chunks == start // CHUNK, token, tokens)
            scores = tl.where(chunks == start // CHUNK, score, scores)
    tl.store(out + row, token)


def sample(logits: Tensor, draws: Draws) -> Tensor:
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, _CHUNK)
    results, out = logits.new_empty(rows, chunks, 3), logits.new_empty(rows, dtype=torch.int32)
    options = {"VOCABULARY": vocabulary, "CHUNK": _CHUNK, **pdl_launch()}
    noise, stride = (draws.seeds, draws.positions), logits.stride(0)
    _draw_chunks[rows, chunks](logits, draws.temperatures, *noise, results, stride, num_warps=_DRAW_WARPS, **options)
    if draws.filtered:
        redrawn = (logits, draws.temperatures, draws.top_k, *noise, results, stride)
        _redraw_chunks[rows, chunks](*redrawn, num_warps=_REDRAW_WARPS, **options)
    _select_token[(rows,)](
        *(logits, draws.temperatures, draws.top_k, draws.top_p, draws.min_p, *noise, results, out, stride),
        TILE=_FILTER_TILE,
        num_warps=_SELECT_WARPS,
        **options,
    )
    return out
