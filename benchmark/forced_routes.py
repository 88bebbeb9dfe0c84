"""The real server with cached experts, two things aside: routes come from a table, and experts share host buffers.

The router still runs, and each miss still crosses the link. `forced_server` starts it, and `serve` is its scheduler.
"""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import numpy as np
import torch
from torch import Tensor

from benchmark.expert_routes import Routes
from sgl_engram.configs.expert_placement import ExpertPlacement
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.scheduler_main import SUBSTITUTE_VARIABLE
from sgl_engram.layers import moe
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.model_executor import startup
from sgl_engram.model_executor.available_memory import measure_link_rate
from sgl_engram.model_executor.memory_plan import MemoryPlan, plan_memory
from sgl_engram.protocol.channel import SchedulerChannel
from sgl_engram.scheduler import process
from sgl_kernel_ext.reference.moe import NO_EXPERT
from testkit.server import Server, launch_server

HOST_BUFFERS = 64  # 1.2 GB at the published widths, which is far more than any cache on the way holds
_LINK_PROBE_BYTES = 1 << 29
_FOLDER_VARIABLE = "_FORCED_ROUTES_FOLDER"
_FLAGS = ("--load-format=dummy", "--incremental-streaming-output", "--no-enable-hierarchical-cache")


@contextlib.contextmanager
def forced_server(
    model: Path, table: Routes, *flags: str, in_prompts: bool
) -> Iterator[tuple[Server, ExpertPlacement]]:
    """A row at position p takes the routes `table[p % len(table)]`, unless it is a prompt's and not `in_prompts`."""
    with tempfile.TemporaryDirectory() as name:
        folder, environment = Path(name), {SUBSTITUTE_VARIABLE: __name__, _FOLDER_VARIABLE: name}
        np.savez(folder / "routes.npz", table=table, in_prompts=in_prompts)
        with launch_server(*_FLAGS, *flags, model=model, env=environment) as server:
            print(server.log())
            yield server, msgspec.json.decode((folder / "experts.json").read_bytes(), type=ExpertPlacement)


@dataclass
class _Forcing:
    table: Tensor  # int32 [layers, positions, top_k]
    in_prompts: bool
    _of_step: Tensor | None = None

    def chosen(self, layer: int, step: Step, own: Tensor) -> Tensor:
        """A decode step looks up all its layers at once, so that forcing adds only two small kernels to one stream."""
        if not (step.decoding or self.in_prompts):
            return own
        self.table = self.table.to(own.device)
        if not step.decoding:
            return self.table[layer].index_select(0, step.rows.positions % self.table.shape[1])
        if layer == 0 or self._of_step is None:
            self._of_step = self.table.index_select(1, step.rows.positions % self.table.shape[1])
        return self._of_step[layer]


def _force_routes(forcing: _Forcing) -> None:
    layers = itertools.cycle(range(len(forcing.table)))  # each model that is built has them all, in order
    build, route = moe.MixtureOfExperts.__init__, moe.MixtureOfExperts._route

    def numbered(self: Any, sizes: moe.MoeSizes, weights: Weights) -> None:
        build(self, sizes, weights)
        self.layer = next(layers)

    def forced(self: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        own, weights = route(self, *inputs)
        chosen = forcing.chosen(self.layer, inputs[-1], own)
        return chosen if len(own) == 1 else chosen.where(own != NO_EXPERT, NO_EXPERT), weights  # one row is no padding

    mock.patch.multiple(moe.MixtureOfExperts, __init__=numbered, _route=forced).start()


def serve(args: ServerArgs, channel: SchedulerChannel, rendezvous: Rendezvous) -> None:
    folder = Path(os.environ[_FOLDER_VARIABLE])

    def plan_for_a_large_host(*inputs: Any) -> MemoryPlan:
        *rest, device, available = inputs
        if device == "cuda":
            rate = measure_link_rate(torch.device(device), _LINK_PROBE_BYTES)
            torch.cuda.empty_cache()
            available = replace(available, link_rate=rate)
        plan = plan_memory(*rest, device, replace(available, host=None))  # type: ignore[call-arg]
        assert plan.experts, "The experts fit the device. Ask for a cache with --expert-config."
        experts = replace(plan.experts, host_buffers=min(HOST_BUFFERS, plan.experts.sizes.count))
        (folder / "experts.json").write_bytes(msgspec.json.encode(experts))
        return replace(plan, experts=experts)

    given = np.load(folder / "routes.npz")
    _force_routes(_Forcing(torch.from_numpy(given["table"]).int().transpose(0, 1).contiguous(), given["in_prompts"]))
    with mock.patch.object(startup, "plan_memory", plan_for_a_large_host):
        process.serve(args, channel, rendezvous)
