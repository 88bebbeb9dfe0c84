"""Dry runs, each in a process of its own with Triton's interpreter off: `python -m THIS hits | names FLAGS`."""

import json
import sys
from unittest import mock

import torch
import triton

from sgl_engram.configs.flags import from_command_line
from sgl_engram.scheduler import compile_command
from sgl_kernel_ext import dry_run, selection
from sgl_kernel_ext.gpu import Gpu
from sgl_kernel_ext.table import PORTABLE


def names(flags):
    """The modules of the Triton kernels and the CUDA sources that `compile` would build. Nothing is compiled."""
    found = set()
    with (
        mock.patch.object(selection, "find_nvcc"),
        mock.patch("sgl_kernel_ext.hopper.launch.build", lambda source, **_: found.add(source)),
        mock.patch.object(dry_run.TritonCompiler, "on_launch", lambda self, fn, **_: found.add(fn.module) or True),
    ):
        compile_command.compile_kernels(from_command_line(flags))
    return sorted(name.removeprefix("sgl_kernel_ext.portable.") for name in found)


def hits():
    """Whether Triton's own path finds in its cache a launch that a dry run has made, and one that it has not."""

    def launch(width, device):
        x = torch.empty(3, width, dtype=torch.bfloat16, device=device)
        PORTABLE["rms_norm"](x, x[0], 1e-6)

    with dry_run.dry_run(Gpu()) as compiler:
        launch(64, dry_run.META)
        assert compiler.wait() == []
        found, run = [], triton.JITFunction.run
        triton.knobs.runtime.jit_cache_hook = None
        triton.knobs.compilation.listener = lambda cache_hit, **_: found.append(cache_hit)
        with mock.patch.object(triton.JITFunction, "run", lambda *a, warmup, **k: run(*a, warmup=True, **k)):
            launch(64, "cpu")
            launch(128, "cpu")
    return found


if __name__ == "__main__":
    print(json.dumps(hits() if sys.argv[1] == "hits" else names(sys.argv[2:])))
