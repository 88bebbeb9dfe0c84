"""Norms, activation, expert sorting and token masks on sgl-kernel, which comes compiled for one version of torch."""

from dataclasses import replace

import sgl_kernel
import torch
from torch import Tensor

from sgl_kernel_ext import pdl
from sgl_kernel_ext.libraries.dispatch import LibraryKernel
from sgl_kernel_ext.libraries.rowwise import add_rms_norm_kernel, rms_norm_kernel, swiglu_kernel
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.reference.plain_moe import SortedRoutes, empty_routes

_MAX_EXPERTS = 1023
_MANY_ROUTES = 1 << 13
_WIDE, _MID_SIZE_ROWS = 4096, range(384, 769)


def sort_routes(chosen: Tensor, experts: int) -> SortedRoutes:
    out, buckets = empty_routes(chosen, experts), experts + 1  # the first is for id -1
    present, starts = chosen.where(chosen < experts, -1).clamp_min_(-1), chosen.new_empty(buckets + 1)
    sgl_kernel.moe_align_block_size(
        present, buckets, out.routes.shape[1], out.routes.view(-1), out.experts, out.used, starts, True
    )
    return out


def mask_tokens(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    if len(rows) < len(logits):  # the library finds a row's mask by the row's index
        masks = masks.new_empty(len(logits), masks.shape[1]).index_put_((rows,), masks)
    sgl_kernel.apply_token_bitmask_inplace_cuda(logits, masks, rows)


def _can_sort(chosen: Tensor, experts: int) -> bool:
    return chosen.numel() > 0 and experts <= _MAX_EXPERTS


def _has_many_routes(chosen: Tensor, _experts: int) -> bool:
    return chosen.numel() >= _MANY_ROUTES


def _is_mid_size(x: Tensor, *_rest: object) -> bool:
    return len(x) in _MID_SIZE_ROWS


def kernels(shapes: Shapes, device: torch.device) -> dict[str, LibraryKernel]:
    # The package's Python norms hand over to FlashInfer where that is installed, so these call its own operators.
    operators, use_pdl = torch.ops.sgl_kernel, pdl.enabled and torch.cuda.get_device_capability(device) >= (9, 0)
    add_norm = add_rms_norm_kernel(lambda *args: operators.fused_add_rmsnorm.default(*args, use_pdl))
    plain = not shapes.quantised  # the quantised family adds residuals and sorts routes inside other kernels
    return {
        "rms_norm": rms_norm_kernel(lambda *args: operators.rmsnorm.default(*args, use_pdl)),
        "add_rms_norm": replace(add_norm, fastest=_is_mid_size if plain and shapes.hidden >= _WIDE else None),
        "swiglu": swiglu_kernel(sgl_kernel.silu_and_mul),
        "sort_routes": LibraryKernel(
            sort_routes, _can_sort, fastest=_has_many_routes if plain and shapes.experts else None
        ),
        "mask_tokens": LibraryKernel(mask_tokens, lambda logits, *_: logits.is_contiguous()),
    }
