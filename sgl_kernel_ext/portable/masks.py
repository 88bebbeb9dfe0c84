"""Token masks."""

import triton
import triton.language as tl
from torch import Tensor

from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait

_TOKENS = 2048  # of a program


@triton.jit
def _mask_tokens(
    logits: tl.tensor,
    stride: int,
    rows: tl.tensor,
    masks: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index, tokens = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    words = tl.load(masks + index * ((VOCABULARY + 31) // 32) + tokens // 32, tokens < VOCABULARY, other=-1)
    places = logits + tl.load(rows + index).to(tl.int64) * stride + tokens
    # Rewriting every value is faster than writing only some, which cannot be done in vectors.
    masked = tl.where((words >> tokens % 32) & 1 == 0, -float("inf"), tl.load(places, tokens < VOCABULARY))
    tl.store(places, masked, tokens < VOCABULARY)


def mask_tokens(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocabulary = logits.shape[1]
    _mask_tokens[triton.cdiv(vocabulary, _TOKENS), len(rows)](
        logits, logits.stride(0), rows, masks.contiguous(), vocabulary, _TOKENS, **pdl_launch()
    )
