"""The real scheduler with a runner that takes no time, so that only the host's work is measured."""

from dataclasses import dataclass

import torch

from sgl_engram.batch.schedule_batch import ScheduleBatch, Span, SpanResult, StepShape
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import Cone, StateSpec
from sgl_engram.distributed.groups import HostGroup, Parallel
from sgl_engram.grammar.guide import Guides
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.mem_cache.state_pools import PoolSizes, StatePools
from sgl_engram.protocol.channel import SchedulerChannel
from sgl_engram.protocol.messages import Ready
from sgl_engram.scheduler.event_loop import EventLoop
from sgl_engram.scheduler.grammar_queue import GrammarQueue
from sgl_engram.scheduler.ranks import Ranks
from sgl_engram.scheduler.scheduler import Scheduler

SIZES = PoolSizes(page_size=64, pages=16384, slots=256, stored_windows=0, context_len=16384)


@dataclass
class _Done:
    spans: list[Span]
    results: list[SpanResult]

    def wait_until_nearly_done(self) -> None:
        pass

    def wait(self) -> list[SpanResult]:
        return self.results


class _InstantRunner:
    def forward(self, batch: ScheduleBatch, shape: StepShape) -> _Done:
        drawn = ([300 + span.end % 1000] * span.draws for span in batch.spans)
        return _Done(batch.spans, [SpanResult(tokens, [], [], None) for tokens in drawn])

    def sample(self, output: _Done) -> _Done:
        return output


def serve(args: ServerArgs, channel: SchedulerChannel, _rendezvous: Rendezvous) -> None:
    spec = StateSpec((), (), Cone(40, 128, 20))
    memory = KVCacheManager(StatePools(spec, SIZES, torch.device("cpu")), None, caching=True)
    channel.send(Ready("cpu", SIZES.pages * SIZES.page_size, SIZES.slots, {}))
    scheduler = Scheduler(args, spec.cone, 8192, memory, None, channel.send)
    loop = EventLoop(scheduler, _InstantRunner(), Ranks(Parallel(), spec.cone.layers + 1, channel))
    loop.run(GrammarQueue(Guides(None), HostGroup()))
