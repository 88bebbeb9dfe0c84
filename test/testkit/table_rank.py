"""One of two ranks that load a table in every placement, and print what each cost.

python -m testkit.table_rank FOLDER ROWS RANK PORT [LISTENER]
"""

import json
import re
import sys
import types
from pathlib import Path

import torch

from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.initialize import init_distributed
from sgl_engram.layers.engram.tables.placement import load_table
from sgl_engram.layers.weights import Weights
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.streams import Streams
from testkit.tables import CONFIGS

CPU, OWN = torch.device("cpu"), Path("/proc/self")


def resident(file, field):
    return int(re.search(rf"^{field}:\s+(\d+) kB", (OWN / file).read_text(), re.MULTILINE)[1]) << 10


def measure(folder, rows, placement, parallel):
    """A page that both ranks map counts half towards the peak of each."""
    (OWN / "clear_refs").write_text("5")  # resets the peak
    before, files = resident("status", "VmRSS"), Checkpoint(folder, False)
    table = load_table(Weights(files, Ops(), CPU, torch.float32, parallel, placement, files), "t", rows, 256)
    ends = table.fetch(torch.tensor([[0], [rows - 1]]), types.SimpleNamespace(streams=Streams(), common_rows=2))()
    parallel.host.barrier()
    others = resident("status", "RssShmem") - resident("smaps_rollup", "Pss_Shmem")
    report = {
        "peak": resident("status", "VmHWM") - before - others,
        "ends": ends[:, 0].tolist(),
        "memory_files": re.findall(r"(\d+) +/memfd:sgl-engram", (OWN / "maps").read_text()),
    }
    parallel.host.barrier()
    return report


def main(folder, rows, *rendezvous):
    rank, port, *listener = map(int, rendezvous)
    parallel, _ = init_distributed(
        ServerArgs(tp_size=2, dist_timeout=300), Rendezvous(rank, "127.0.0.1", port, *listener), CPU
    )
    reports = {placement: measure(Path(folder), int(rows), placement, parallel) for placement in CONFIGS}
    print(json.dumps(reports | {"pid_namespace": str((OWN / "ns/pid").readlink())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
