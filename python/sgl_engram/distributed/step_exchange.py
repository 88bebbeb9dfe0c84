"""The all-gather of a few bytes that the ranks' hosts make in every step."""

import socket
import struct
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import msgspec

from sgl_engram.configs.errors import StartupError
from sgl_engram.distributed.groups import HostGroup, Parallel
from sgl_engram.distributed.local_sockets import connect_machine

Exchange = Callable[[bytes], list[bytes]]  # a rank's data -> that of each rank

_MIN_INLINE_BYTES, _MAX_INLINE_BYTES = 4 << 10, 256 << 10
_GATHERED = msgspec.msgpack.Decoder(list[bytes])


def open_exchange(parallel: Parallel, timeout: float) -> Exchange:
    """All ranks call this together."""
    layout = parallel.layout
    sockets = connect_machine(parallel) if 1 < layout.machine.count == layout.tp_size else None
    return SocketExchange(sockets, layout.rank == 0, timeout) if sockets else GlooExchange(parallel.host)


class SocketExchange:
    """Through rank 0, in two hops. Gloo's ring takes a hop for each rank, and each of those wakes two threads."""

    def __init__(self, sockets: Sequence[socket.socket], first: bool, timeout: float) -> None:
        for sock in sockets:
            sock.setblocking(True)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(int(timeout * 1e6), 10**6)))
        self._peers, self._first, self._timeout = [Connection(sock.detach()) for sock in sockets], first, timeout

    def __call__(self, data: bytes) -> list[bytes]:
        try:
            if not self._first:
                self._peers[0].send_bytes(data)
                return _GATHERED.decode(self._peers[0].recv_bytes())
            gathered = [data, *(peer.recv_bytes() for peer in self._peers)]
            packed = msgspec.msgpack.encode(gathered)
            for peer in self._peers:
                peer.send_bytes(packed)
        except (EOFError, OSError) as error:
            cause = f"no answer in {self._timeout:g} s" if isinstance(error, BlockingIOError) else "its socket closed"
            raise StartupError(f"Another rank has stopped or cannot be reached ({cause}).") from None
        return gathered


class GlooExchange:
    """Data that outgrows its place, as a long prompt does, takes one broadcast more. The place follows the outputs."""

    def __init__(self, host: HostGroup) -> None:
        self._host, self._inline = host, _MIN_INLINE_BYTES

    def __call__(self, data: bytes) -> list[bytes]:
        gathered = self._host.all_gather(data, self._inline)
        wanted = max(2 * max(map(len, gathered[1:]), default=0), self._inline * 15 // 16)
        self._inline = min(max(wanted, _MIN_INLINE_BYTES), _MAX_INLINE_BYTES)
        return gathered
