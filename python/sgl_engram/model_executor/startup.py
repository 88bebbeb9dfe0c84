"""From a server's settings to a runner that is ready for its first step."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import ALONE, Rendezvous
from sgl_engram.configs.same_bits import why_bits_vary
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.table_placement import HOST_TABLE
from sgl_engram.configs.units import show_bytes
from sgl_engram.distributed.consistency import check_platforms
from sgl_engram.distributed.initialize import init_distributed, pick_device
from sgl_engram.distributed.peer_memory import with_mailboxes
from sgl_engram.layers.engram.vocabulary import load_token_map
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.available_memory import measure_available_memory
from sgl_engram.model_executor.expert_meter import ExpertMeter
from sgl_engram.model_executor.layer_by_layer import LayerByLayer
from sgl_engram.model_executor.memory_plan import MemoryPlan, plan_memory
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_executor.preflight import (
    check_kernels,
    check_rank_sum,
    finish_cuda_builds,
    raise_failed_builds,
    refuse_silent_cpu,
    start_cuda_builds,
    warm_up_collectives,
)
from sgl_engram.model_loader.loader import ModelLoader
from sgl_engram.model_loader.updates import WeightUpdater
from sgl_engram.models.base import ModelOptions
from sgl_engram.models.registry import FAMILIES
from sgl_kernel_ext import pdl
from sgl_kernel_ext.footprint import Layout
from sgl_kernel_ext.graphs import decode_buckets
from sgl_kernel_ext.libraries.loading import LibraryError
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.selection import select_ops

logger = logging.getLogger(__name__)

on_phase: ContextVar[Callable[[str], None]] = ContextVar("on_phase")  # told the name of each phase that begins


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    logger.info("%s...", name)
    if announce := on_phase.get(None):
        announce(name)
    start = time.perf_counter()
    yield
    logger.info("%s took %.1f s.", name, time.perf_counter() - start)


def start_runner(
    args: ServerArgs,
    config: ModelConfig,
    wrap_ops: Callable[[Ops], Ops] | None = None,
    rendezvous: Rendezvous = ALONE,
    on_plan: Callable[[MemoryPlan, torch.device], None] = lambda *_: None,
) -> tuple[ModelRunner, MemoryPlan]:
    """`wrap_ops` lets a test or a benchmark watch the ops that the model calls. `on_plan` precedes the loading."""
    refuse_silent_cpu(args)
    pdl.enabled = not args.disable_pdl
    device = pick_device(args, rendezvous.rank)
    precision = config.dtype(args, device.type)
    dtype, spec = getattr(torch, precision), config.state(precision, args.layout(rendezvous.rank))
    check_rank_sum(args, device)
    with phase("Meeting the other ranks") if args.tp_size > 1 else contextlib.nullcontext():
        parallel, sharers = init_distributed(args, rendezvous, device)
    with phase("Choosing kernels"):
        shapes = FAMILIES[type(config.family)].kernel_shapes(config.family, config.page_size, parallel.layout)
        try:
            ops = select_ops(args.kernels, device, dtype, shapes)
        except LibraryError as error:
            raise StartupError(str(error)) from error
        chosen, packing = _log_choice(ops), Layout.of(ops)
        check_platforms(device, ops.providers, parallel.host)
        if args.enable_deterministic_inference and (cause := why_bits_vary(config, device.type, chosen)):
            raise StartupError(f"--enable-deterministic-inference cannot be honoured: {cause}.")
    builds = start_cuda_builds(shapes) if "hopper" in chosen and parallel.layout.machine.index == 0 else []
    if device.type == "cuda":
        with phase("Checking the GPU and the compilers"):
            check_kernels(device, cuda="hopper" in chosen, triton=chosen != {"reference"})
            rows = args.chunked_prefill_size if args.chunked_prefill_size > 0 else ServerArgs.chunked_prefill_size
            warm_up_collectives(parallel, device, rows, shapes.hidden)
            if chosen != {"reference"} and not (args.disable_custom_all_reduce or torch.version.hip):
                parallel = with_mailboxes(parallel, ops, shapes, device, args.dist_timeout)
    ops = wrap_ops(ops) if wrap_ops else ops
    with phase("Checking the model"):
        if args.table_placement not in (None, "gpu") and not config.family.tables and not rendezvous.rank:
            logger.warning("--engram-config and %s have no effect: the model has no n-gram tables.", HOST_TABLE)
        dummy = args.load_format == "dummy"
        loader = ModelLoader(config, dummy, parallel.layout, for_gpu=device.type == "cuda")
        if args.nnodes > 1 and len(set(parallel.host.all_gather(loader.fingerprint()))) > 1:
            raise StartupError("The machines have different models: their config.json or their weights differ.")
        token_map = load_token_map(config) if config.use_engram else []
        available, own = measure_available_memory(device, parallel.host, sharers), loader.weight_bytes(dtype, packing)
        most = replace(own, resident=max(count for (count,) in parallel.host.all_gather_integers([own.resident])))
        plan = plan_memory(args, config, spec, most, dtype, device.type, available)
        tables = [plan.device_bytes["tables"], plan.host_bytes["tables"]]
        if any(other != tables for other in parallel.host.all_gather_integers(tables)):
            raise StartupError("The machines would place the tables differently. Give them the same --engram-config.")
        logger.info("Memory plan for %s", plan)
        for line in plan.placements(device.type):
            logger.info("%s.", line)
    on_plan(plan, device)
    with phase("Loading weights"):
        options = model_options(args, config, plan, token_map)
        model = loader.load(
            options,
            ops,
            device,
            dtype,
            parallel,
            lambda: raise_failed_builds(builds),
            plan.tables or "gpu",
            plan.experts,
        )
        if device.type == "cuda":
            torch.cuda.empty_cache()
        updater = WeightUpdater(args, config, loader, token_map, device, parallel)
        pools = StatePools(spec, plan.sizes, device)
        runner = ModelRunner(model, config, pools, ops, parallel, updater, args.cuda_graph_max_bs)
        runner.expert_meter = ExpertMeter(loader.expert_cache)
    finish_cuda_builds(builds)
    if loader.expert_cache:
        runner.layer_by_layer = LayerByLayer(model, pools, loader.expert_cache, plan.chunk, plan.max_rows)
    if device.type == "cuda" and parallel.world.capturable and not args.disable_cuda_graph:
        if chosen == {"reference"}:
            logger.info("No CUDA graphs are captured, since the reference ops wait for the GPU.")
        else:
            with phase("Capturing graphs"):
                capture_graphs(args, runner, plan)
    if device.type == "cuda":
        logger.info("%s of the GPU is left for scratch.", show_bytes(torch.cuda.mem_get_info()[0]))
    return runner, plan


def model_options(args: ServerArgs, config: ModelConfig, plan: MemoryPlan, token_map: Sequence[int]) -> ModelOptions:
    slots, longest = plan.sizes.slots, plan.sizes.longest_sequence
    return ModelOptions(slots, longest, token_map, args.enable_return_routed_experts, config.round_wo_a_input)


def capture_graphs(args: ServerArgs, runner: ModelRunner, plan: MemoryPlan) -> None:
    slots = plan.sizes.slots
    decode = decode_buckets(min(args.cuda_graph_max_bs or slots, slots))
    runner.capture_graphs([] if args.disable_decode_cuda_graph else decode, plan.stage_buckets)


def _log_choice(ops: Ops) -> set[str]:
    by_kind = defaultdict(list)
    for name, kind in ops.providers.items():
        by_kind[kind].append(name)
    for kind, names in by_kind.items():
        logger.info("Ops on %s code: %s", kind, ", ".join(names) if len(by_kind) > 1 else "all")
    return set(by_kind)
