"""`python -m sgl_engram plan`: the memory plan that a server would make, from a config alone."""

import argparse
import sys
from collections.abc import Sequence

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flags import from_command_line
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.units import parse_bytes, show_bytes
from sgl_engram.model_executor.available_memory import AvailableMemory
from sgl_engram.model_executor.memory_plan import MemoryPlan, plan_memory
from sgl_engram.model_loader.loader import ModelLoader
from sgl_engram.models.registry import FAMILIES
from sgl_kernel_ext.footprint import Layout

_CONTEXT_BYTES = 1 << 30  # that CUDA has taken by the time a server measures what is free


def plan_for(args: ServerArgs, gpu_memory: int, host_memory: int | None = None) -> MemoryPlan:
    """For Hopper GPUs, one to a rank."""
    if args.device == "cpu":
        raise StartupError("plan is for GPUs. With --device cpu, a server logs its plan as it starts.")
    config, ranks = ModelConfig.load(args, config_only=True), args.layout(0)
    precision = config.dtype(args, "cuda")
    dtype, packing = getattr(torch, precision), Layout()
    if args.kernels not in ("portable", "reference") and dtype != torch.float32:
        packing = Layout.on_hopper(FAMILIES[type(config.family)].kernel_shapes(config.family, config.page_size, ranks))
    weights = ModelLoader(config, True, ranks).weight_bytes(dtype, packing)
    available = AvailableMemory(max(gpu_memory - _CONTEXT_BYTES, 0), gpu_memory, host_memory)
    return plan_memory(args, config, config.state(precision, ranks), weights, dtype, "cuda", available)


def report(args: ServerArgs, plan: MemoryPlan) -> str:
    def section(title: str, uses: dict[str, int]) -> list[str]:
        rows = [*uses.items(), ("total", sum(uses.values()))]
        return [title, *(f"  {use:<18}{show_bytes(count):>12}" for use, count in rows if count)]

    sizes, groups = plan.sizes, f", in each of {args.attn_dp_size} groups" if args.attn_dp_size > 1 else ""
    lines = [
        *section(f"Each GPU, of {args.tp_size}", plan.device_bytes),
        *section(f"Each host, of {args.nnodes}", plan.host_bytes),
        *([f"Engram tables: placement {plan.tables}"] if plan.tables else []),
        f"KV tokens: {sizes.pages * sizes.page_size}, for up to {sizes.slots} requests{groups}",
        f"KV tokens in the host cache: {plan.host_cache.pages * sizes.page_size}",
    ]
    return "\n".join(lines)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="sgl-engram plan",
        usage="%(prog)s --model-path DIR --gpu-memory SIZE [--host-memory SIZE] [the flags of serve]",
        description="Print how a server would divide its memory, or why it would refuse. Only config.json is read.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpu-memory", required=True, metavar="SIZE", help="Of one GPU, such as 141GB or 79.6GiB.")
    parser.add_argument("--host-memory", metavar="SIZE", help="Free on one machine. By default, it is not checked.")
    own, others = parser.parse_known_args(argv)
    try:
        gpu_memory = parse_bytes(own.gpu_memory)
        host_memory = None if own.host_memory is None else parse_bytes(own.host_memory)
    except ValueError as error:
        parser.error(str(error))
    try:
        args = from_command_line(others)
        print(report(args, plan_for(args, gpu_memory, host_memory)))
    except StartupError as error:
        sys.exit(f"error: {error}")
