"""Giving a machine's ranks one piece of memory, without a file name or /dev/shm."""

import contextlib
import logging
import os
import socket

from sgl_engram.distributed.groups import Parallel
from sgl_engram.distributed.local_sockets import connect_machine

logger = logging.getLogger(__name__)


def open_shared_memory(name: str, size: int, parallel: Parallel) -> int | None:
    """A descriptor for the caller to close. All ranks call this together, and all get None if any machine fails."""
    first, descriptor, failed = parallel.layout.machine.index == 0, -1, False
    with contextlib.ExitStack() as stack:
        if first:
            try:
                descriptor = os.memfd_create(f"sgl-engram-{name}")
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
            except OSError as error:
                failed = True
                logger.warning("Shared memory cannot be made: %s", error)
        if (sockets := connect_machine(parallel, failed)) is None:
            return None
        peers = list(map(stack.enter_context, sockets))
        if not first:
            return socket.recv_fds(peers[0], 1, 1)[1][0]
        for peer in peers:
            socket.send_fds(peer, [b"\0"], [descriptor])
        return os.dup(descriptor)
