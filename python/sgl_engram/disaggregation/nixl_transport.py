"""The decode server reads each chunk out of the prefill server's memory, by RDMA where there is any."""

import asyncio
import contextlib
import functools
import itertools
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from nixl_cu12._api import nixl_agent, nixl_agent_config
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.connection import SILENCE_S, PeerConnection
from sgl_engram.disaggregation.errors import HandoffError

BUFFERS_IN_USE = 8
_UNCLAIMED_S = 60.0  # by then a reader has long given up, and will drop whatever it may still get
_EAGER_POLLS, _EAGER_POLL_S, _POLL_S, _IDLE_S = 64, 2e-5, 0.001, 0.05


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
        self._settling: set[asyncio.Task[None]] = set()
        try:
            self._agent = nixl_agent(secrets.token_hex(16), nixl_agent_config(enable_prog_thread=False))
            self._free = [self._register() for _ in range(BUFFERS_IN_USE)]
        except Exception as error:  # NIXL's errors have no common base
            raise StartupError(f"NIXL cannot start on {device}; check UCX_NET_DEVICES and UCX_TLS: {error}") from None

    async def send(self, connection: PeerConnection, chunk: frames.Chunk, data: Tensor) -> None:
        """Returns before the chunk has been read, so that several are under way."""
        buffer = await self._acquire()
        try:
            await self._copy(buffer, buffer.memory[: len(data)], data)
            ticket, memory = secrets.token_bytes(16), buffer.memory
            self._notices[ticket] = False
            buffer.settled = functools.partial(self._was_read, ticket, time.monotonic() + _UNCLAIMED_S)
            remote = frames.RemoteBuffer(
                self._agent.get_agent_metadata(), memory.data_ptr(), memory.device.index, ticket
            )
            connection.post(replace(chunk, remote=remote))
        finally:
            self._release(buffer)

    async def receive(self, _connection: PeerConnection, chunk: frames.Chunk, data: Tensor) -> None:
        if chunk.remote is None:
            raise HandoffError("the prefill server did not say where to read the state")
        buffer = await self._acquire()
        try:
            read = _Read(self._agent, chunk.remote, buffer.memory[: len(data)])
            buffer.settled = read.has_ended
            if not await _until(read.has_ended, SILENCE_S):
                raise HandoffError(
                    f"NIXL did not bring the state: the other server was silent for {SILENCE_S:g} s", 504
                )
            if read.state != "DONE":
                raise HandoffError(f"NIXL could not read the state: {read.state}")
            await self._copy(buffer, data, buffer.memory[: len(data)])
        finally:
            self._release(buffer)

    async def _acquire(self) -> _Buffer:
        await self._in_use.acquire()
        return self._free.pop() if self._free else self._register()

    def _release(self, buffer: _Buffer) -> None:
        self._settling.add(task := asyncio.create_task(self._settle(buffer)))
        task.add_done_callback(self._settling.discard)

    async def _settle(self, buffer: _Buffer) -> None:
        """A buffer that a lost peer leaves unsettled is set aside until it is, and a new one stands in for it."""
        await _until(buffer.settled, SILENCE_S)
        self._in_use.release()
        while not buffer.settled():
            await asyncio.sleep(_IDLE_S)
        self._free.append(buffer)

    def _register(self) -> _Buffer:
        memory = torch.empty(frames.CHUNK_BYTES, dtype=torch.uint8, device=self.staging)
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
            for tensor in (tensor for tensor in (target, source) if tensor.is_cuda):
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


async def _until(condition: Callable[[], bool], seconds: float = math.inf) -> bool:
    """Whether it came true in time. Polls are counted, so that a stall of this process is not held against a peer."""
    for poll in itertools.count(-_EAGER_POLLS):
        if condition():
            return True
        if poll * _POLL_S > seconds:
            break
        if poll < 0:
            time.sleep(_EAGER_POLL_S)  # the loop has no timer this short, and spinning would take the core and the GIL
        await asyncio.sleep(0 if poll < 0 else _POLL_S)
    return False
