"""Compiles the portable kernels that servers launch, for GPUs that we do not have. Triton's interpreter must be off.

`python -m THIS each-tiling | every-launch CHIPS FLAGS...` takes chips as `80,89`, and one server's flags in each
further argument. It prints a `Compiled` for each kernel.
"""

import json
import multiprocessing
import re
import shlex
import sys
from typing import NamedTuple
from unittest import mock

from sgl_engram.configs.flags import from_command_line
from sgl_engram.scheduler import compile_command
from sgl_kernel_ext.dry_run import TritonCompiler
from sgl_kernel_ext.gpu import Gpu
from testkit.machine_code import operand_races

# Multiprocessors, and the shared memory that the CUDA programming guide allows a block.
CHIPS = {
    80: Gpu("A100", 8, 0, 108, 163 << 10),
    89: Gpu("RTX 4090", 8, 9, 128, 99 << 10),
    90: Gpu(),
    100: Gpu("B200", 10, 0, 148, 227 << 10),
    120: Gpu("RTX 5090", 12, 0, 170, 99 << 10),
}
_SHAPE_CONSTANTS = {"INPUTS", "SHARE", "GROUPS", "WIDTH", "ROUTES_PER_ROW", "PER_PAGE", "SIZE", "BLOCK"}


class Compiled(NamedTuple):
    chip: int
    kernel: str
    constants: dict[str, str]
    shared_memory: int
    mma: list[str]  # the kinds of MMA instruction, and the orders in which they take K
    races: list[str]


def _mma(compiled):
    kinds = re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", compiled.asm["ptx"])
    return sorted({*kinds, *re.findall(r"kWidth = \d+", compiled.asm["ttgir"])})


def _compile_for(chip, each_tiling, servers):
    found = {}

    def on_launch(compiler, key, fn, compile, **_):
        kernel = fn.jit_function
        constants = {kernel.arg_names[path[0]]: value for path, value in compile["constants"].items()}
        if each_tiling:
            tiling = [(name, value) for name, value in constants.items() if name not in _SHAPE_CONSTANTS]
            key = repr((tiling, compile["num_warps"], compile["num_stages"]))
        if (kernel, key) not in found:
            compiled, name = compiler.compile(kernel, compile), f"{fn.module.rpartition('.')[2]}.{kernel.__name__}"
            races = operand_races(compiled.asm["cubin"]) if "wgmma" in compiled.asm["ptx"] else []
            constants = {name: repr(value) for name, value in constants.items()}
            found[kernel, key] = Compiled(chip, name, constants, compiled.metadata.shared, _mma(compiled), races)
        return True

    with (
        mock.patch.object(compile_command, "Gpu", lambda: CHIPS[chip]),
        mock.patch.object(TritonCompiler, "on_launch", on_launch),
    ):
        for flags in servers:
            compile_command.compile_kernels(from_command_line([*shlex.split(flags), "--kernels", "portable"]))
    return list(found.values())


if __name__ == "__main__":
    extent, chips, *servers = sys.argv[1:]
    for chip in map(int, chips.split(",")):
        with multiprocessing.get_context("fork").Pool(1) as pool:  # a kernel remembers the chip of its first launch
            for each in pool.apply(_compile_for, (chip, extent == "each-tiling", servers)):
                print(json.dumps(each))
