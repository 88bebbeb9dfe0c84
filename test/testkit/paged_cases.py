"""Inputs for paged attention, with NaN wherever no row may look."""

from dataclasses import dataclass

from testkit.kernels import DEVICE

import torch

from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.rows import Paged, Rows
from testkit.op_cases import make_rows, randn


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int
    latent_dim: int = 0

    @property
    def value_dim(self):
        return self.latent_dim or self.head_dim

    @property
    def record(self):
        return self.kv_heads * self.head_dim * (1 if self.latent_dim else 2)

    def shapes(self, page_size, hidden=4096):
        return Shapes(hidden, self.heads, self.head_dim, page_size, self.kv_heads, self.value_dim)


TOY, TOY_LATENT = Heads(6, 2, 24, 24), Heads(2, 1, 40, 8, 32)
SMOL, LLAMA, LONGCAT = Heads(9, 3, 64, 64), Heads(32, 8, 128, 128), Heads(32, 1, 576, 64, 512)

# Batches, as each sequence's first position and number of rows.
DECODES = [[(4321, 1)], [(0, 1), (63, 1), (64, 1), (2999, 1)], [(7 * i, 1) for i in range(140)]]
PREFILLS = [[(3000, 17)], [(0, 1500), (640, 333), (5, 1), (0, 2)]]
PREFILLS += [[(900, 40), *decodes] for decodes in DECODES]  # mixed steps


def shuffled_pages(heads, contexts, page_size, dtype=torch.bfloat16):
    """Slot i holds `contexts[i]` random records."""
    per_slot = -(-max(contexts) // page_size) + 1
    pool = torch.full((len(contexts) * per_slot, page_size, heads.record), torch.nan, dtype=dtype, device=DEVICE)
    paged = Paged(pool, torch.randperm(len(pool), dtype=torch.int32, device=DEVICE).view(-1, per_slot), 1)
    for slot, context in enumerate(contexts):
        pool[paged.locate(slot, torch.arange(context, device=DEVICE))] = randn(context, heads.record, dtype=dtype)
    return paged


def attention_case(heads, spans, page_size, dtype=torch.bfloat16, on_host=False):
    """The arguments of `paged_attend` for sequences given as (first position, rows)."""
    rows = make_rows([(slot, first, count, 0) for slot, (first, count) in reversed(list(enumerate(spans)))])
    if on_host:
        rows = Rows(rows.table, rows.table.cpu().long().numpy())
    paged = shuffled_pages(heads, [first + count for first, count in spans], page_size, dtype)
    q = randn(len(rows), heads.heads + 1, heads.head_dim, scale=2, dtype=dtype)[:, 1:]
    decoding = all(count == 1 for _, count in spans)
    return q, rows, paged, heads.kv_heads, heads.value_dim, 0.9 * heads.head_dim**-0.5, decoding


def store_case(heads, interleaved, dtype=torch.bfloat16):
    """The arguments of `rotate_and_store`. One sequence runs again over cached positions, and one writes nothing."""
    rows = make_rows([(1, 5, 9, 8), (0, 0, 3, 0), (2, 17, 1, 18)])
    fused = randn(len(rows), heads.heads + 2 * heads.kv_heads, heads.head_dim, dtype=dtype)
    q, k, v = fused.split([heads.heads, heads.kv_heads, heads.kv_heads], 1)
    angles = 7 * torch.rand(20, heads.rope_dim // 2, device=DEVICE)
    rope = torch.stack([angles.cos(), angles.sin()], -1)
    paged = shuffled_pages(heads, [20] * 3, 4, dtype)
    paged.pool.nan_to_num_()
    return q, k, None if heads.latent_dim else v, rope, interleaved, rows, paged
