"""Attention of 64 heads over a window of 128 entries and 512 picked ones."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmark.timing import BF16_FLOP_PER_US, READ_BYTES_PER_US, Timing, graph_us
from sgl_kernel_ext.formats import Q4C, Q8, BlockFormat
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.attention import Picked
from sgl_kernel_ext.rows import Paged, Recent, Rows

WIDTH, ROPE, WINDOW, RING, TOP_K, PAGE = 512, 64, 128, 204, 512, 64
CONTEXT = 16384  # the rows are at its end
SLOTS, PAGES = 1280, 8192  # 138 MB of rings and 151 MB of pages, of which each decoding call reads another part
PEER = "FlashMLA"
PEER_US = {TOP_K: {1: 12.0, 8: 15.4, 64: 46.8, 8192: 1226.0}, 0: {1: 10.3, 8: 10.5, 64: 13.4, 8192: 573.0}}


def _records(block_format: BlockFormat, *shape: int) -> Tensor:
    samples = block_format.pack(torch.randn(4096, WIDTH, device="cuda").bfloat16())
    return samples[torch.randint(len(samples), shape, device="cuda")]


def _rows(count: int, first_slot: int) -> Rows:
    """Up to 64 rows decode a sequence each; more are one chunk of a prompt."""
    index = torch.arange(count, dtype=torch.int32, device="cuda")
    zero = torch.zeros_like(index)
    if count <= 64:
        return Rows(torch.stack([zero + CONTEXT - 1, (first_slot + index) % SLOTS, zero, zero, zero, zero]))
    return Rows(torch.stack([CONTEXT - count + index, zero + first_slot, index, count - 1 - index, zero, zero]))


def _picks(rows: Rows) -> Tensor:
    """One random entry from each of TOP_K equal stretches of what a row sees."""
    stretch = (rows.positions[:, None] + 1) // TOP_K
    noise = torch.rand(len(rows), TOP_K, device="cuda")
    return (torch.arange(TOP_K, device="cuda") * stretch + (noise * stretch).int()).int()


class Caches:
    def __init__(self) -> None:
        angles = 7 * torch.rand(CONTEXT, ROPE // 2, device="cuda")
        self.rope = torch.stack([angles.cos(), angles.sin()], -1)
        self.ring = _records(Q8, SLOTS, RING)
        table = torch.randint(PAGES, (SLOTS, CONTEXT // PAGE), dtype=torch.int32, device="cuda")
        self.paged = Paged(_records(Q4C, PAGES, PAGE), table, ratio=1)

    def time(self, attend: Callable[..., Tensor], count: int, heads: int, top_k: int) -> float:
        calls = 2 if count > 1024 else 20 if count > 16 else 800 // count
        q = torch.randn(count, heads, WIDTH, dtype=torch.bfloat16, device="cuda")
        sink, recent = torch.randn(heads, device="cuda"), Recent(_records(Q8, count), self.ring)
        rows = [_rows(count, i * min(count, 64)) for i in range(calls)]
        picked = [Picked(self.paged, _picks(part)) if top_k else None for part in rows]
        return graph_us(lambda i: attend(q, sink, self.rope, rows[i], recent, WINDOW, picked[i]), calls)


def _floor_us(count: int, heads: int, top_k: int) -> float:
    records = WINDOW * Q8.record_bytes(WIDTH) + top_k * Q4C.record_bytes(WIDTH) if count <= 64 else 0
    traffic = count * (4 * heads * WIDTH + records)
    return max(traffic / READ_BYTES_PER_US, count * 4 * heads * WIDTH * (WINDOW + top_k) / BF16_FLOP_PER_US)


def measure(ops: Ops) -> Iterator[Timing]:
    caches = Caches()
    for name, heads, top_k in (
        ("attend", 64, TOP_K),
        ("attend, window only", 64, 0),
        ("attend, TP 4", 16, TOP_K),
        ("attend, TP 8", 8, TOP_K),
    ):
        for count, peer_us in PEER_US[top_k].items():
            peer = (PEER, peer_us) if heads == 64 else ("", None)
            yield Timing(
                name, count, caches.time(ops.attend, count, heads, top_k), _floor_us(count, heads, top_k), *peer
            )
