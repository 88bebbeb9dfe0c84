"""Giving a machine's ranks one piece of memory, without a file name, /dev/shm or a common PID namespace."""

import contextlib
import logging
import os
import secrets
import socket
import struct

from sgl_engram.distributed.groups import Parallel

logger = logging.getLogger(__name__)

_TIMEOUT_S = 60  # every rank has connected before any waits
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def open_shared_memory(size: int, parallel: Parallel) -> int | None:
    """A descriptor for the caller to close. All ranks call this together, and all get None if any machine fails."""
    ranks, descriptor, address, failed = parallel.layout.machine, -1, b"", False
    with contextlib.ExitStack() as stack:
        if ranks.index == 0:
            try:
                descriptor = os.memfd_create("sgl-engram")
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                if ranks.count > 1:
                    sock = stack.enter_context(_unix_socket())
                    sock.bind(f"\0sgl-engram-{secrets.token_hex(16)}")  # abstract, so it ends with the socket
                    sock.listen(ranks.count)
                    address = sock.getsockname()
            except OSError as error:
                failed = True
                logger.warning("Shared memory cannot be made: %s", error)
        address = parallel.machine.broadcast(address)
        if ranks.index and address:
            try:
                sock = stack.enter_context(_unix_socket())
                sock.connect(address)
            except OSError as error:
                failed = True
                logger.warning("This machine's first rank cannot be reached over a Unix socket: %s", error)
        if any(flag for (flag,) in parallel.host.all_gather_integers([failed])):
            return None
        if ranks.index:
            return socket.recv_fds(sock, 1, 1)[1][0]
        for _ in range(1, ranks.count):
            with _accept_own_user(sock) as peer:
                socket.send_fds(peer, [b"\0"], [descriptor])
        return os.dup(descriptor)


def _unix_socket() -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(_TIMEOUT_S)
    return sock


def _accept_own_user(listener: socket.socket) -> socket.socket:
    """An abstract address has no permissions, and whoever holds the descriptor can write to the memory."""
    while True:
        peer, _ = listener.accept()
        if (
            _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]
            == os.geteuid()
        ):
            return peer
        peer.close()
