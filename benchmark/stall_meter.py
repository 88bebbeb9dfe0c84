"""The longest stretch of CPU time for which a server's process has served no stream, in a file that others can read.

`python -m benchmark.stall_meter [the flags of serve]` is a server whose front keeps one.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

import numpy as np

from sgl_engram import launch_server
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.http.server import serve

FOLDER_VARIABLE = "STALL_METER_FOLDER"


class StallMeter:
    def __init__(self, folder: str, name: str) -> None:
        path = Path(folder, name)
        self._figures = np.memmap(path, np.float64, "r+" if path.exists() else "w+", shape=2).view(np.ndarray)

    def note(self, seconds: float) -> None:
        self._figures[:] = max(self._figures[0], seconds), self._figures[1] + seconds

    def take(self) -> tuple[float, float]:
        """The longest stretch and the sum of all, in milliseconds, since the last call."""
        longest, total = (1e3 * self._figures).tolist()
        self._figures[:] = 0
        return longest, total


async def _serve_with_meter(args: ServerArgs) -> None:
    """Counts the CPU time of all threads between two turns of the loop, since any of them may hold the GIL."""
    meter, serving = StallMeter(os.environ[FOLDER_VARIABLE], "front"), asyncio.create_task(serve(args))
    while not serving.done():
        before = time.process_time()
        await asyncio.sleep(0.002)
        meter.note(time.process_time() - before)
    serving.result()


if __name__ == "__main__":
    # On one core, a thread without the GIL adds only the time for which it keeps the loop from running.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    launch_server.serve = _serve_with_meter  # type: ignore[attr-defined]
    launch_server.main(sys.argv[1:])
