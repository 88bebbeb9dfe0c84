"""One of several ranks that sum tensors in every way, and compare the bits with numpy's.

python -m testkit.summing_rank DEVICE RANKS GROUPS RANK PORT [LISTENER]
"""

import sys
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.initialize import init_distributed, pick_device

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


def main(device, *numbers):
    ranks, groups, rank, port, *listener = map(int, numbers)
    args = ServerArgs(device=device, tp_size=ranks, attn_dp_size=groups, dist_timeout=300)
    device = pick_device(args, rank)
    parallel, _ = init_distributed(args, Rendezvous(rank, "127.0.0.1", port, *listener), device)
    assert parallel.world.capturable == (device.type == "cuda")
    for rows in ROWS:
        for dtype in (torch.bfloat16, torch.float32):
            check(parallel, device, rows, dtype)

    messages = [bytes([index]) * (index * 5) for index in range(ranks)]
    assert parallel.host.all_gather(messages[rank], inline=5) == messages
    with mock.patch.object(dist, "broadcast", side_effect=AssertionError("a second round")):
        assert parallel.host.all_gather(messages[rank], inline=5 * ranks) == messages
    parallel.host.barrier()
    print("equal", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
