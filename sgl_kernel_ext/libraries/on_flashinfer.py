"""Paged attention, norms and activation on FlashInfer, which compiles its kernels on first use and caches them."""

from dataclasses import replace
from math import inf

import flashinfer
import torch
from torch import Tensor

from sgl_kernel_ext.libraries.dispatch import LibraryKernel
from sgl_kernel_ext.libraries.flashinfer_attention import HEAD_DIMS, PagedAttention
from sgl_kernel_ext.libraries.rowwise import add_rms_norm_kernel, rms_norm_kernel, swiglu_kernel
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.rows import Rows

_MIN_PREFILL_QUERIES = 1 << 14  # rows times heads; it does not split contexts, so fewer leave the GPU idle
_MIN_PREFILL_CONTEXT = 1024
_FAST_ACTIVATIONS = range(1 << 19, 1 << 22)  # values


def _is_large_prefill(q: Tensor, rows: Rows, *_rest: object) -> bool:
    if rows.on_host is None or q.shape[0] * q.shape[1] < _MIN_PREFILL_QUERIES:
        return False
    return int(rows.on_host[0].max()) + 1 >= _MIN_PREFILL_CONTEXT


def _is_mid_size(up: Tensor, limit: float) -> bool:
    return limit == inf and up.numel() // 2 in _FAST_ACTIVATIONS


def kernels(shapes: Shapes, device: torch.device) -> dict[str, LibraryKernel]:
    def row(width: int = shapes.hidden) -> Tensor:
        return torch.zeros(1, width, dtype=torch.bfloat16, device=device)

    norm = rms_norm_kernel(lambda out, *args: flashinfer.rmsnorm(*args, out=out))
    add_norm, swiglu = add_rms_norm_kernel(flashinfer.fused_add_rmsnorm), swiglu_kernel(flashinfer.silu_and_mul)
    mid_size = None if shapes.quantised else _is_mid_size  # that family always clamps
    found = {
        "rms_norm": replace(norm, warm_up=lambda _: norm.run(row(), row()[0], 1.0)),
        "add_rms_norm": replace(add_norm, warm_up=lambda _: add_norm.run(row(), row(), row()[0], 1.0)),
        "swiglu": replace(swiglu, fastest=mid_size, warm_up=lambda _: swiglu.run(row(64), inf)),
    }
    # Latent attention stays ours: FlashInfer's plan for it reads the page table back from the GPU.
    if shapes.kv_heads and shapes.head_dim == shapes.value_dim and shapes.head_dim in HEAD_DIMS:
        attention = PagedAttention(shapes, device)
        found["paged_attend"] = LibraryKernel(attention, attention.supports, _is_large_prefill, attention.warm_up)
    return found
