"""Filling Triton's cache by a dry run of the warm-up and the graph capture, in a process that holds no weights.

The server never waits for it, and compiles for itself whatever is not there yet. So a miss only costs time.
Its entry is `python -m THIS SETTINGS_JSON PLAN_JSON GPU_JSON`.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec
import torch

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.groups import Group, HostGroup, Parallel
from sgl_engram.layers.weights import Part, Weights
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.memory_plan import MemoryPlan
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_executor.preflight import uses_triton
from sgl_engram.model_executor.startup import capture_graphs, model_options
from sgl_engram.model_loader.loader import ModelLoader
from sgl_engram.model_loader.updates import WeightUpdater
from sgl_engram.models.registry import FAMILIES
from sgl_engram.scheduler.assembly import Assembly
from sgl_engram.scheduler.warm_up import warm_up
from sgl_kernel_ext import pdl
from sgl_kernel_ext.gpu import Gpu
from sgl_kernel_ext.selection import select_ops


def start_in_background(
    stack: contextlib.ExitStack, args: ServerArgs, rank: int, plan: MemoryPlan, device: torch.device
) -> None:
    """On each machine's first rank, if it runs Triton on an NVIDIA GPU. The process is ended with `stack`."""
    on_nvidia = device.type == "cuda" and not torch.version.hip
    if uses_triton(args) and on_nvidia and not args.layout(rank).machine.index:
        arguments = [msgspec.json.encode(each) for each in (args.public(), plan, Gpu.of(device))]
        command: list[str | bytes] = [sys.executable, "-P", "-m", __name__, *arguments]
        child = stack.enter_context(subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}))
        stack.callback(child.kill)


def precompile(args: ServerArgs, config: ModelConfig, plan: MemoryPlan, gpu: Gpu) -> tuple[int, list[str]]:
    """How many kernels there are, and the names of those that did not compile."""
    from sgl_kernel_ext.dry_run import META, dry_run, memoized, process_group  # it needs Triton

    layout, family = args.layout(0), FAMILIES[type(config.family)]
    world, heads, dp = (process_group(share.count) for share in (layout.world, layout.attention, layout.requests))
    parallel = Parallel(layout, Group(world), Group(heads), Group(dp), HostGroup(world), HostGroup(heads))
    shapes = family.kernel_shapes(config.family, config.page_size, layout)
    args = dataclasses.replace(args, speculative_verify="static") if config.drafts else args  # nothing to time
    plan = dataclasses.replace(plan, host_cache=MemoryPlan.host_cache)  # none
    pdl.enabled = not args.disable_pdl  # it is part of Triton's cache key
    with dry_run(gpu) as compiler:
        ops = memoized(
            select_ops("portable" if args.kernels == "portable" else "builtin", META, torch.bfloat16, shapes)
        )
        weights, token_map = Weights(_NoValues(), ops, META, torch.bfloat16, parallel), range(config.vocab_size)
        model = family.build(config.family, model_options(args, config, plan, token_map), weights)
        pools = StatePools(config.state("bfloat16", layout), plan.sizes, META)
        updater = WeightUpdater(args, config, ModelLoader(config, True, layout), token_map, META, parallel)
        runner = ModelRunner(model, config, pools, ops, parallel, updater, args.cuda_graph_max_bs)
        warm_up(Assembly(args, config, plan, runner).event_loop(lambda _: None), config, plan)
        if not args.disable_cuda_graph:
            capture_graphs(args, runner, plan)
    return len(compiler.jobs), compiler.wait()


class _NoValues:
    def fill(self, parts: Sequence[Part]) -> None:
        pass


def _main(settings: str, plan: str, gpu: str) -> None:
    args = ServerArgs(**json.loads(settings))
    config = ModelConfig.load(args, config_only=True)
    try:
        precompile(args, config, msgspec.json.decode(plan, type=MemoryPlan), Gpu(**json.loads(gpu)))
    except Exception as error:
        sys.exit(f"Kernels could not be compiled ahead, so a first start takes longer: {error!r}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
