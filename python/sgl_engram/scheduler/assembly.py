"""Putting a scheduler together around a loaded model."""

from collections.abc import Callable

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.grammar.guide import Guides
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_executor.runner import Runner
from sgl_engram.model_executor.startup import phase
from sgl_engram.protocol.messages import ToFront
from sgl_engram.scheduler.scheduler import Scheduler
from sgl_engram.speculative.costs import measure_costs
from sgl_engram.speculative.policy import VerifyPolicy
from sgl_engram.speculative.speculator import Speculator


class Assembly:
    """The parts that are slow to make, and that a warm-up scheduler shares with the real one."""

    def __init__(self, args: ServerArgs, config: ModelConfig, chunk: int, runner: ModelRunner) -> None:
        self._args, self._config, self._chunk, self._runner = args, config, chunk, runner
        file = config.tokenizer_file
        self.guides = Guides(GrammarCompiler(file, config.vocab_size, config.eos_token_ids) if file else None)
        self.speculator, self._costs = None, None
        if draft := runner.model.draft:
            with phase("Preparing speculation"):
                self.speculator = Speculator(runner, draft, config.drafts, args.cuda_graph_max_bs)
                if args.speculative_verify == "adaptive":
                    self._costs = measure_costs(self.speculator, runner, config.vocab_size)

    @property
    def stepper(self) -> Runner:
        return self.speculator or self._runner

    def scheduler(self, send: Callable[[ToFront], None], stepper: Runner | None = None) -> Scheduler:
        """One that takes all of the pools to be free."""
        args, config, pools, speculator = self._args, self._config, self._runner.pools, self.speculator
        routing = None
        if args.enable_return_routed_experts:
            routing = RoutingPool(pools.sizes.pages, args.page_size, config.num_layers, config.experts_per_token)
        kv_cache = KVCacheManager(pools, routing, caching=not args.disable_radix_cache)
        policy = VerifyPolicy(speculator.block, speculator.most_requests, self._costs) if speculator else None
        return Scheduler(args, pools.spec.cone, self._chunk, kv_cache, stepper or self.stepper, policy, send)
