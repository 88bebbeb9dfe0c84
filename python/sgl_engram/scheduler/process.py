"""The life of the scheduler's process: load, warm up, then serve until it is killed."""

import logging

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.disaggregation.setup import disaggregate
from sgl_engram.model_executor.memory_plan import MemoryPlan
from sgl_engram.model_executor.startup import on_phase, phase, start_runner
from sgl_engram.protocol.channel import SchedulerChannel
from sgl_engram.protocol.messages import (
    Failed,
    Generate,
    LogprobParams,
    Ready,
    SamplingParams,
    Starting,
)
from sgl_engram.scheduler.assembly import Assembly
from sgl_engram.scheduler.event_loop import EventLoop
from sgl_engram.scheduler.grammar_queue import GrammarQueue
from sgl_engram.scheduler.maintenance import Maintenance
from sgl_engram.scheduler.profiler import Profiler

logger = logging.getLogger(__name__)

_WARM_UP_TOKENS, _MAX_WARM_UP_ROWS = 3, 16384
_WARM_UP_ROWS = (1, 40, 300, 1100)  # one prompt for each range of row counts that kernels tell apart


def serve(args: ServerArgs, channel: SchedulerChannel, rendezvous: Rendezvous) -> None:
    on_phase.set(lambda name: channel.send(Starting(name)))
    try:
        config = ModelConfig.load(args)
        runner, plan = start_runner(args, config, rendezvous=rendezvous)
        pools, sizes, assembly = runner.pools, plan.sizes, Assembly(args, config, plan, runner)
        if pools.device.type == "cuda":
            with phase("Warming up"):
                _warm_up(assembly.event_loop(lambda _: None), config, plan)
        front, importer, exporter = disaggregate(args, config, runner, channel)
        ranks = assembly.ranks(front)
        loop = assembly.event_loop(ranks.send, importer, exporter, ranks)
        runner.parallel.host.barrier()
        channel.send(Ready(pools.device.type, sizes.pages * sizes.page_size, sizes.slots, runner.ops.providers))
        maintenance = Maintenance(runner, Profiler(runner.parallel, pools.device), channel.send)
        loop.run(GrammarQueue(assembly.guides, runner.parallel.peers), maintenance)
    except Exception as error:
        if not isinstance(error, StartupError):
            logger.exception("The scheduler failed.")
        channel.send(Failed(str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"))
        raise SystemExit(1) from None


def _warm_up(loop: EventLoop, config: ModelConfig, plan: MemoryPlan) -> None:
    """Run a few requests, so that no user's request waits for a kernel to compile or finds memory short."""
    room = plan.sizes.longest_sequence - _WARM_UP_TOKENS
    for index, rows in enumerate([*_WARM_UP_ROWS, min(plan.chunk, _MAX_WARM_UP_ROWS)]):
        ids = [(index + 7 * position) % config.vocab_size for position in range(min(rows, room))]
        sampling = SamplingParams(_WARM_UP_TOKENS, top_p=0.9 if index % 2 else 1, frequency_penalty=0.1)
        if ids:
            loop.scheduler.handle(Generate(index, ids, sampling, LogprobParams(max(len(ids) - 3, 0), top=1)))
        loop.drain()
