"""The indexer at the published shapes, in decode (one row a sequence) and in prefill."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmark.timing import FP8_FLOP_PER_US, READ_BYTES_PER_US, Timing, graph_us
from sgl_kernel_ext.formats import Q4I
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.indexer import Candidates
from sgl_kernel_ext.rows import Paged, Rows

HEADS, DIM, ROPE, PAGE = 32, 128, 64, 64
TOP_K, BLOCK, BLOCKS = 512, 8, 2048
CONTEXT = 1 << 20
RECORD = Q4I.record_bytes(DIM)

# (rows, keys) -> the peer's microseconds for scores and for the top-k
DECODE_PEERS = {
    (1, 4096): (13.0, 2.9),
    (8, 4096): (21.0, 2.8),
    (64, 4096): (74.0, 3.0),
    (1, 65536): (26.0, 4.3),
    (8, 65536): (122.0, 5.0),
    (64, 65536): (766.0, 13.0),
    (1, CONTEXT): (None, None),
}
PREFILL_PEERS = {(8192, 8192): (291.0, 122.0), (256, CONTEXT): (None, None)}


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class _Batch:
    """The last `each` rows of several sequences of `length` keys, with page tables that rotate past the L2."""

    def __init__(self, sequences: int, each: int, length: int) -> None:
        index = torch.arange(sequences * each, device="cuda")
        before = index % each
        fields = [length - each + before, index // each, before, each - 1 - before, index * 0, index * 0]
        self.rows = Rows(torch.stack(fields).int())
        self.queries, self.weights = Q4I.round(_random(len(index), HEADS, DIM)), _random(len(index), HEADS)
        pages = max(sequences * length, 2 * CONTEXT) // PAGE
        pool = Q4I.pack(_random(256, PAGE, DIM)).repeat(pages // 256, 1, 1)
        tables = torch.randperm(pages, dtype=torch.int32, device="cuda").view(-1, sequences, length // PAGE)
        self._keys = [Paged(pool, table, ratio=1) for table in tables[:20]]

    def score(self, ops: Ops, turn: int, columns: int, candidates: Candidates | None = None) -> Tensor:
        keys = self._keys[turn % len(self._keys)]
        return ops.index_scores(self.queries, self.weights, self.rows, keys, columns, candidates)


def _decode(ops: Ops, count: int, length: int) -> Iterator[Timing]:
    batch, label = _Batch(count, 1, length), f"{length // 1024}k keys"
    scores_peer, picks_peer = DECODE_PEERS[count, length]
    peer = "SGLang" if scores_peer else ""
    scores, rows = batch.score(ops, 0, CONTEXT), batch.rows
    per_key = count / READ_BYTES_PER_US
    us = graph_us(lambda turn: batch.score(ops, turn, CONTEXT))
    yield Timing(f"index_scores, {label}", count, us, length * RECORD * per_key, peer, scores_peer)
    us = graph_us(lambda _: ops.pick_entries(scores, rows, 1, TOP_K, None))
    yield Timing(f"pick_entries, {label}", count, us, length * 2 * per_key, peer, picks_peer)
    us = graph_us(lambda _: ops.pick_blocks(scores, rows, 1, BLOCK, BLOCKS))
    yield Timing(f"pick_blocks, {label}", count, us, length * 2 * per_key)
    if length == 65536:
        candidates, columns = Candidates(ops.pick_blocks(scores, rows, 1, BLOCK, BLOCKS), BLOCK), BLOCK * BLOCKS
        later = batch.score(ops, 0, columns, candidates)
        us = graph_us(lambda turn: batch.score(ops, turn, columns, candidates))
        yield Timing("index_scores, candidates", count, us, columns * RECORD * per_key)
        us = graph_us(lambda _: ops.pick_entries(later, rows, 1, TOP_K, candidates))
        yield Timing("pick_entries, candidates", count, us, columns * 2 * per_key)


def _prefill(ops: Ops, count: int, length: int) -> Iterator[Timing]:
    batch, label = _Batch(1, count, length), f"prefill to {length // 1024}k"
    scores_peer, picks_peer = PREFILL_PEERS[count, length]
    scores, pairs = batch.score(ops, 0, length), count * (length - (count - 1) / 2)
    us = graph_us(lambda turn: batch.score(ops, turn, length), calls=3)
    floor = pairs * 2 * HEADS * DIM / FP8_FLOP_PER_US  # the rate of a large library product, which this can pass
    yield Timing(f"index_scores, {label}", count, us, floor, "DeepGEMM" if scores_peer else "", scores_peer)
    us = graph_us(lambda _: ops.pick_entries(scores, batch.rows, 1, TOP_K, None), calls=3)
    floor = (pairs * 2 + count * TOP_K * 4) / READ_BYTES_PER_US
    yield Timing(f"pick_entries, {label}", count, us, floor, "SGLang" if picks_peer else "", picks_peer)
    us = graph_us(lambda _: ops.pick_blocks(scores, batch.rows, 1, BLOCK, BLOCKS), calls=3)
    read = pairs * 2 if length > BLOCK * BLOCKS else 0
    yield Timing(f"pick_blocks, {label}", count, us, (read + count * BLOCKS * 4) / READ_BYTES_PER_US)


def _queries(ops: Ops, count: int) -> Timing:
    batch, rope = _Batch(1, count, 8192), torch.rand(8192, ROPE // 2, 2, device="cuda")
    us = graph_us(lambda _: ops.index_queries(batch.queries, rope, batch.rows))
    return Timing("index_queries", count, us, 2 * batch.queries.nbytes / READ_BYTES_PER_US)


def measure(ops: Ops) -> Iterator[Timing]:
    for count in (1, 8, 64, 8192):
        yield _queries(ops, count)
    for count, length in DECODE_PEERS:
        yield from _decode(ops, count, length)
    for count, length in PREFILL_PEERS:
        yield from _prefill(ops, count, length)
