"""Logprobs in one pass over the logits. Every row is summed in the same chunks, whatever the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.launch import loop_bound, pdl_launch, pdl_wait
from sgl_kernel_ext.reference.sampling import top_tokens

_CHUNK = 2048
_MAX_TOP = 64  # the kernel finds one token at a time
_INFINITY = tl.constexpr(float("inf"))
_NO_KEY = tl.constexpr(-(2**63))
_MAX_ID = tl.constexpr(2**31 - 1)


@triton.jit
def _load_chunk(logits: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    values = tl.load(logits + tokens, tokens < VOCABULARY, other=-_INFINITY)
    return tl.where(values == values, values, _INFINITY)


@triton.jit
def _sort_keys(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """As in `top_tokens`."""
    bits = values.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & _MAX_ID), bits).to(tl.int64) << 32) + (_MAX_ID - tokens)


# A wider load would change the order of the sum, so the kernel is not told how the logits are aligned.
@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["logits"])
def _reduce_chunks(
    logits: tl.tensor,
    stride: int,
    partials: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write each chunk's maximum, and its sum of exponentials relative to that."""
    pdl_wait(PDL)
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values = _load_chunk(logits + row * stride, chunk * CHUNK + tl.arange(0, CHUNK), VOCABULARY)
    top, own = tl.max(values), partials + (row * tl.num_programs(1) + chunk) * 2
    tl.store(own, top)
    tl.store(own + 1, tl.sum(tl.exp(values - tl.where(top == -_INFINITY, 0.0, top))))


@triton.jit(
    do_not_specialize=["stride", "count", "top"],
    do_not_specialize_on_alignment=["logits", "token_ids", "named", "top_values", "top_ids"],
)
def _gather_logprobs(
    logits: tl.tensor,
    stride: int,
    partials: tl.tensor,
    token_ids: tl.tensor,
    named: tl.tensor,
    count: int,
    top_values: tl.tensor,
    top_ids: tl.tensor,
    top: int,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    pdl_wait(PDL)
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(CHUNKS))
    logits, partials = logits + row * stride, partials + (row * CHUNKS + chunks) * 2
    maxima = tl.load(partials, chunks < CHUNKS, other=-_INFINITY)
    row_max = tl.max(maxima)
    log_sum = tl.log(tl.sum(tl.load(partials + 1, chunks < CHUNKS, other=0.0) * tl.exp(maxima - row_max)))

    for start in range(0, loop_bound(count), 128):
        columns = start + tl.arange(0, 128)
        wanted = tl.load(token_ids + row * count + columns, columns < count, other=0)
        tl.store(named + row * count + columns, tl.load(logits + wanted) - row_max - log_sum, columns < count)

    # The best token that is left lies in the chunk whose key leads, and that chunk is then given its next best.
    leads, last = _sort_keys(maxima, chunks * CHUNK), tl.full([], 2**63 - 1, tl.int64)
    for place in range(loop_bound(top)):
        chunk = (_MAX_ID - tl.max(leads).to(tl.int32)) // CHUNK
        tokens = chunk * CHUNK + tl.arange(0, CHUNK)
        keys = _sort_keys(_load_chunk(logits, tokens, VOCABULARY), tokens)
        last = tl.max(tl.where(keys < last, keys, _NO_KEY))
        leads = tl.where(chunks == chunk, tl.max(tl.where(keys < last, keys, _NO_KEY)), leads)
        token = _MAX_ID - last.to(tl.int32)
        tl.store(top_ids + row * top + place, token)
        tl.store(top_values + row * top + place, tl.load(logits + token) - row_max - log_sum)


def logprobs(logits: Tensor, token_ids: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    (rows, vocabulary), count = logits.shape, token_ids.shape[1]
    if top > _MAX_TOP:
        top_ids = top_tokens(logits, top)
        both = logprobs(logits, torch.cat([token_ids, top_ids], 1), 0)[0]
        return both[:, :count], both[:, count:], top_ids
    chunks, options = triton.cdiv(vocabulary, _CHUNK), {"VOCABULARY": vocabulary, "CHUNK": _CHUNK, **pdl_launch()}
    partials, named = logits.new_empty(rows, chunks, 2), logits.new_empty(rows, count)
    top_values, top_ids = logits.new_empty(rows, top), token_ids.new_empty(rows, top)
    _reduce_chunks[rows, chunks](logits, logits.stride(0), partials, **options)
    _gather_logprobs[(rows,)](
        logits, logits.stride(0), partials, token_ids.contiguous(), named, count, top_values, top_ids, top, **options
    )
    return named, top_values, top_ids
