"""Noticing a rank that lives but makes no progress.

It is judged from the front process, so it does not matter whether the rank holds the GIL or has been stopped.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from sgl_engram.entrypoints.rank_processes import SchedulerProcess
from sgl_engram.protocol.messages import HEARTBEAT_SECONDS

logger = logging.getLogger(__name__)

_SLACK_SECONDS = 3 * HEARTBEAT_SECONDS  # a healthy rank can be this quiet on top of its longest step


@contextlib.contextmanager
def watchdog(processes: list[SchedulerProcess], timeout: float) -> Iterator[asyncio.Task[str]]:
    """Yields a task that ends, with the reason, once a rank is stuck. Someone else must be reading each process.

    The stacks are logged on leaving. By then the server has failed for good, though that wakes a stopped rank.
    """
    stuck = asyncio.create_task(_until_stuck(processes, timeout))
    try:
        yield stuck
    finally:
        if not stuck.cancel():
            for process in processes:  # the others wait for a stuck rank, so only the stacks tell which one it is
                logger.error("The stack of rank %d:", process.rank)
                process.dump_stack()  # blocking, so that an engine's shutdown cannot cut it short


async def _until_stuck(processes: list[SchedulerProcess], timeout: float) -> str:
    while not 0 < timeout < max(process.silence for process in processes) - _SLACK_SECONDS:
        await asyncio.sleep(HEARTBEAT_SECONDS)
    reason = f"The scheduler has made no progress for {timeout:g} s, which is the --watchdog-timeout."
    logger.error("%s", reason)
    return reason
