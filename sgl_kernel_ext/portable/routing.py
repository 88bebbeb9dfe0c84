"""What surrounds the experts: choosing them, the shared one's activation, and the sum of their outputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.formats import to_bf16
from sgl_kernel_ext.portable.gemm import segment_count, split_gemm, sum_splits
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.portable.linear import blas_dense
from sgl_kernel_ext.reference.moe import NO_EXPERT, HashRouter, Padding, Router

_CHOOSERS = 4096  # more programs would take longer to start than to run
_ELEMENTS = 1024  # of an elementwise kernel's program
_TAKEN = tl.constexpr(-(2**31))
_NO_EXPERT = tl.constexpr(NO_EXPERT)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 + small * (-0.5 + small * (1.0 / 3.0 - small * 0.25)))  # where 1 + small would lose digits
    return tl.maximum(x, 0.0) + tl.where(small < 1.0 / 32.0, series, tl.log(1.0 + small))


@triton.jit
def _greatest(values: tl.tensor, real: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """A mask of exactly COUNT of the real values, the first among equals."""
    # Integers that are ordered like the floats give NaN a rank too.
    bits, places = values.to(tl.int32, bitcast=True), tl.arange(0, values.shape[0])
    keys = tl.where(real, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
    for _ in tl.static_range(COUNT):
        best = tl.min(tl.where(keys == tl.max(keys), places, values.shape[0]))
        keys = tl.where(places == best, _TAKEN, keys)
    return real & (keys == _TAKEN)


@triton.jit(do_not_specialize=["padding_slot", "count", "splits"], do_not_specialize_on_alignment=["in_image", "slots"])
def _choose(
    partials: tl.tensor,
    bias: tl.tensor,
    image_bias: tl.tensor,
    in_image: tl.tensor,
    slots: tl.tensor,
    padding_slot: int,
    scale: float,
    chosen: tl.tensor,
    weights: tl.tensor,
    count: int,
    splits: int,
    MAX_SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = triton.next_power_of_2(EXPERTS)
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real = experts < EXPERTS
    for_text, for_images = tl.load(bias + experts, real), tl.load(image_bias + experts, real)
    pdl_wait(PDL)
    while row < count:
        biases = tl.where(tl.load(in_image + row), for_images, for_text)
        is_padding = tl.load(slots + row) == padding_slot
        logits = sum_splits(partials + row * splits * EXPERTS, experts, EXPERTS, splits, MAX_SPLITS)
        scores = tl.sqrt(_softplus(logits))
        taken = _greatest(scores + biases, real, TOP_K)
        places = row * TOP_K + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(chosen + places, tl.where(is_padding, _NO_EXPERT, experts), taken)
        tl.store(weights + places, scale * scores / (tl.sum(tl.where(taken, scores, 0.0)) + 1e-20), taken)
        row += tl.num_programs(0)


def route(x: Tensor, router: Router, in_image: Tensor, padding: Padding) -> tuple[Tensor, Tensor]:
    partials = split_gemm(x, router.gate, torch.float32, preload=True)
    chosen = x.new_empty(len(x), router.top_k, dtype=torch.int32)
    weights = x.new_empty(len(x), router.top_k, dtype=torch.float32)
    inputs = (partials, router.bias, router.image_bias, in_image, padding.slots, padding.slot, float(router.scale))
    sizes = (*partials.shape[:2], segment_count(*router.gate.shape), len(router.gate), router.top_k)
    _choose[(min(len(x), _CHOOSERS),)](*inputs, chosen, weights, *sizes, num_warps=1, **pdl_launch())
    return chosen, weights


@triton.jit(do_not_specialize=["padding_slot", "splits"], do_not_specialize_on_alignment=["ids", "slots"])
def _look_up(
    partials: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    padding_slot: int,
    scale: float,
    chosen: tl.tensor,
    weights: tl.tensor,
    splits: int,
    MAX_SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(TOP_K))
    real = ranks < TOP_K
    pdl_wait(PDL)
    is_padding = tl.load(slots + row) == padding_slot
    experts = tl.load(table + tl.load(ids + row).to(tl.int64) * TOP_K + ranks, real, other=EXPERTS)
    scores = tl.sqrt(_softplus(sum_splits(partials + row * splits * EXPERTS, experts, EXPERTS, splits, MAX_SPLITS)))
    repeats = tl.sum(((experts[None, :] == experts[:, None]) & (ranks[None, :] < ranks[:, None])).to(tl.int32), 1)
    places = row * TOP_K + tl.sum((experts[None, :] < experts[:, None]).to(tl.int32), 1) + repeats
    tl.store(chosen + places, tl.where((repeats > 0) | is_padding, _NO_EXPERT, experts), real)
    tl.store(weights + places, scale * scores / (tl.sum(tl.where(real, scores, 0.0)) + 1e-20), real)


def hash_route(x: Tensor, router: HashRouter, ids: Tensor, padding: Padding) -> tuple[Tensor, Tensor]:
    partials, top_k = split_gemm(x, router.gate, torch.float32, preload=True), router.table.shape[1]
    chosen, weights = x.new_empty(len(x), top_k, dtype=torch.int32), partials.new_empty(len(x), top_k)
    inputs = (partials, router.table, ids.contiguous(), padding.slots, padding.slot, float(router.scale))
    sizes = (partials.shape[1], segment_count(*router.gate.shape), len(router.gate), top_k)
    _look_up[(len(x),)](*inputs, chosen, weights, *sizes, num_warps=1, **pdl_launch())
    return chosen, weights


@triton.jit(do_not_specialize=["padding_slot"], do_not_specialize_on_alignment=["slots"])
def _choose_by_softmax(
    logits: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    padding_slot: int,
    scale: float,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(EXPERTS))
    real = experts < EXPERTS
    biases = tl.load(bias + experts, real)
    pdl_wait(PDL)
    is_padding = tl.load(slots + row) == padding_slot
    scores = tl.load(logits + row * EXPERTS + experts, real, other=-float("inf"))
    scores = tl.exp(scores - tl.max(scores))
    scores /= tl.sum(scores)
    taken = _greatest(scores + biases, real, TOP_K)
    places = row * TOP_K + tl.cumsum(taken.to(tl.int32), 0) - 1
    tl.store(chosen + places, tl.where(is_padding, _NO_EXPERT, experts), taken)
    tl.store(weights + places, scale * scores, taken)


def softmax_route(
    x: Tensor, gate: Tensor, bias: Tensor, top_k: int, scale: float, padding: Padding
) -> tuple[Tensor, Tensor]:
    logits = x.float() @ gate.T if gate.dtype == torch.float32 else blas_dense(x, gate, out_dtype=torch.float32)
    chosen, weights = x.new_empty(len(x), top_k, dtype=torch.int32), logits.new_empty(len(x), top_k)
    inputs = (logits, bias, padding.slots, padding.slot, float(scale))
    _choose_by_softmax[(len(x),)](*inputs, chosen, weights, len(gate), top_k, num_warps=1, **pdl_launch())
    return chosen, weights


@triton.jit(do_not_specialize=["count"])
def _swiglu(
    up: tl.tensor,
    up_stride: int,
    limit: float,
    out: tl.tensor,
    count: int,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows, columns, inside = flat // INNER, flat % INNER, flat // INNER < count
    pdl_wait(PDL)
    gate = tl.minimum(tl.load(up + rows * up_stride + columns, inside).to(tl.float32), limit)
    value = tl.load(up + rows * up_stride + INNER + columns, inside).to(tl.float32)
    value = tl.minimum(tl.maximum(value, -limit), limit)
    tl.store(out + rows * INNER + columns, to_bf16(gate / (1.0 + tl.exp(-gate)) * value), inside)


def swiglu(up: Tensor, limit: float) -> Tensor:
    out = up.new_empty(len(up), up.shape[1] // 2)
    grid = (triton.cdiv(out.numel(), _ELEMENTS),)
    _swiglu[grid](up, up.stride(0), float(limit), out, *out.shape, _ELEMENTS, **pdl_launch())
    return out


@triton.jit(do_not_specialize=["first", "end"], do_not_specialize_on_alignment=["chosen"])
def _sum_experts(
    routed: tl.tensor,
    chosen: tl.tensor,
    first: int,
    end: int,
    shared: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0), tl.cdiv(WIDTH, BLOCK)
    row, columns = (program // blocks).to(tl.int64), program % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    pdl_wait(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        expert = tl.load(chosen + row * TOP_K + rank)
        present = inside & (expert >= first) & (expert < end)
        total += tl.load(routed + (row * TOP_K + rank) * WIDTH + columns, present, other=0.0).to(tl.float32)
    total += tl.load(shared + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, to_bf16(total), inside)


def sum_experts(routed: Tensor, chosen: Tensor, own: range, shared: Tensor) -> Tensor:
    (rows, top_k, width), out = routed.shape, shared.new_empty(shared.shape)
    inputs = (routed.contiguous(), chosen.contiguous(), own.start, own.stop, shared.contiguous())
    _sum_experts[(rows * triton.cdiv(width, _ELEMENTS),)](*inputs, out, top_k, width, _ELEMENTS, **pdl_launch())
    return out
