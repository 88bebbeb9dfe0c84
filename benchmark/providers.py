"""Time our kernels beside each installed library's, on the ops that a library covers.

python benchmark/providers.py [OP ...]
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmark.inputs import integers, randn
from benchmark.timing import graph_us
from sgl_kernel_ext.libraries.dispatch import LibraryKernel
from sgl_kernel_ext.libraries.loading import LIBRARIES
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.rows import Paged, Rows
from sgl_kernel_ext.table import PORTABLE

GPU, PAGE = torch.device("cuda"), 64
MODELS = {
    "SmolLM2": Shapes(576, 9, 64, PAGE, kv_heads=3, value_dim=64),
    "Llama-3-8B": Shapes(4096, 32, 128, PAGE, kv_heads=8, value_dim=128),
    "LongCat": Shapes(3072, 32, 576, PAGE, kv_heads=1, value_dim=512),
}
ROW_COUNTS = (1, 8, 32, 64, 128, 256, 512, 1024, 2048, 8192)
# Sequences, and each one's rows and length.
BATCHES = [(1, 1, 512), (1, 1, 4096), (1, 1, 32768), (8, 1, 4096), (64, 1, 512), (64, 1, 4096)]
BATCHES += [
    (1, 16, 4096),
    (1, 256, 4096),
    (1, 640, 640),
    (1, 640, 8192),
    (1, 2048, 2048),
    (8, 1024, 1024),
    (1, 8192, 8192),
]
_L2_BYTES = 50 << 20


class Case(NamedTuple):
    label: str
    calls: list[tuple[Any, ...]]  # arguments, taken in turn
    shapes: Shapes = MODELS["Llama-3-8B"]


def rms_norm() -> Iterator[Case]:
    for width in (576, 5120):
        for rows in ROW_COUNTS:
            yield Case(f"{rows} x {width}", [(randn(rows, width), randn(width), 1e-5)])


def add_rms_norm() -> Iterator[Case]:
    for width in (576, 4096):
        for rows in ROW_COUNTS:
            yield Case(f"{rows} x {width}", [(randn(rows, width), randn(rows, width), randn(width), 1e-5)])


def swiglu() -> Iterator[Case]:
    for width, limit in [(1536, math.inf), (14336, math.inf), (2304, 10.0)]:
        for rows in ROW_COUNTS:
            yield Case(f"{rows} x {width}, limit {limit}", [(randn(rows, 2 * width), limit)])


def sort_routes() -> Iterator[Case]:
    for rows in ROW_COUNTS:
        yield Case(f"{rows} x 12 of 256 + 128", [(randn(rows, 384).topk(12).indices.int(), 256)])


def mask_tokens() -> Iterator[Case]:
    for masked, rows in [(1, 1), (2, 2), (4, 4), (8, 8), (16, 16), (8, 64), (64, 64)]:
        masks = integers(2**32, masked, 129_280 // 32).int()
        index = torch.arange(masked, dtype=torch.int32, device=GPU)
        yield Case(f"{masked} of {rows} x 129280", [(randn(rows, 129_280, dtype=torch.float32), index, masks)])


def attention_case(model: str, sequences: int, count: int, length: int) -> Case:
    """Calls are like a step's layers: they share their rows, and their pools rotate past the L2."""
    shapes, slots = MODELS[model], np.arange(sequences).repeat(count)
    before, zeros = np.tile(np.arange(count), sequences), np.zeros_like(slots)
    table = np.stack([length - count + before, slots, before, count - 1 - before, zeros, zeros])
    rows = Rows(torch.tensor(table, dtype=torch.int32, device=GPU), table if count > 1 else None)
    pages = torch.randperm(sequences * length // PAGE, dtype=torch.int32, device=GPU).view(sequences, -1)
    page_table = torch.nn.functional.pad(pages, (0, 32768 // PAGE - pages.shape[1]))
    record = shapes.kv_heads * shapes.head_dim * (2 if shapes.head_dim == shapes.value_dim else 1)
    layers = 3 if count > 16 else min(max(_L2_BYTES // (sequences * length * record), 4), 20)
    q, rest = randn(len(rows), shapes.heads, shapes.head_dim), (shapes.head_dim**-0.5, count == 1)
    calls = [
        (q, rows, Paged(pool, page_table, 1), shapes.kv_heads, shapes.value_dim, *rest)
        for pool in randn(layers, pages.numel(), PAGE, record)
    ]
    return Case(f"{model}, {sequences} x {count} of {length}", calls, shapes)


def paged_attend() -> Iterator[Case]:
    return (attention_case(model, *batch) for model in MODELS for batch in BATCHES)


CASES = {make.__name__: make for make in (rms_norm, add_rms_norm, swiglu, sort_routes, mask_tokens, paged_attend)}


@functools.cache
def kernels(shapes: Shapes) -> list[dict[str, LibraryKernel]]:
    return [library.kernels(shapes, GPU) if library.installed else {} for library in LIBRARIES.values()]


def time_case(kernel: Callable[..., object], case: Case) -> float:
    calls = 3 if len(case.calls) == 3 else 20
    return graph_us(lambda i: kernel(*case.calls[i % len(case.calls)]), calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", nargs="*", help=f"some of {', '.join(CASES)}; by default all")
    ops, ours = parser.parse_args().op or CASES, PORTABLE
    print(f"{torch.cuda.get_device_name()}, microseconds")
    print(" " * 50 + "".join(f"{name:>12}" for name in ("ours", *LIBRARIES)))
    for op in ops:
        for case in CASES[op]():
            times = [f"{time_case(ours[op], case):.2f}"]
            for kernel in (provided.get(op) for provided in kernels(case.shapes)):
                times.append(
                    f"{time_case(kernel.run, case):.2f}" if kernel and kernel.supports(*case.calls[0]) else "-"
                )
            print(f"{op:14}{case.label:36}" + "".join(f"{time:>12}" for time in times), flush=True)


if __name__ == "__main__":
    main()
