"""The real scheduler, in which rank 1 draws another token than the others whenever they draw `TRIGGER`."""

from sgl_engram.sampling.sampler import Sampler
from sgl_engram.scheduler import process

TRIGGER = 77


def serve(args, channel, rendezvous):
    if rendezvous.rank == 1:
        sample = Sampler.__call__

        def faulty(*args):
            tokens, logits = sample(*args)
            return tokens + (tokens == TRIGGER), logits

        Sampler.__call__ = faulty
    process.serve(args, channel, rendezvous)
