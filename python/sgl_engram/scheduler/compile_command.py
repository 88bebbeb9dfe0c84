"""`python -m sgl_engram compile`: fill the kernel caches from a config alone."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flags import from_command_line
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor.plan_command import plan_for
from sgl_engram.model_executor.preflight import finish_cuda_builds, start_cuda_builds
from sgl_engram.models.registry import FAMILIES
from sgl_engram.scheduler.precompile import precompile
from sgl_kernel_ext.gpu import Gpu
from sgl_kernel_ext.hopper.build import cache_folder

_AMPLE_MEMORY = 1 << 40  # so that only the flags and the model limit the plan


def compile_kernels(args: ServerArgs) -> str:
    """Returns what it has done."""
    if args.device == "cpu" or args.dtype == "float32" or args.kernels == "reference":
        raise StartupError("--device cpu, --dtype float32 and --kernels reference have no kernels to compile.")
    if not importlib.util.find_spec("triton") or torch.version.hip:
        raise StartupError("compile is for NVIDIA GPUs, and needs Triton. Install sgl-engram[gpu].")
    gpu = Gpu.of(torch.device("cuda", args.base_gpu_id)) if torch.cuda.is_available() else Gpu()
    config, plan = ModelConfig.load(args, config_only=True), plan_for(args, _AMPLE_MEMORY)
    shapes = FAMILIES[type(config.family)].kernel_shapes(config.family, config.page_size, args.layout(0))
    builds = start_cuda_builds(shapes) if (gpu.major, gpu.minor) == (9, 0) and args.kernels != "portable" else []
    finish_cuda_builds(builds)  # first, because the dry run forks
    count, failed = precompile(args, config, plan, gpu)
    if failed:
        raise StartupError(f"Triton could not compile {', '.join(failed)}.")
    return f"{gpu.name}: {len(builds)} CUDA libraries are in {cache_folder()}, and {count} kernels in Triton's cache."


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="sgl-engram compile",
        usage="%(prog)s --model-path DIR [the flags of serve]",
        description="Compile the kernels that a server with these flags runs on this GPU, or without one on Hopper. "
        "Only config.json is read.",
        allow_abbrev=False,
    )
    try:
        print(compile_kernels(from_command_line(parser.parse_known_args(argv)[1])))
    except StartupError as error:
        sys.exit(f"error: {error}")
