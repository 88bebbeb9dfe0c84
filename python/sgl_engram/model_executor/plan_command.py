"""`python -m sgl_engram plan`: the memory plan that a server would make, from a config alone."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flags import from_command_line
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.units import parse_bytes, show_bytes
from sgl_engram.distributed.groups import HostGroup
from sgl_engram.distributed.initialize import pick_device
from sgl_engram.model_executor.available_memory import AvailableMemory, measure_available_memory
from sgl_engram.model_executor.memory_plan import MemoryPlan, plan_memory
from sgl_engram.model_loader.loader import ModelLoader
from sgl_engram.models.registry import FAMILIES
from sgl_kernel_ext.footprint import Layout
from sgl_kernel_ext.selection import is_hopper

_CONTEXT_BYTES = 1 << 30  # that CUDA has taken by the time a server measures what is free


def plan_for(args: ServerArgs, gpu_memory: int, host_memory: int | None = None) -> MemoryPlan:
    """For idle Hopper GPUs."""
    return _plan_on(args, replace(_idle_gpu(gpu_memory), host=host_memory), hopper=True)


def _idle_gpu(size: int) -> AvailableMemory:
    return AvailableMemory(max(size - _CONTEXT_BYTES, 0), size)


def _plan_on(args: ServerArgs, available: AvailableMemory, hopper: bool) -> MemoryPlan:
    """With one GPU to a rank."""
    config, ranks = ModelConfig.load(args, config_only=True), args.layout(0)
    precision = config.dtype(args, "cuda")
    dtype, packing = getattr(torch, precision), Layout()
    if hopper and args.kernels not in ("portable", "reference") and dtype != torch.float32:
        packing = Layout.on_hopper(FAMILIES[type(config.family)].kernel_shapes(config.family, config.page_size, ranks))
    weights = ModelLoader(config, True, ranks).weight_bytes(dtype, packing)
    return plan_memory(args, config, config.state(precision, ranks), weights, dtype, "cuda", available)


def report(args: ServerArgs, plan: MemoryPlan) -> str:
    def section(title: str, uses: dict[str, int]) -> list[str]:
        rows = [*uses.items(), ("total", sum(uses.values()))]
        return [title, *(f"  {use:<18}{show_bytes(count):>12}" for use, count in rows if count)]

    sizes, groups = plan.sizes, f", in each of {args.attn_dp_size} groups" if args.attn_dp_size > 1 else ""
    lines = [
        *section(f"Each GPU, of {args.tp_size}", plan.device_bytes),
        *section(f"Each host, of {args.nnodes}", plan.host_bytes),
        *plan.placements("cuda"),
        f"KV tokens: {plan.tokens}, for up to {sizes.slots} requests{groups}",
        f"KV tokens in the host cache: {plan.host_cache.pages * sizes.page_size}",
    ]
    return "\n".join(lines)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="sgl-engram plan",
        usage="%(prog)s --model-path DIR [--gpu-memory SIZE] [--host-memory SIZE] [the flags of serve]",
        description="Print where a server would put the model, how it would divide its memory and how fast it would "
        "be, or why it would refuse. Only config.json is read. Without --gpu-memory, this machine is measured.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--gpu-memory", metavar="SIZE", help="Of one GPU, such as 79.6GiB for an H100 or 140.4GiB for an H200."
    )
    parser.add_argument(
        "--host-memory", dest="host", metavar="SIZE", help="Free on one machine. With --gpu-memory, unlimited."
    )
    parser.add_argument(
        "--link-rate", metavar="SIZE", help="A second, from the host to a GPU. With --gpu-memory, 50GB."
    )
    parser.add_argument("--disk-rate", metavar="SIZE", help="A second, from the checkpoint. By default, 2GB.")
    own, others = parser.parse_known_args(argv)
    try:
        given = {name: parse_bytes(text.removesuffix("/s")) for name, text in vars(own).items() if text is not None}
    except ValueError as error:
        parser.error(str(error))
    if 0 in (given.get("link_rate"), given.get("disk_rate")):
        parser.error("a rate must be more than 0")
    try:
        args = from_command_line(others)
        if args.device == "cpu":
            raise StartupError("plan is for GPUs. With --device cpu, a server logs its plan as it starts.")
        available, hopper = (_idle_gpu(given.pop("gpu_memory")), True) if "gpu_memory" in given else _this_machine(args)
        print(report(args, _plan_on(args, replace(available, **given), hopper)))
    except StartupError as error:
        sys.exit(f"error: {error}")


def _this_machine(args: ServerArgs) -> tuple[AvailableMemory, bool]:
    """Its first GPU, which stands for the others, and whether that is a Hopper."""
    if not torch.cuda.is_available():
        raise StartupError("This machine has no GPU to measure. Describe another one with --gpu-memory.")
    device = pick_device(args, 0)
    return measure_available_memory(device, HostGroup(), 1), is_hopper(device)
