"""A sum over ranks through their mailboxes, for any NVIDIA GPU. `sgl_kernel_ext/mailboxes.py` gives the protocol."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from sgl_kernel_ext import mailboxes
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait

_TIMEOUT_NS, _REPORT = tl.constexpr(mailboxes.TIMEOUT_NS), tl.constexpr(mailboxes.REPORT)
_RANK, _PACKETS, _OWN = tl.constexpr(mailboxes.RANK), tl.constexpr(mailboxes.PACKETS), tl.constexpr(mailboxes.OWN)
_ADDRESSES, _CALLS = tl.constexpr(mailboxes.ADDRESSES), tl.constexpr(mailboxes.CALLS)
_WORDS, _LATE = tl.constexpr(mailboxes.WORDS), tl.constexpr(2 * mailboxes.MAX_RANKS)


@triton.jit
def _bits(values: tl.tensor, places: tl.tensor, size: int) -> tl.tensor:
    return tl.load(values + places, places < size, other=0.0).to(tl.uint16, bitcast=True).to(tl.int64)


@triton.jit
def _post(addresses: tl.tensor, words: tl.tensor) -> None:
    """`tl.store` is a weak store, which another GPU may not poll for."""
    code: tl.constexpr = "st.relaxed.sys.global.b64 [$1], $2; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l,l", [addresses, words], tl.int32, is_pure=False, pack=1)


@triton.jit
def _add_arrivals(
    first: tl.tensor, stride: tl.tensor, call: tl.tensor, RANKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sums of the words' low and high values, and for each word 1 + a rank whose word is not there yet, or 0."""
    arrived: tl.tuple = ()
    for rank in tl.static_range(RANKS):
        arrived += (tl.load(first + rank * stride, volatile=True),)
    missing = tl.zeros([_WORDS], tl.int32)
    for rank in tl.static_range(RANKS):
        missing = tl.where((arrived[rank] >> 32).to(tl.int32) == call.to(tl.int32), missing, 1 + rank)
        pair = arrived[rank].to(tl.int32)
        low, high = (pair << 16).to(tl.float32, bitcast=True), (pair & -65536).to(tl.float32, bitcast=True)
        if rank == 0:
            lows, highs = low, high
        else:
            lows, highs = lows + low, highs + high
    return lows, highs, missing


@triton.jit(do_not_specialize=["stride", "size"], do_not_specialize_on_alignment=["parts"])
def _peer_sum(
    state: tl.tensor, parts: tl.tensor, stride: int, total: tl.tensor, size: int, RANKS: tl.constexpr, PDL: tl.constexpr
) -> None:
    packet, words = tl.program_id(0), tl.arange(0, _WORDS)
    places = packet * 2 * _WORDS + words
    own_rank, per_rank, own = tl.load(state + _RANK), tl.load(state + _PACKETS) * _WORDS, tl.load(state + _OWN)
    boxes: tl.tuple = ()
    for rank in tl.static_range(RANKS):
        boxes += (tl.load(state + _ADDRESSES + rank),)
    pdl_wait(PDL)
    call, timeout = tl.load(state + _CALLS + packet, volatile=True) + 1, tl.load(state + _TIMEOUT_NS, volatile=True)
    pairs: tl.tuple = ()
    for rank in tl.static_range(RANKS):
        part = parts + rank * stride
        pairs += (_bits(part, places, size) | _bits(part, places + _WORDS, size) << 16,)
    slots = (call & 1) * RANKS * per_rank + packet * _WORDS + words
    for rank in tl.static_range(RANKS):
        _post(boxes[rank] + 8 * (slots + own_rank * per_rank), call << 32 | pairs[rank])
    tl.debug_barrier()  # every warp has read the count
    tl.store(state + _CALLS + packet, call)

    start, status, lows, highs = globaltimer(), 1, tl.zeros([_WORDS], tl.float32), tl.zeros([_WORDS], tl.float32)
    while (status > 0) & (status < _LATE):  # warps read the clock apart, so they agree through the maximum
        late = tl.where(globaltimer() - start >= timeout, _LATE, 0)
        lows, highs, missing = _add_arrivals(own.to(tl.pointer_type(tl.int64)) + slots, per_rank, call, RANKS)
        status = tl.max(tl.where(missing > 0, missing + late, 0))
    if (status > 0) & (timeout > 0):
        tl.store(tl.load(state + _REPORT).to(tl.pointer_type(tl.int32)), status - _LATE)
        tl.store(state + _TIMEOUT_NS, 0)
    tl.store(total + places, tl.where(status > 0, float("nan"), lows).to(tl.bfloat16), places < size)
    tl.store(total + places + _WORDS, tl.where(status > 0, float("nan"), highs).to(tl.bfloat16), places + _WORDS < size)


def peer_sum(state: Tensor, parts: Tensor) -> Tensor:
    total, parts = parts.new_empty(parts.shape[1:]), parts if parts[0].is_contiguous() else parts.contiguous()
    grid = (triton.cdiv(total.numel(), mailboxes.PACKET),)
    _peer_sum[grid](state, parts, parts.stride(0), total, total.numel(), len(parts), **pdl_launch())
    return total
