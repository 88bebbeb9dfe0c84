"""Unix sockets from a machine's first rank to its others, without a file name or a common PID namespace."""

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
_INDEX = struct.Struct("I")


def connect_machine(parallel: Parallel, failed: bool = False) -> list[socket.socket] | None:
    """For the first rank, a socket to each other rank in order; for the others, one to the first. The caller closes.

    All ranks call this together, and all get None if any fails, or has `failed` already.
    """
    ranks, address = parallel.layout.machine, b""
    with contextlib.ExitStack() as stack:
        if ranks.index == 0 and ranks.count > 1:
            try:
                sock = stack.enter_context(_unix_socket())
                sock.bind(f"\0sgl-engram-{secrets.token_hex(16)}")  # abstract, so it ends with the socket
                sock.listen(ranks.count)
                address = sock.getsockname()
            except OSError as error:
                failed = True
                logger.warning("This machine's first rank cannot listen on a Unix socket: %s", error)
        address = parallel.machine.broadcast(address)
        if ranks.index and address:
            try:
                sock = stack.enter_context(_unix_socket())
                sock.connect(address)
                sock.sendall(_INDEX.pack(ranks.index))
            except OSError as error:
                failed = True
                logger.warning("This machine's first rank cannot be reached over a Unix socket: %s", error)
        if any(flag for (flag,) in parallel.host.all_gather_integers([failed])):
            return None
        if ranks.index:
            return [sock.dup()]
        peers = [_accept_own_user(sock) for _ in range(1, ranks.count)]
        return sorted(peers, key=lambda peer: _INDEX.unpack(peer.recv(_INDEX.size, socket.MSG_WAITALL)))


def _unix_socket() -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(_TIMEOUT_S)
    return sock


def _accept_own_user(listener: socket.socket) -> socket.socket:
    """An abstract address has no permissions."""
    while True:
        peer, _ = listener.accept()
        _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if user == os.geteuid():
            return peer
        peer.close()
