"""The decode server reads each piece out of the prefill server's memory, by RDMA where there is any."""

import asyncio
import contextlib
import functools
import secrets
import time
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import torch
from nixl_cu12._api import nixl_agent, nixl_agent_config
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.connection import SILENCE_S, Connection, HandoffError, deadline
from sgl_engram.disaggregation.transport import bytes_of

BUFFER_BYTES, BUFFERS_IN_USE = 4 << 20, 8
_UNCLAIMED_S = 60.0  # by then a reader has long given up, and will drop whatever it may still get
_BLINK_S, _EAGER_S, _NAP_S, _IDLE_S = 2e-5, 0.005, 0.001, 0.05


@dataclass
class _Buffer:
    """Registered once, since registering is slow."""

    memory: Tensor
    settled: Callable[[], bool] = lambda: True  # whether no read of it, or into it, can still be in flight


class NixlTransport:
    """NIXL's own progress thread would spin on a core, so transfers advance only while they are polled."""

    def __init__(self, device: torch.device) -> None:
        self.staging = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_use, self._notices = asyncio.Semaphore(BUFFERS_IN_USE), dict[bytes, bool]()
        self._resting: set[asyncio.Task[None]] = set()
        self._ordered: weakref.WeakSet[Connection] = weakref.WeakSet()
        try:
            self._agent = nixl_agent(secrets.token_hex(16), nixl_agent_config(enable_prog_thread=False))
            self._free = [self._register() for _ in range(BUFFERS_IN_USE)]
        except Exception as error:  # NIXL's errors have no common base
            raise StartupError(f"NIXL cannot start on {device}; check UCX_NET_DEVICES and UCX_TLS: {error}") from None

    async def send(self, connection: Connection, piece: frames.Piece, records: Tensor) -> None:
        await connection.send(piece)
        for part in bytes_of(records).split(BUFFER_BYTES):
            async with self._lease() as buffer:
                await self._copy(buffer, buffer.memory[: len(part)], part)
                ticket, gpu = secrets.token_bytes(16), buffer.memory.device.index
                self._notices[ticket] = False
                buffer.settled = functools.partial(self._was_read, ticket, time.monotonic() + _UNCLAIMED_S)
                await connection.send(
                    frames.RemoteBuffer(self._agent.get_agent_metadata(), buffer.memory.data_ptr(), gpu, ticket)
                )
                async with deadline(2 * SILENCE_S, "the decode server did not read the state"):
                    await _until(buffer.settled)

    async def receive(self, connection: Connection, records: Tensor) -> None:
        if self._stream and connection not in self._ordered:
            self._ordered.add(connection)  # steps that are still queued may have had the staging memory before
            self._stream.wait_stream(torch.cuda.default_stream(self.staging))
        for part in bytes_of(records).split(BUFFER_BYTES):
            remote = await connection.expect(frames.RemoteBuffer)
            async with self._lease() as buffer:
                read = _Read(self._agent, remote, buffer.memory[: len(part)])
                buffer.settled = read.has_ended
                async with deadline(SILENCE_S, "NIXL did not bring the state"):
                    await _until(read.has_ended)
                if read.state != "DONE":
                    raise HandoffError(f"NIXL could not read the state: {read.state}")
                await self._copy(buffer, part, buffer.memory[: len(part)])

    @contextlib.asynccontextmanager
    async def _lease(self) -> AsyncIterator[_Buffer]:
        """A buffer that a failed hand-off leaves unsettled rests until it is, and a new one stands in for it."""
        async with self._in_use:
            buffer = self._free.pop() if self._free else self._register()
            try:
                yield buffer
            finally:
                if buffer.settled():
                    self._free.append(buffer)
                else:
                    self._resting.add(task := asyncio.create_task(self._rest(buffer)))
                    task.add_done_callback(self._resting.discard)

    async def _rest(self, buffer: _Buffer) -> None:
        while not buffer.settled():
            await asyncio.sleep(_IDLE_S)
        self._free.append(buffer)

    def _register(self) -> _Buffer:
        memory = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=self.staging)
        if self._stream:
            torch.cuda.default_stream(self.staging).synchronize()  # queued steps may have had this memory before
        self._agent.register_memory(memory)
        return _Buffer(memory)

    def _was_read(self, ticket: bytes, expiry: float) -> bool:
        for tickets in self._agent.get_new_notifs().values():
            self._notices.update({each: True for each in tickets if each in self._notices})
        if self._notices.get(ticket, True) or time.monotonic() > expiry:
            self._notices.pop(ticket, None)
        return ticket not in self._notices

    async def _copy(self, buffer: _Buffer, target: Tensor, source: Tensor) -> None:
        """To or from `buffer`. On a GPU it has a stream of its own, so that it waits for no step."""
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            target.copy_(source)
        if self._stream:
            for tensor in (target, source):
                tensor.record_stream(self._stream)
            buffer.settled = self._stream.record_event().query
            await _until(buffer.settled)


class _Read:
    def __init__(self, agent: Any, remote: frames.RemoteBuffer, target: Tensor) -> None:
        self._agent, self._handle = agent, None
        kind = "DRAM" if remote.gpu is None else "VRAM"
        try:
            source = agent.get_xfer_descs([(remote.address, len(target), remote.gpu or 0)], kind)
            peer = agent.add_remote_agent(remote.agent)
            self._handle = agent.initialize_xfer("READ", agent.get_xfer_descs(target), source, peer, remote.ticket)
            self.state: str = agent.transfer(self._handle)
        except Exception as error:
            self.state = str(error)

    def has_ended(self) -> bool:
        if self.state == "PROC":
            try:
                self.state = self._agent.check_xfer_state(self._handle)
            except Exception as error:
                self.state = str(error)
        return self.state != "PROC"


async def _until(condition: Callable[[], bool]) -> None:
    began = time.monotonic()
    while not condition():
        time.sleep(_BLINK_S)  # the loop has no timer this short, and spinning would take the core and the GIL
        await asyncio.sleep(0 if time.monotonic() - began < _EAGER_S else _NAP_S)
