"""The life of the scheduler's process: load, warm up, then serve until it is killed."""

import contextlib
import functools
import logging

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.disaggregation.setup import disaggregate
from sgl_engram.model_executor.startup import on_phase, phase, start_runner
from sgl_engram.protocol.channel import SchedulerChannel
from sgl_engram.protocol.messages import Failed, Ready, Starting
from sgl_engram.scheduler.assembly import Assembly
from sgl_engram.scheduler.grammar_queue import GrammarQueue
from sgl_engram.scheduler.maintenance import Maintenance
from sgl_engram.scheduler.precompile import start_in_background
from sgl_engram.scheduler.profiler import Profiler
from sgl_engram.scheduler.warm_up import warm_up

logger = logging.getLogger(__name__)


def serve(args: ServerArgs, channel: SchedulerChannel, rendezvous: Rendezvous) -> None:
    on_phase.set(lambda name: channel.send(Starting(name)))
    try:
        config = ModelConfig.load(args)
        compilers = contextlib.ExitStack()
        precompile = functools.partial(start_in_background, compilers, args, rendezvous.rank)
        runner, plan = start_runner(args, config, rendezvous=rendezvous, on_plan=precompile)
        pools, sizes, assembly = runner.pools, plan.sizes, Assembly(args, config, plan, runner)
        if pools.device.type == "cuda":
            with phase("Warming up"):
                warm_up(assembly.event_loop(lambda _: None), config, plan)
        compilers.close()
        front, importer, exporter = disaggregate(args, config, runner, channel)
        ranks = assembly.ranks(front)
        loop = assembly.event_loop(ranks.send, importer, exporter, ranks)
        runner.parallel.host.barrier()
        channel.send(Ready(pools.device.type, sizes.pages * sizes.page_size, sizes.slots, runner.ops.providers))
        maintenance = Maintenance(runner, Profiler(runner.parallel, pools.device), channel.send, assembly.copy_seconds)
        loop.run(GrammarQueue(assembly.guides, assembly.completions), maintenance)
    except Exception as error:
        if isinstance(error, StartupError):
            channel.send(Failed(str(error)))
        else:
            logger.exception("The scheduler of rank %d failed.", rendezvous.rank)
            channel.send(Failed(f"The scheduler of rank {rendezvous.rank} failed: {type(error).__name__}: {error}"))
        raise SystemExit(1) from None
