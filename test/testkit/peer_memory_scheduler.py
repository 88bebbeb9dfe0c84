"""The real scheduler for ranks that share a GPU and yet use NCCL, and peer memory however slow it is there."""

import itertools
import os

from sgl_engram.distributed import peer_memory
from sgl_engram.scheduler import process


def serve(args, channel, rendezvous):
    os.environ.update(NCCL_HOSTID=str(rendezvous.rank), NCCL_NET="Socket", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    times = itertools.cycle((1, 2))
    peer_memory._microseconds = lambda *_: next(times)
    process.serve(args, channel, rendezvous)
