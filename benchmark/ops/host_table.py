"""Engram's gather from a table of 64 GiB in host memory, where address translation takes most of the time."""

import os
import sys
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmark.comparison import Timing, compare
from benchmark.inputs import integers
from benchmark.peers import sglang
from benchmark.timing import PCIE_BYTES_PER_US, Call
from sgl_engram.layers.engram.tables.pages import HUGE_PAGE, Pages
from sgl_engram.model_executor.available_memory import host_memory
from sgl_kernel_ext.formats import Q8
from sgl_kernel_ext.host.driver import pin
from sgl_kernel_ext.host.staging import RowStager
from sgl_kernel_ext.ops import Ops

_GIB = 64
_COLUMNS, _DIM = 24, 256
_RECORD = Q8.record_bytes(_DIM)
_ROWS = (_GIB << 30) // _RECORD


def _table() -> tuple[NDArray[np.uint8], Tensor]:
    """Records [rows, record], as the host sees them and as the GPU does. Every byte can be a code or a scale."""
    pages = Pages(_GIB << 30)
    pages.claim_huge_pages()
    visible = pin(pages.memory)
    visible.view(torch.int64).view(-1, HUGE_PAGE // 8).copy_(
        (100 + integers(27, HUGE_PAGE, dtype=torch.uint8)).view(torch.int64)
    )
    torch.cuda.synchronize()
    return pages.memory[: _ROWS * _RECORD].reshape(_ROWS, -1), visible[: _ROWS * _RECORD].view(_ROWS, -1)


def _gather(ops: Ops, records: Tensor, table_rows: Tensor) -> Tensor:
    return ops.engram_gather(records[:, :_DIM], records[:, _DIM:], table_rows, torch.bfloat16)


def _staged(ops: Ops, records: NDArray[np.uint8], wanted: Tensor) -> Call:
    """Host threads collect the rows, as they do for a prompt in the server."""
    stager = RowStager([[records]], len(os.sched_getaffinity(0)), polling=False)
    in_order = torch.arange(wanted[0].numel(), device=wanted.device).view(wanted[0].shape)
    return lambda i: _gather(ops, stager.start(wanted[i].flatten())(), in_order)


def _time(ops: Ops, records: NDArray[np.uint8], visible: Tensor, count: int) -> Timing:
    decoding = count <= 64
    wanted = integers(_ROWS, 40 if decoding else 2, count, _COLUMNS)
    codes, scales = (half.view(_ROWS, -1) for half in visible.flatten().tensor_split([_ROWS * _DIM]))
    return compare(
        f"engram_gather, {_GIB} GiB on the host",
        count,
        count * _COLUMNS * _RECORD / PCIE_BYTES_PER_US,
        (lambda i: _gather(ops, visible, wanted[i])) if decoding else _staged(ops, records, wanted),
        sglang.host_gather(codes, scales, wanted),
        sglang.sorted_host_gather(codes, scales, wanted),
        calls=len(wanted),
        refresh=lambda: wanted.random_(_ROWS),
    )


def measure(ops: Ops) -> Iterator[Timing]:
    if host_memory()[0] < (_GIB + 8) << 30:
        print(f"The host table is left out, since it needs {_GIB + 8} GiB of free memory.", file=sys.stderr)
        return
    records, visible = _table()
    for count in (1, 8, 64, 8192):
        yield _time(ops, records, visible, count)
