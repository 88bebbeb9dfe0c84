"""What is checked or begun before the weights load. `python -m THIS SETTINGS_JSON` checks without a model."""

import importlib.util
import json
import logging
import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.nvidia import has_nvidia_gpu
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.groups import Parallel
from sgl_engram.distributed.initialize import pick_device
from sgl_kernel_ext.hopper.build import KernelError, find_nvcc
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.selection import is_hopper

logger = logging.getLogger(__name__)

_WITHOUT_NVCC = " --kernels portable needs no nvcc, and is slower."
_MAX_WARM_UP_ROWS = 16384  # far beyond NCCL's last change of protocol


def refuse_silent_cpu(args: ServerArgs) -> None:
    if args.device == "cpu" or torch.cuda.is_available() or (args.device == "auto" and not has_nvidia_gpu()):
        return
    cause = "it sees no GPU"
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
    asked = "This machine has an NVIDIA GPU" if args.device == "auto" else "--device cuda was given"
    raise StartupError(
        f"{asked}, but torch {torch.__version__} cannot start CUDA ({cause}). "
        "Install a torch that fits the driver, as scripts/setup.sh does, or choose --device cpu."
    )


def uses_triton(args: ServerArgs) -> bool:
    """Whether a model on a GPU will, as far as the flags tell."""
    return args.kernels != "reference" and args.dtype != "float32" and bool(importlib.util.find_spec("triton"))


def check_kernels(device: torch.device, *, cuda: bool, triton: bool) -> None:
    """Builds and launches a kernel of each kind that will be used."""
    if not (cuda or triton):
        return
    from sgl_kernel_ext import probe  # it needs Triton

    for wanted, launch, alternative in ((triton, probe.probe_triton, ""), (cuda, probe.probe_cuda, _WITHOUT_NVCC)):
        try:
            if wanted:
                launch(device)
        except KernelError as error:
            raise StartupError(f"{error}{alternative}") from None


def check_rank_sum(args: ServerArgs, device: torch.device) -> None:
    """Ranks sum with a Triton kernel whatever the ops are, and do so as soon as they meet."""
    if args.tp_size > 1 and device.type == "cuda":
        check_kernels(device, cuda=False, triton=bool(importlib.util.find_spec("triton")))


def start_cuda_builds(shapes: Shapes) -> list[Future[Path]]:
    """Side by side, in the background. A rank that launches a library meanwhile waits for its build."""
    from sgl_kernel_ext.table import hopper_libraries  # it needs Triton

    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "nvcc")
    builds = [pool.submit(library.build) for library in hopper_libraries(shapes)]
    pool.shutdown(wait=False)
    return builds


def raise_failed_builds(builds: Sequence[Future[Path]]) -> None:
    for build in builds:
        if build.done() and (error := build.exception()):
            raise StartupError(f"{error}{_WITHOUT_NVCC}")


def finish_cuda_builds(builds: Sequence[Future[Path]]) -> None:
    if not all(build.done() for build in builds):
        logger.info("Waiting for nvcc...")
    wait(builds, return_when="FIRST_EXCEPTION")
    raise_failed_builds(builds)


def warm_up_collectives(parallel: Parallel, device: torch.device, max_rows: int, hidden: int) -> None:
    """NCCL chooses its protocol by a message's size, and takes memory for each. That must precede the memory plan."""
    for group in dict.fromkeys((parallel.world, parallel.attention, parallel.dp)):
        for rows in (1, 64, min(max_rows, _MAX_WARM_UP_ROWS)) if group.handle and group.capturable else ():
            group.all_reduce(torch.zeros(rows, hidden, device=device))
            group.all_gather(torch.zeros(rows, hidden, dtype=torch.bfloat16, device=device))


def _check_without_model(args: ServerArgs) -> None:
    refuse_silent_cpu(args)
    device = pick_device(args, 0)
    check_rank_sum(args, device)
    triton = uses_triton(args)
    cuda = triton and args.kernels != "portable" and is_hopper(device) and find_nvcc() is not None
    check_kernels(device, cuda=cuda, triton=triton)


if __name__ == "__main__":
    try:
        _check_without_model(ServerArgs(**json.loads(sys.argv[1])))
    except StartupError as error:
        print(error)
        sys.exit(1)
