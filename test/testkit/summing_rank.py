"""One of several ranks that sum tensors in every way, and compare the bits with numpy's.

python -m testkit.summing_rank DEVICE RANKS GROUPS RANK PORT [LISTENER]
"""

import contextlib
import itertools
import os
import sys
import unittest
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed import peer_memory
from sgl_engram.distributed.initialize import init_distributed, pick_device
from sgl_engram.distributed.row_division import RowDivision
from sgl_kernel_ext.mailboxes import Mailboxes
from sgl_kernel_ext.ops import Ops, Shapes

WIDTH = 1027  # which no count of ranks divides
ROWS = (1, 3, 301)  # on both sides of the limit for one collective


def partial_result(rank, rows, dtype, seed):
    """Of such unlike sizes that the order of a sum shows."""
    draw = torch.Generator().manual_seed(1000 * seed + rank)
    return (torch.randn(rows, WIDTH, generator=draw) * 2.0 ** torch.randint(-9, 9, (rows, WIDTH), generator=draw)).to(
        dtype
    )


def expected_sum(ranks, rows, dtype, seed):
    total = np.zeros((rows, WIDTH), np.float32)
    for rank in ranks:
        total += partial_result(rank, rows, dtype, seed).float().numpy()
    return torch.from_numpy(total).to(dtype)


def graphed(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads of its own
        result = work()
    return lambda: graph.replay() or result


def check(parallel, device, rows, dtype):
    layout = parallel.layout
    everyone, whole = range(layout.tp_size), layout.dp_size * rows
    own = torch.zeros(whole, WIDTH, dtype=dtype, device=device)
    count, first = max(rows - layout.requests.index, 1), layout.requests.index * rows

    def sums():
        return (
            parallel.world.all_reduce(own),
            parallel.attention.all_reduce(own),
            parallel.dp_reduce_scatter(own, count),
        )

    run = graphed(sums) if own.is_cuda else sums
    for seed in (1, 2):  # a replay must move the new values
        own.copy_(partial_result(layout.rank, whole, dtype, seed))
        total = expected_sum(everyone, whole, dtype, seed)
        group = expected_sum(layout.requests.of(layout.tp_size), whole, dtype, seed)
        for got, expected in zip(run(), (total, group, total[first : first + count]), strict=True):
            assert got.cpu().equal(expected), (rows, dtype, (got.cpu() != expected).float().mean())


def check_moves(group, device):
    """Rows are dropped from one division, and land in another, which may be whole."""
    draw = np.random.default_rng(0)
    for rows, count, padded in [(1025, 1025, 1025), (1500, 1100, 1280), (1030, 1, 1024), (3, 2, 2), (1400, 300, 300)]:
        whole = torch.arange(rows * 6, device=device).view(rows, 2, 3)
        kept = np.sort(draw.choice(rows, count, replace=False))
        before, after = RowDivision.of(group, rows, max(rows, 1500)), RowDivision.of(group, count, padded)
        moved = before.move(before.own(whole), kept, after)
        assert len(moved) == (after.share or count) and after.gather(moved).equal(whole[kept]), (rows, count)


def connect(parallel, device, logged, microseconds=(1, 2)):
    """As at start-up, where the mailboxes and the collectives take these times. None has them measured."""
    times = itertools.cycle(microseconds or ())
    timing = mock.patch.object(peer_memory, "_microseconds", lambda *_: next(times))
    with (
        unittest.TestCase().assertLogs(peer_memory.logger) as logs,
        timing if microseconds else contextlib.nullcontext(),
    ):
        connected = peer_memory.with_mailboxes(parallel, Ops(), Shapes(WIDTH, 0, 0, 0), device, timeout=60)
    assert all(logged in line for line in logs.output), logs.output
    return connected


def check_peer_memory(parallel, device):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    connect(parallel, device, " us against ", microseconds=None)
    assert connect(parallel, device, "it is slower", microseconds=(2, 1)) == parallel
    all_reduce, rank = Mailboxes.all_reduce, parallel.layout.rank
    with mock.patch.object(Mailboxes, "all_reduce", lambda *args: all_reduce(*args) + (rank == 1)):
        assert connect(parallel, device, "on rank 1, a sum of 1 rows through it was wrong") == parallel

    connected = connect(parallel, device, "use peer memory for up to 64 rows")
    for rows in ROWS:
        check(connected, device, rows, torch.bfloat16)
    connected.check_sums()
    parallel.host.barrier()
    if rank == 0:
        connected.world.mailboxes.set_timeout(0.5)
        assert connected.world.all_reduce(torch.ones(8, dtype=torch.bfloat16, device=device)).isnan().all()
        with unittest.TestCase().assertRaisesRegex(StartupError, r"Rank 0 waited 0.5 s.* for rank [1-9]"):
            connected.check_sums()


def main(device, *numbers):
    ranks, groups, rank, port, *listener = map(int, numbers)
    args = ServerArgs(device=device, tp_size=ranks, attn_dp_size=groups, dist_timeout=300)
    device = pick_device(args, rank)
    parallel, _ = init_distributed(args, Rendezvous(rank, "127.0.0.1", port, *listener), device)
    assert parallel.world.capturable == (device.type == "cuda")
    for rows in ROWS:
        for dtype in (torch.bfloat16, torch.float32):
            check(parallel, device, rows, dtype)
    check_moves(parallel.world, device)
    if device.type == "cuda":
        check_peer_memory(parallel, device)
    else:
        assert connect(parallel, device, "do not use peer memory: on rank 0") == parallel

    messages = [bytes([index]) * (index * 5) for index in range(ranks)]
    assert parallel.host.all_gather(messages[rank], inline=5) == messages
    with mock.patch.object(dist, "broadcast", side_effect=AssertionError("a second round")):
        assert parallel.host.all_gather(messages[rank], inline=5 * ranks) == messages
    parallel.host.barrier()
    print("equal", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
