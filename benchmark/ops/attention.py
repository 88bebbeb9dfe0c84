"""Attention of 64 heads over a window of 128 entries and 512 picked ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmark.comparison import Timing, compare
from benchmark.inputs import HIDDEN, ROW_COUNTS, fp8_weight, randn
from benchmark.peers import flash_mla
from benchmark.timing import BF16_FLOP_PER_US, FP8_FLOP_PER_US, READ_BYTES_PER_US
from sgl_kernel_ext.formats import Q4C, Q8, BlockFormat
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.attention import HeadProjection, Picked
from sgl_kernel_ext.rows import Paged, Recent, Rows

HEADS, WIDTH, ROPE, WINDOW, RING, TOP_K, PAGE = 64, 512, 64, 128, 204, 512, 64
GROUPS, LOW_RANK, DRAFT_BLOCK = 8, 1024, 5
LARGE_STEPS = (256, 512)  # of decode rows
CONTEXT = 16384  # the rows are at its end
SLOTS, PAGES = 1280, 8192  # 138 MB of rings and 151 MB of pages, of which each decoding call reads another part


def _records(block_format: BlockFormat, *shape: int) -> Tensor:
    samples = block_format.pack(torch.randn(4096, WIDTH, device="cuda").bfloat16())
    return samples[torch.randint(len(samples), shape, device="cuda")]


def _decodes(count: int) -> bool:
    """Whether so many rows are a sequence each, and not one chunk of a prompt."""
    return count <= max(LARGE_STEPS)


def _rows(count: int, first_slot: int) -> Rows:
    index = torch.arange(count, dtype=torch.int32, device="cuda")
    zero = torch.zeros_like(index)
    if _decodes(count):
        return Rows.build(positions=zero + CONTEXT - 1, slots=(first_slot + index) % SLOTS)
    return Rows.build(positions=CONTEXT - count + index, slots=zero + first_slot, before=index, after=index.flip(0))


def _draft_rows(sequences: int, first_slot: int) -> Rows:
    index = torch.arange(sequences * DRAFT_BLOCK, dtype=torch.int32, device="cuda")
    slots, before = (first_slot + index // DRAFT_BLOCK) % SLOTS, index % DRAFT_BLOCK
    return Rows.build(
        positions=CONTEXT - DRAFT_BLOCK + before, slots=slots, before=before, after=DRAFT_BLOCK - 1 - before
    )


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

    def _inputs(self, count: int, heads: int) -> tuple[Tensor, Tensor, Recent]:
        """The queries, the sink and the window's records."""
        return randn(count, heads, WIDTH), randn(heads, dtype=torch.float32), Recent(_records(Q8, count), self.ring)

    def time(self, ops: Ops, name: str, count: int, heads: int, top_k: int) -> Timing:
        calls = 2 if count > 1024 else 20 if count > 16 else 800 // count
        q, sink, recent = self._inputs(count, heads)
        rows = [_rows(count, i * (count if _decodes(count) else 64)) for i in range(calls)]
        picks = [_picks(part) for part in rows if top_k]
        picked = [Picked(self.paged, each) for each in picks]
        if _decodes(count):
            peer = flash_mla.decode(q, sink, WINDOW, top_k, calls)
        else:
            peer = flash_mla.prefill(q, sink, rows[0], WINDOW, picks)

        def attend(i: int) -> Tensor:
            return ops.attend(q, sink, self.rope, rows[i], recent, WINDOW, picked[i] if picked else None)

        peers = [peer] if heads == HEADS else []  # it takes no fewer
        return compare(name, count, _floor_us(count, heads, top_k), attend, *peers, calls=calls)

    def time_draft(self, ops: Ops, sequences: int) -> Timing:
        count, calls = sequences * DRAFT_BLOCK, max(20, 800 // sequences)
        q, sink, recent = self._inputs(count, HEADS)
        rows = [_draft_rows(sequences, i * sequences) for i in range(calls)]

        def attend(i: int) -> Tensor:
            return ops.attend_block(q, sink, self.rope, rows[i], recent, WINDOW, DRAFT_BLOCK)

        floor = (2 * q.nbytes + sequences * WINDOW * Q8.record_bytes(WIDTH)) / READ_BYTES_PER_US
        return compare("attend_block", count, floor, attend, calls=calls)

    def time_with_projection(self, ops: Ops, count: int) -> Timing:
        """For a prompt, where the three kernels hand each other FP8 inputs."""
        q, sink, recent = self._inputs(count, HEADS)
        rows = _rows(count, 0)
        down, up = fp8_weight(GROUPS * LOW_RANK, HEADS * WIDTH // GROUPS), fp8_weight(HIDDEN, GROUPS * LOW_RANK)
        projection = HeadProjection(GROUPS, ops.prepare_fp8(down), ops.prepare_fp8(up), round_input=True)
        inputs = (q, sink, self.rope, rows, recent, WINDOW, Picked(self.paged, _picks(rows)), projection)
        products_us = 2 * count * (down.codes.numel() + up.codes.numel()) / FP8_FLOP_PER_US
        floor = _floor_us(count, HEADS, TOP_K) + products_us
        return compare("attend_and_project", count, floor, lambda _: ops.attend_and_project(*inputs), calls=2)


def _floor_us(count: int, heads: int, top_k: int) -> float:
    records = WINDOW * Q8.record_bytes(WIDTH) + top_k * Q4C.record_bytes(WIDTH) if _decodes(count) else 0
    traffic = count * (4 * heads * WIDTH + records)
    return max(traffic / READ_BYTES_PER_US, count * 4 * heads * WIDTH * (WINDOW + top_k) / BF16_FLOP_PER_US)


def measure(ops: Ops) -> Iterator[Timing]:
    caches = Caches()
    for name, heads, top_k in (
        ("attend", HEADS, TOP_K),
        ("attend, window only", HEADS, 0),
        ("attend, TP 4", 16, TOP_K),
        ("attend, TP 8", 8, TOP_K),
    ):
        for count in ROW_COUNTS:
            yield caches.time(ops, name, count, heads, top_k)
    for count in LARGE_STEPS:
        yield caches.time(ops, "attend", count, HEADS, TOP_K)
    yield caches.time_with_projection(ops, ROW_COUNTS[-1])
    for sequences in ROW_COUNTS[:-1]:
        yield caches.time_draft(ops, sequences)
