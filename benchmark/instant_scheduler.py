"""The real scheduler with a runner that takes no time, so that only the host's work is measured."""

import os
import time

import torch

from benchmark.stall_meter import FOLDER_VARIABLE, StallMeter
from sgl_engram.batch.schedule_batch import ScheduleBatch, StepShape
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import Cone, StateSpec
from sgl_engram.distributed.completions import Completions
from sgl_engram.distributed.initialize import init_distributed
from sgl_engram.distributed.step_exchange import open_exchange
from sgl_engram.grammar.guide import Guides
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.mem_cache.state_pools import PoolSizes, StatePools
from sgl_engram.model_executor.pending_step import PendingStep, SampledTokens, fetch_routing
from sgl_engram.protocol.channel import SchedulerChannel
from sgl_engram.protocol.messages import Ready
from sgl_engram.sampling.block import Block
from sgl_engram.sampling.logprobs import Scores
from sgl_engram.scheduler.dp_router import DataParallelRouter
from sgl_engram.scheduler.event_loop import EventLoop
from sgl_engram.scheduler.grammar_queue import GrammarQueue
from sgl_engram.scheduler.maintenance import Maintenance
from sgl_engram.scheduler.prefill_budget import StepLimits
from sgl_engram.scheduler.ranks import Ranks
from sgl_engram.scheduler.scheduler import Scheduler
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.rows import NEVER

SIZES = PoolSizes(page_size=64, pages=32768, slots=256, stored_windows=0, context_len=2**20)
LAYERS, EXPERTS_PER_TOKEN = 40, 6


class _InstantRunner:
    """Its results take the real runner's way to the host, from logits that are no wider than they have to be."""

    def __init__(self) -> None:
        self.device_seconds = 0.0  # of CPU time, spent on what a GPU would have done
        self._ops = Ops()
        self._non_finite = torch.full((SIZES.slots + 1,), NEVER)
        self._routing = torch.zeros(16384, LAYERS, EXPERTS_PER_TOKEN, dtype=torch.int16)

    def forward(self, batch: ScheduleBatch, shape: StepShape) -> PendingStep:
        sampled, scores, start = [], {}, time.thread_time()
        width = max(2, *(span.req.scores_per_row for span in batch.spans))
        for span in batch.prefills:
            if (rows := len(span.scored)) and span.req.logprobs:
                logits, tokens = torch.rand(rows, width), torch.zeros(rows, dtype=torch.int32)
                scores[span.req.id] = [Scores(self._ops, logits, tokens, [span.req.logprobs] * rows)]
        self.device_seconds += time.thread_time() - start
        if drawing := [span for span in batch.spans if span.draws]:
            tokens = torch.ones(len(drawing), 1, dtype=torch.int32)
            block = Block.without_drafts(drawing, tokens[:, 0], tokens[:, 0])
            sampled.append(SampledTokens(self._ops, block, torch.rand(len(drawing), 1, width), tokens))
        routed = {span.req.id: slice(count) for span in batch.spans if (count := len(span.routed))}
        routing = fetch_routing(self._routing[: max((rows.stop for rows in routed.values()), default=0)], routed)
        return PendingStep(batch.spans, sampled, self._non_finite, (), routing, scores)

    def sample(self, output: PendingStep) -> PendingStep:
        return output


def _meter_steps(loop: EventLoop, runner: _InstantRunner, meter: StallMeter) -> None:
    """Notes the CPU time from the end of each step to that of the next, the messages between them included."""
    step, last = loop.step, time.thread_time()

    def metered(maintenance: Maintenance | None = None) -> bool:
        nonlocal last
        stepped, before = step(maintenance), last
        last = time.thread_time() - runner.device_seconds
        meter.note(last - before)
        return stepped

    loop.step = metered  # type: ignore[method-assign]


def serve(args: ServerArgs, channel: SchedulerChannel, rendezvous: Rendezvous) -> None:
    spec, tokens = StateSpec((), (), Cone(LAYERS, 128, 20)), SIZES.pages * SIZES.page_size
    parallel, _ = init_distributed(args, rendezvous, torch.device("cpu"))
    completions, exchange = Completions(parallel.layout.attention.count), open_exchange(parallel, args.dist_timeout)
    router = DataParallelRouter(args.attn_dp_size, SIZES.page_size, tokens) if args.attn_dp_size > 1 else None
    ranks = Ranks(parallel, spec.cone.layers + 1, channel, router, completions, exchange)
    runner, routing = _InstantRunner(), RoutingPool(SIZES.pages, SIZES.page_size, LAYERS, EXPERTS_PER_TOKEN)
    memory = KVCacheManager(StatePools(spec, SIZES, torch.device("cpu")), routing, caching=True)
    channel.send(Ready("cpu", tokens, SIZES.slots, {}))
    scheduler = Scheduler(args, spec.cone, StepLimits.of(args, 8192), memory, None, ranks.send)
    loop = EventLoop(scheduler, runner, ranks)
    if folder := os.environ.get(FOLDER_VARIABLE):
        _meter_steps(loop, runner, StallMeter(folder, "scheduler"))
    loop.run(GrammarQueue(Guides(None), completions))
