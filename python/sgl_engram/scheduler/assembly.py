"""Putting an event loop together around a loaded model."""

from collections.abc import Callable

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.disaggregation.pool_copies import Exporter, Importer
from sgl_engram.distributed.completions import Completions
from sgl_engram.distributed.step_exchange import open_exchange
from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.grammar.guide import Guides
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.model_executor.host_cache_memory import open_host_pools
from sgl_engram.model_executor.memory_plan import MemoryPlan
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_executor.speculation_costs import measure_costs
from sgl_engram.model_executor.startup import phase
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import ToFront
from sgl_engram.scheduler.dp_router import DataParallelRouter
from sgl_engram.scheduler.event_loop import EventLoop
from sgl_engram.scheduler.prefill_budget import StepLimits
from sgl_engram.scheduler.ranks import Ranks
from sgl_engram.scheduler.scheduler import Scheduler
from sgl_engram.speculative.policy import VerifyPolicy


class Assembly:
    """The parts that are slow to make, and that the warm-up shares with the real one."""

    def __init__(self, args: ServerArgs, config: ModelConfig, plan: MemoryPlan, runner: ModelRunner) -> None:
        self._args, self._config, self._runner, self._experts = args, config, runner, plan.experts
        self._limits = StepLimits.of(args, plan.chunk)
        if plan.experts and runner.layer_by_layer:
            room = runner.layer_by_layer.max_rows - (plan.max_rows - plan.chunk)  # less the decodes
            sweep = plan.experts.sweep_seconds
            self._limits = StepLimits.with_cached_experts(args, plan.chunk, room, sweep, config.num_layers)
        file = config.tokenizer_file
        self.guides = Guides(GrammarCompiler(file, config.vocab_size, config.eos_token_ids) if file else None)
        self.completions = Completions(runner.parallel.layout.attention.count)
        self._costs = self.host_pools = None
        if plan.host_cache.pages:
            with phase("Allocating the host cache"):
                self.host_pools = open_host_pools(
                    args, runner.pools, plan.host_cache, runner.parallel, self.completions
                )
        if runner.speculator and args.speculative_verify == "adaptive":
            with phase("Timing speculation"):
                self._costs = measure_costs(runner.speculator, runner, config.vocab_size, plan)

    def event_loop(
        self,
        send: Callable[[ToFront], None],
        importer: Importer | None = None,
        exporter: Exporter | None = None,
        ranks: Ranks | None = None,
    ) -> EventLoop:
        """One whose scheduler takes all of the pools to be free."""
        args, config, runner = self._args, self._config, self._runner
        pools, speculator = runner.pools, runner.speculator
        routing = None
        if args.enable_return_routed_experts:
            pages = pools.sizes.pages + (self.host_pools.sizes.pages if self.host_pools else 0)
            routing = RoutingPool(pages, config.page_size, config.num_layers, config.experts_per_token)
        kv_cache = KVCacheManager(pools, routing, not args.disable_radix_cache, self.host_pools)
        # Ranks must choose alike. With experts of their own they miss others, and other groups' rows would count too.
        clock = runner.expert_meter.copy_microseconds if args.ep_size == args.attn_dp_size == 1 else None
        policy = VerifyPolicy(speculator.block, speculator.max_requests, self._costs, clock) if speculator else None
        runner.expert_meter.restart()
        scheduler = Scheduler(args, pools.spec.cone, self._limits, kv_cache, policy, send, runner.expert_meter.totals)
        return EventLoop(scheduler, runner, ranks or self.ranks(None), importer, exporter)

    def copy_seconds(self, rows: int) -> float:
        """How long a step may wait for experts, if each data-parallel group has so many rows."""
        routes = rows * self._args.attn_dp_size * self._config.num_layers * self._config.experts_per_token
        return self._experts.step_seconds(routes) if self._experts else 0.0

    def ranks(self, front: Channel | None) -> Ranks:
        args, runner, sizes = self._args, self._runner, self._runner.pools.sizes
        pages = max(sizes.pages, self.host_pools.sizes.pages if self.host_pools else 0)
        cached_tokens = 0 if args.disable_radix_cache else pages * sizes.page_size
        groups = args.attn_dp_size
        router = DataParallelRouter(groups, sizes.page_size, cached_tokens) if groups > 1 else None
        exchange = open_exchange(runner.parallel, args.dist_timeout) if front else None
        return Ranks(runner.parallel, len(runner.model.stages), front, router, self.completions, exchange)
