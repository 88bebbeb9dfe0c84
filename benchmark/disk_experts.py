"""What a miss costs when its expert is only in the checkpoint, beside the disk's own rate.

python -m benchmark.disk_experts [--folder DIR] [--experts N] [--gpu-experts N] [--host-experts N]

It writes four layers at the published widths, with random weights, as real files. The page cache is emptied of them
before the start and before every step, as if the host had no memory to spare.
"""

import contextlib
import json
import mmap
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmark.record import parser, record
from testkit.cached_experts import cache_of, counts_of
from testkit.in_process import InProcess
from testkit.real_widths import write_real_files

_BLOCK, _READERS, _BLOCKS, _STEPS = 1 << 20, 16, 64, 12


def evict(file: Path) -> None:
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(file: Path) -> float:
    """Bytes a second of direct reads, 1 MB each and 16 at a time."""
    descriptor, blocks = os.open(file, os.O_RDONLY | os.O_DIRECT), file.stat().st_size // _BLOCK

    def read(_reader: int) -> None:
        buffer, first = mmap.mmap(-1, _BLOCK), random.randrange(blocks - _BLOCKS)
        for block in range(first, first + _BLOCKS):
            os.preadv(descriptor, [buffer], block * _BLOCK)

    began = time.perf_counter()
    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(read, range(_READERS)))
    os.close(descriptor)
    return _READERS * _BLOCKS * _BLOCK / (time.perf_counter() - began)


def decode(server: InProcess, file: Path) -> dict[str, float]:
    """Whole steps are charged to their disk misses, so the layers' own work and the host's misses count too."""
    server.submit([5], _STEPS + 3, temperature=1.0)
    server.step()
    before, seconds = counts_of(server), 0.0
    for _ in range(_STEPS):
        evict(file)
        began = time.perf_counter()
        server.step()
        torch.cuda.synchronize()
        seconds += time.perf_counter() - began
    read, size = counts_of(server).disk_bytes - before.disk_bytes, cache_of(server).placement.sizes.stored_bytes
    server.drain()
    return {"disk misses": read // size, "ms per disk miss": 1e3 * seconds * size / read, "GB/s": read / seconds / 1e9}


def main(quiet: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext) -> None:
    """`quiet` keeps other work off the machine."""
    arguments = parser(__doc__, "disk-experts")
    arguments.add_argument("--folder", help="on the disk to measure [the temporary folder]")
    arguments.add_argument("--experts", type=int, default=64, help="in each layer")
    arguments.add_argument("--gpu-experts", type=int, default=64)
    arguments.add_argument("--host-experts", type=int, default=32)
    options = arguments.parse_args()
    config = {"placement": "disk", "gpu_experts": options.gpu_experts, "host_experts": options.host_experts}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write_real_files(folder, options.experts)

        def start() -> InProcess:
            flags = {"language_only": True, "context_length": 4096, "chunked_prefill_size": 64}
            return InProcess(folder, expert_config=json.dumps(config), **flags)

        start().generate([5], 2)  # compiles the kernels
        evict(file := Path(folder) / "model.safetensors")
        with quiet():
            began, server = time.perf_counter(), start()
            figures = {"checkpoint, GB": file.stat().st_size / 1e9, "start-up, s": time.perf_counter() - began}
            figures |= decode(server, file) | {"the disk's own GB/s": disk_rate(file) / 1e9}
    record(options.output, {"experts": 4 * options.experts} | config | figures)


if __name__ == "__main__":
    main()
