"""Grouped-query attention on FlashInfer's batch wrappers. No step waits for the GPU.

The wrappers plan on the host, from lengths. A prefill's are known there. A decode step's are not: it is replayed from
a graph, and queued before the step before it has ended. So its plan is made once, for a fixed number of requests, and
each step cuts its contexts into that many splits on the device. What a step's layers share is made for the first.

FlashInfer's XQA kernel needs no plan, but rounds partial sums so often that it fails the shadow run.
"""

import functools
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from sgl_kernel_ext.libraries.kv_splits import KVSplits
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.portable.paged_attention import merge_splits
from sgl_kernel_ext.reference.paged import split_records
from sgl_kernel_ext.rows import Paged, Rows
from sgl_kernel_ext.transfer import upload

HEAD_DIMS = (64, 128, 256)
_DECODE_GROUPS = (1, 2, 3, 4, 6, 8, 16)
_SPLIT_COUNTS = (64, 256, 1024)
_FEW_SPLITS = 4
_WORKSPACE_BYTES = 128 << 20  # for the splits of the prefill kernel before Hopper's; the others have none


class PagedAttention:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self._shapes, self._device = shapes, device
        self._sizes = (shapes.heads, shapes.kv_heads, shapes.head_dim, shapes.page_size)
        self._hopper = torch.cuda.get_device_capability(device)[0] == 9
        self._can_decode = shapes.heads // shapes.kv_heads in _DECODE_GROUPS
        self._decoders: dict[tuple[int, int, float], tuple[KVSplits, Any]] = {}
        self._prepared: tuple[Rows, bool, bool] | None = None

    @functools.cached_property
    def _workspace(self) -> Tensor:
        return torch.empty(1 << 20 if self._hopper else _WORKSPACE_BYTES, dtype=torch.uint8, device=self._device)

    @functools.cached_property
    def _prefiller(self) -> Any:
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, backend="fa3" if self._hopper else "fa2")

    def supports(self, _q: Tensor, rows: Rows, *rest: Any) -> bool:
        decoding = rest[-1]
        if decoding:
            return self._can_decode and 0 < len(rows) <= _SPLIT_COUNTS[-1]
        return len(rows) > 0 and rows.on_host is not None

    def __call__(
        self, q: Tensor, rows: Rows, paged: Paged, kv_heads: int, value_dim: int, scale: float, decoding: bool
    ) -> Tensor:
        cache, out = split_records(paged.pool, kv_heads, value_dim), q.new_empty(q.shape)
        is_new = self._starts_step(rows, decoding)
        if not decoding:
            if is_new:
                self._plan_prefill(rows, paged, scale)
            self._prefiller.run(q.contiguous(), cache, out=out)
            return out
        splits, decoder = self._decoder(len(rows), paged, scale)
        if is_new:
            splits.cut(rows, paged)
        # Its kernel reads the lengths before it waits for the kernel before it, so it must not start early.
        partials, log_totals = decoder.run(q.index_select(0, splits.owners), cache, return_lse=True, enable_pdl=False)
        merge_splits(partials, log_totals, splits.per_row(len(rows)), out)
        return out

    def warm_up(self, forced: bool) -> None:
        (heads, kv_heads, head_dim, page_size), table = self._sizes, np.zeros((6, 1), np.int64)
        q = torch.zeros(1, heads, head_dim, dtype=torch.bfloat16, device=self._device)
        rows = Rows(upload(table, torch.int32, self._device), table)
        paged = Paged(q.new_zeros(1, page_size, 2 * kv_heads * head_dim), rows.slots[None], 1)
        for decoding in {False, forced and self._can_decode}:
            self(q, rows, paged, kv_heads, head_dim, 1.0, decoding)
        self._decoders.clear()

    def _starts_step(self, rows: Rows, decoding: bool) -> bool:
        """Whether this is a step's first layer. Splits that were cut outside a graph are not cut by its replays."""
        last, mode = self._prepared, (decoding, decoding and torch.cuda.is_current_stream_capturing())
        self._prepared = (rows, *mode)
        return last is None or last[0] is not rows or last[1:] != mode

    def _decoder(self, rows: int, paged: Paged, scale: float) -> tuple[KVSplits, Any]:
        count = next((count for count in _SPLIT_COUNTS if count >= _FEW_SPLITS * rows), _SPLIT_COUNTS[-1])
        key = count, paged.page_table.numel(), scale
        if key not in self._decoders:
            splits = KVSplits.of_one_page(count, paged)
            decoder = flashinfer.BatchDecodeWithPagedKVCacheWrapper(self._workspace)
            # It keeps these tensors, and splits no further what has one page. Its results are rounded once more when
            # they are merged, so they are in the finer of the two formats that it has.
            decoder.plan(
                splits.starts, splits.pages, splits.last_page_lengths, *self._sizes,
                sm_scale=scale, q_data_type=torch.bfloat16, o_data_type=torch.float16,
            )  # fmt: skip
            self._decoders[key] = splits, decoder
        return self._decoders[key]

    def _plan_prefill(self, rows: Rows, paged: Paged, scale: float) -> None:
        page_size, (slots, counts, lengths) = self._shapes.page_size, rows.sequences()
        pages = -(-lengths // page_size)
        page_ends = pages.cumsum()
        places = np.repeat(slots * paged.page_table.shape[1] - page_ends + pages, pages) + np.arange(page_ends[-1])
        row_starts, page_starts, last_page_lengths = (
            torch.tensor(values, dtype=torch.int32).pin_memory()
            for values in (np.r_[0, counts.cumsum()], np.r_[0, page_ends], (lengths - 1) % page_size + 1)
        )
        self._prefiller.plan(
            row_starts, page_starts, paged.page_table.take(upload(places, torch.int64, self._device)),
            last_page_lengths, *self._sizes, causal=True, sm_scale=scale, q_data_type=torch.bfloat16,
        )  # fmt: skip
