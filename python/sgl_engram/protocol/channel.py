"""The two ends of the link between the front process and the scheduler.

The address is in Linux's abstract namespace, so it has no file and vanishes with the front however that ends. Such an
address has no permissions either, so the front checks its peer's user id, and a PAIR socket takes one peer only.
Queues are unbounded so that no send ever waits: the front bounds what is in flight.
"""

import asyncio
import contextlib
import math
import os
import secrets
from typing import Any, Protocol

import msgspec
import zmq
import zmq.asyncio

from sgl_engram.protocol.messages import Cancel, ToFront, ToScheduler

LAST_WORDS_MS = 2000  # how long a closing scheduler tries to deliver what it has sent
BURST, BURST_BYTES = 32, 1 << 18  # the front stops at either, so that a flood cannot keep it from its clients
# The scheduler stops at any of these in one step, each of which is about 20 ms of work.
STEP_MESSAGES, STEP_CANCELS, STEP_BYTES = 512, 2048, 8 << 20


def _is_readable(socket: zmq.Socket[Any]) -> bool:
    return socket.getsockopt(zmq.EVENTS) in (zmq.POLLIN, zmq.POLLIN | zmq.POLLOUT)


class Channel(Protocol):
    """What a scheduler hears the front through."""

    def receive(self, timeout: float) -> list[ToScheduler]: ...

    def send(self, message: ToFront) -> None: ...

    def wake(self) -> None:
        """From any thread: ends the wait of this `receive`, or of the next."""


class SchedulerChannel:
    """The scheduler's end. Use it from one thread, but for `wake`."""

    def __init__(self, address: str) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.set_hwm(0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, -1)  # whoever takes the address after the front is a stranger
        self._socket.connect(address)
        self._wakeup, self._poller = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), zmq.Poller()
        for source in (self._socket, self._wakeup):
            self._poller.register(source, zmq.POLLIN)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder: msgspec.msgpack.Decoder[ToScheduler] = msgspec.msgpack.Decoder(ToScheduler)

    def receive(self, timeout: float) -> list[ToScheduler]:
        """What is waiting, up to a step's worth. If nothing is, waits up to `timeout` seconds for something."""
        if timeout > 0 and self._wakeup in dict(self._poller.poll(math.ceil(timeout * 1000))):
            os.eventfd_read(self._wakeup)
        messages, work = list[ToScheduler](), 0.0
        while work < 1 and _is_readable(self._socket):
            messages.append(message := self._decoder.decode(data := self._socket.recv()))
            cancels = len(message.ids) if isinstance(message, Cancel) else 0
            work += 1 / STEP_MESSAGES + cancels / STEP_CANCELS + len(data) / STEP_BYTES
        return messages

    def send(self, message: ToFront) -> None:
        with contextlib.suppress(zmq.Again):  # the front is gone, and this process is about to follow it
            self._socket.send(self._encoder.encode(message), zmq.NOBLOCK)

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def close(self) -> None:
        self._context.destroy(linger=LAST_WORDS_MS)


class FrontChannel:
    """The front's end. Use it from one event loop, and send only after the scheduler has spoken."""

    def __init__(self) -> None:
        self.address = f"ipc://@sgl-engram-{secrets.token_hex(16)}"
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.PAIR)
        self._socket.set_hwm(0)
        self._socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        self._socket.bind(self.address)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder: msgspec.msgpack.Decoder[ToFront] = msgspec.msgpack.Decoder(ToFront)

    async def receive(self, timeout: float) -> list[ToFront]:
        """What is waiting, up to a burst. If nothing is, waits up to `timeout` seconds for something."""
        await self._socket.poll(math.ceil(timeout * 1000))
        messages, size = list[ToFront](), 0
        while len(messages) < BURST and size < BURST_BYTES and _is_readable(self._socket):
            messages.append(self._decoder.decode(data := await self._socket.recv()))
            size += len(data)
        return messages

    def send(self, message: ToScheduler) -> None:
        # The future is already done. It fails only if the scheduler is gone, which supervision reports.
        asyncio.ensure_future(self._socket.send(self._encoder.encode(message), zmq.NOBLOCK)).exception()

    def close(self) -> None:
        self._context.destroy(linger=0)
