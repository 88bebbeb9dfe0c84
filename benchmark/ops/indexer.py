"""The indexer at the published shapes, in decode (one row a sequence) and in prefill."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmark.comparison import Peer, Timing, compare
from benchmark.peers import deep_gemm, sglang
from benchmark.timing import FP8_FLOP_PER_US, READ_BYTES_PER_US, Call
from sgl_kernel_ext.formats import Q4I
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.indexer import Candidates
from sgl_kernel_ext.rows import Paged, Rows

HEADS, DIM, ROPE, PAGE = 32, 128, 64, 64
TOP_K, BLOCK, BLOCKS = 512, 8, 2048
CONTEXT = 1 << 20
RECORD = Q4I.record_bytes(DIM)

# Pairs of rows and keys.
DECODES = [*((count, length) for length in (4096, 65536) for count in (1, 8, 64)), (1, CONTEXT)]
PREFILLS = [(8192, 8192), (256, CONTEXT)]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class _Batch:
    """The last `each` rows of several sequences of `length` keys, with page tables that rotate past the L2."""

    def __init__(self, sequences: int, each: int, length: int) -> None:
        index = torch.arange(sequences * each, device="cuda")
        before = index % each
        self.rows = Rows.build(
            positions=length - each + before, slots=index // each, before=before, after=each - 1 - before
        )
        self.queries, self.weights = Q4I.round(_random(len(index), HEADS, DIM)), _random(len(index), HEADS)
        pages = max(sequences * length, 2 * CONTEXT) // PAGE
        pool = Q4I.pack(_random(256, PAGE, DIM)).repeat(pages // 256, 1, 1)
        tables = torch.randperm(pages, dtype=torch.int32, device="cuda").view(-1, sequences, length // PAGE)
        self.keys = [Paged(pool, table, ratio=1) for table in tables[:20]]

    def score(self, ops: Ops, turn: int, columns: int, candidates: Candidates | None = None) -> Tensor:
        keys = self.keys[turn % len(self.keys)]
        return ops.index_scores(self.queries, self.weights, self.rows, keys, columns, candidates)


def _decode(ops: Ops, count: int, length: int) -> Iterator[Timing]:
    batch, label = _Batch(count, 1, length), f"{length // 1024}k keys"
    scores, rows = batch.score(ops, 0, CONTEXT), batch.rows

    def timing(name: str, row_bytes: int, ours: Call, *peers: Peer) -> Timing:
        return compare(name, count, count * row_bytes / READ_BYTES_PER_US, ours, *peers)

    peer = sglang.index_scores(batch.queries, batch.weights, rows, batch.keys)
    yield timing(f"index_scores, {label}", length * RECORD, lambda turn: batch.score(ops, turn, CONTEXT), peer)
    peer = sglang.pick_in_decode(scores[:, :length], rows, PAGE, TOP_K)
    yield timing(f"pick_entries, {label}", length * 2, lambda _: ops.pick_entries(scores, rows, 1, TOP_K, None), peer)
    yield timing(f"pick_blocks, {label}", length * 2, lambda _: ops.pick_blocks(scores, rows, 1, BLOCK, BLOCKS))
    if length == 65536:
        within, columns = Candidates(ops.pick_blocks(scores, rows, 1, BLOCK, BLOCKS), BLOCK), BLOCK * BLOCKS
        later = batch.score(ops, 0, columns, within)
        yield timing("index_scores, candidates", columns * RECORD, lambda turn: batch.score(ops, turn, columns, within))
        peer = sglang.pick_among_candidates(later, within.blocks, TOP_K)
        yield timing(
            "pick_entries, candidates", columns * 2, lambda _: ops.pick_entries(later, rows, 1, TOP_K, within), peer
        )


def _prefill(ops: Ops, count: int, length: int) -> Iterator[Timing]:
    batch, label = _Batch(1, count, length), f"prefill to {length // 1024}k"
    scores, rows, pairs = batch.score(ops, 0, length), batch.rows, count * (length - (count - 1) / 2)

    def timing(op: str, floor_us: float, ours: Call, *peers: Peer) -> Timing:
        return compare(f"{op}, {label}", count, floor_us, ours, *peers, calls=3)

    floor = pairs * 2 * HEADS * DIM / FP8_FLOP_PER_US  # the rate of a large library product, which this can pass
    peer = deep_gemm.index_scores(batch.queries, batch.weights, rows)
    yield timing("index_scores", floor, lambda turn: batch.score(ops, turn, length), peer)
    floor, peer = (pairs * 2 + count * TOP_K * 4) / READ_BYTES_PER_US, sglang.pick_in_prefill(scores, rows, TOP_K)
    yield timing("pick_entries", floor, lambda _: ops.pick_entries(scores, rows, 1, TOP_K, None), peer)
    read = pairs * 2 if length > BLOCK * BLOCKS else 0
    floor = (read + count * BLOCKS * 4) / READ_BYTES_PER_US
    yield timing("pick_blocks", floor, lambda _: ops.pick_blocks(scores, rows, 1, BLOCK, BLOCKS))


def _queries(ops: Ops, count: int) -> Timing:
    batch, rope = _Batch(1, count, 8192), torch.rand(8192, ROPE // 2, 2, device="cuda")
    floor = 2 * batch.queries.nbytes / READ_BYTES_PER_US
    return compare("index_queries", count, floor, lambda _: ops.index_queries(batch.queries, rope, batch.rows))


def measure(ops: Ops) -> Iterator[Timing]:
    for count in (1, 8, 64, 8192):
        yield _queries(ops, count)
    for count, length in DECODES:
        yield from _decode(ops, count, length)
    for count, length in PREFILLS:
        yield from _prefill(ops, count, length)
