"""The all-gather of a few bytes that the ranks' hosts make in every step."""

import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec

from sgl_engram.configs.ranks import Share
from sgl_engram.distributed.groups import HostGroup, Parallel, raise_lost_rank
from sgl_engram.distributed.local_sockets import connect_machine
from sgl_engram.distributed.semaphores import SEMAPHORE_BYTES, Semaphore
from sgl_engram.distributed.shared_memory import open_shared_memory

Exchange = Callable[[bytes], list[bytes]]  # a rank's data -> that of each rank

_MIN_INLINE_BYTES, _MAX_INLINE_BYTES = 4 << 10, 256 << 10
_SLOT_BYTES, _LENGTH = 256 << 10, struct.Struct("Q")
_SPIN_SECONDS = 3e-4  # ranks arrive this close together, and waking a process can take as long
_CHECK_SECONDS = 0.1  # between looks at whether the other ranks still live
_GATHERED = msgspec.msgpack.Decoder(list[bytes])


def open_exchange(parallel: Parallel, timeout: float) -> Exchange:
    """All ranks call this together."""
    layout = parallel.layout
    sockets = connect_machine(parallel) if 1 < layout.machine.count == layout.tp_size else None
    size = MemoryExchange.size(layout.tp_size)
    if not sockets or (descriptor := open_shared_memory("steps", size, parallel)) is None:
        return GlooExchange(parallel.host)
    memory = mmap.mmap(descriptor, size)
    os.close(descriptor)
    return MemoryExchange(memory, layout.world, SocketExchange(sockets, layout.rank == 0, timeout))


class SocketExchange:
    """Through rank 0, in two hops."""

    def __init__(self, sockets: Sequence[socket.socket], first: bool, timeout: float) -> None:
        for sock in sockets:
            sock.setblocking(True)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(int(timeout * 1e6), 10**6)))
        self._peers, self._first, self.timeout = [Connection(sock.detach()) for sock in sockets], first, timeout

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
            _raise_lost(self.timeout if isinstance(error, BlockingIOError) else None)
        return gathered

    def any_closed(self) -> bool:
        poller = select.poll()
        for peer in self._peers:
            poller.register(peer, select.POLLRDHUP)
        return bool(poller.poll(0))


class MemoryExchange:
    """Each rank writes a slot and posts to the others, so ranks that keep pace make no system call.

    A rank can be one round ahead of another, so rounds take turns between two sets of slots and semaphores.
    `sockets` carry a round whose data outgrows a slot, and show when a rank has died.
    """

    def __init__(self, memory: mmap.mmap, rank: Share, sockets: SocketExchange) -> None:
        self._memory, self._rank, self._sockets, self._turn = memory, rank, sockets, 0
        starts = range(0, self.size(rank.count), SEMAPHORE_BYTES + _SLOT_BYTES)
        self._semaphores = [[Semaphore(memory, start) for start in starts[turn::2]] for turn in (0, 1)]
        self._slots = [[start + SEMAPHORE_BYTES for start in starts[turn::2]] for turn in (0, 1)]
        for semaphores in self._semaphores:
            semaphores[rank.index].create()
        sockets(b"")  # so that nobody posts to one that is not there yet

    @staticmethod
    def size(ranks: int) -> int:
        return 2 * ranks * (SEMAPHORE_BYTES + _SLOT_BYTES)

    def __call__(self, data: bytes) -> list[bytes]:
        self._turn ^= 1
        memory, semaphores, slots = self._memory, self._semaphores[self._turn], self._slots[self._turn]
        room, own = _SLOT_BYTES - _LENGTH.size, slots[self._rank.index]
        written = _LENGTH.pack(len(data)) + (data if len(data) <= room else b"")
        memory[own : own + len(written)] = written
        for semaphore in semaphores:
            semaphore.post()
        for _ in semaphores:
            self._take(semaphores[self._rank.index])
        lengths = [_LENGTH.unpack_from(memory, slot)[0] for slot in slots]
        if max(lengths) > room:
            return self._sockets(data)
        return [memory[slot + _LENGTH.size : slot + _LENGTH.size + length] for slot, length in zip(slots, lengths)]

    def _take(self, semaphore: Semaphore) -> None:
        deadline, spin = time.monotonic() + self._sockets.timeout, _SPIN_SECONDS
        while not semaphore.take(spin, _CHECK_SECONDS):
            if self._sockets.any_closed():
                _raise_lost(None)
            if time.monotonic() > deadline:
                _raise_lost(self._sockets.timeout)
            spin = 0


def _raise_lost(timeout: float | None) -> NoReturn:
    raise_lost_rank("its socket closed" if timeout is None else f"no answer in {timeout:g} s")


class GlooExchange:
    """Data that outgrows its place, as a long prompt does, takes one broadcast more. The place follows the outputs."""

    def __init__(self, host: HostGroup) -> None:
        self._host, self._inline = host, _MIN_INLINE_BYTES

    def __call__(self, data: bytes) -> list[bytes]:
        gathered = self._host.all_gather(data, self._inline)
        wanted = max(2 * max(map(len, gathered[1:]), default=0), self._inline * 15 // 16)
        self._inline = min(max(wanted, _MIN_INLINE_BYTES), _MAX_INLINE_BYTES)
        return gathered
