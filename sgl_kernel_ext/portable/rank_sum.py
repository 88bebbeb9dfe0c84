"""The sum of the ranks' partial results, in one launch where torch would take one for each rank."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _sum_in_order(parts: tl.tensor, total: tl.tensor, size: int, RANKS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, source = offsets < size, parts + offsets
    running = tl.load(source, inside).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        source += size
        running += tl.load(source, inside).to(tl.float32)
    tl.store(total + offsets, running.to(total.dtype.element_ty), inside)


def sum_in_order(parts: Tensor) -> Tensor:
    total = parts.new_empty(parts.shape[1:])
    _sum_in_order[(triton.cdiv(total.numel(), _BLOCK),)](parts.contiguous(), total, total.numel(), len(parts), _BLOCK)
    return total
