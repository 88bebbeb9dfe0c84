"""The one connection between a decode server and a prefill server: framing, authentication and the heartbeat."""

import asyncio
import contextlib
import hmac
import itertools
import logging
import secrets
import socket
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.errors import HandoffError
from sgl_engram.disaggregation.frames import Frame

logger = logging.getLogger(__name__)

# Time is counted in ticks of this process's loop, so that its own stalls are not held against a peer.
TICK_S = 0.5
SILENCE_S = 5.0  # a peer that sends nothing for this long is taken for dead
_HANDSHAKE_S, _LINGER_S = 30.0, 1.0
_LENGTH_BYTES, _BUFFER_BYTES = 4, 1 << 16
_STRANGER_BYTES, _PEER_BYTES = 1 << 14, 1 << 28  # the largest frame before and after authentication
_DECODER: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)

T = TypeVar("T")
F = TypeVar("F", bound=Frame)


class Mailbox(Generic[T]):
    """A queue from any thread to one task, which is woken once for each batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._items, self._filled, self._signalled = loop, deque[T](), asyncio.Event(), False

    def put(self, item: T) -> None:
        self._items.append(item)
        if not self._signalled:
            self._signalled = True
            self._loop.call_soon_threadsafe(self._filled.set)

    async def take(self) -> list[T]:
        await self._filled.wait()
        self._filled.clear()
        self._signalled = False
        return [self._items.popleft() for _ in range(len(self._items))]


class PeerConnection:
    """Any thread may `post`, even before there is a socket. All else belongs to the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, sock: socket.socket | None = None) -> None:
        self.ping = frames.Ping(paused=False)  # what the heartbeat says
        self._loop, self._outbox = loop, Mailbox[tuple[bytes | memoryview, ...]](loop)
        self._socket = _prepared(sock) if sock else None
        self._buffer, self._unread = memoryview(bytearray(_BUFFER_BYTES)), memoryview(b"")
        self._unsent, self._drained = 0, asyncio.Event()  # of the chunks' bytes
        self._authenticated, self._established = False, asyncio.Event()
        self._reading = self._writing = False
        self._silent_ticks = 0

    def post(self, frame: Frame) -> None:
        self._outbox.put((encode_frame(frame),))

    async def send_chunk(self, chunk: frames.Chunk, payload: memoryview) -> None:
        """Waits while another chunk's worth is unsent, so that no other frame queues behind much."""
        self._outbox.put((encode_frame(chunk), payload))
        self._unsent += len(payload)
        while self._unsent > frames.CHUNK_BYTES:
            self._drained.clear()
            await self._drained.wait()

    async def receive(self) -> Frame:
        length = int.from_bytes(await self._read(_LENGTH_BYTES), "little")
        if length > (_PEER_BYTES if self._authenticated else _STRANGER_BYTES):
            raise HandoffError(f"the other server sent a frame of {length} bytes")
        try:
            frame: Frame = _DECODER.decode(await self._read(length))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise HandoffError(f"the other server sent a bad frame: {error}") from None
        if isinstance(frame, frames.Close):
            raise HandoffError.from_peer(frame.message, frame.status)
        return frame

    async def read_into(self, view: memoryview) -> None:
        while view:
            if not self._unread and len(view) >= _BUFFER_BYTES:
                count = await self._recv_into(view)
            else:
                self._unread = self._unread or self._buffer[: await self._recv_into(self._buffer)]
                count = min(len(view), len(self._unread))
                view[:count], self._unread = self._unread[:count], self._unread[count:]
            view = view[count:]

    async def dial(self, host: str, port: int, secret: str, settings: dict[str, str], wanted: list[str]) -> None:
        """The decode side's handshake."""
        self._socket = await _connect(host, port)
        challenge, nonce = await self._expect(frames.Challenge), secrets.token_bytes(16)
        if challenge.version != frames.VERSION:
            raise HandoffError(f"prefill speaks hand-off version {challenge.version} and decode {frames.VERSION}")
        await self._send(
            encode_frame(frames.Hello(nonce, proof(secret, b"decode", challenge.nonce, nonce), settings, wanted))
        )
        welcome = await self._expect(frames.Welcome)
        self._authenticate(welcome.proof, proof(secret, b"prefill", challenge.nonce, nonce))
        self._established.set()

    async def accept(self, secret: str) -> frames.Hello:
        """The prefill side's handshake."""
        nonce = secrets.token_bytes(16)
        await self._send(encode_frame(frames.Challenge(frames.VERSION, nonce)))
        hello = await self._expect(frames.Hello)
        self._authenticate(hello.proof, proof(secret, b"decode", nonce, hello.nonce))
        await self._send(encode_frame(frames.Welcome(proof(secret, b"prefill", nonce, hello.nonce))))
        self._established.set()
        return hello

    async def run(self, *tasks: Coroutine[None, None, None]) -> HandoffError:
        """Runs `tasks`, which start with the handshake, until one fails. Then it closes, and returns the cause."""
        running = [asyncio.create_task(task) for task in (*tasks, self._write_posted(), self._watch())]
        await asyncio.wait(running, return_when=asyncio.FIRST_EXCEPTION)
        for task in running:
            task.cancel()
        outcomes = await asyncio.gather(*running, return_exceptions=True)
        error = next(outcome for outcome in outcomes if isinstance(outcome, Exception))
        if not isinstance(error, HandoffError):
            logger.error("A hand-off connection failed.", exc_info=error)
            error = HandoffError(repr(error), 500)
        self._close(error)
        return error

    async def _write_posted(self) -> NoReturn:
        await self._established.wait()
        while True:
            parts = [part for parts in await self._outbox.take() for part in parts]
            for is_large, group in itertools.groupby(parts, lambda part: len(part) >= _BUFFER_BYTES):
                for data in group if is_large else [b"".join(group)]:
                    await self._send(data)
            self._unsent -= sum(len(part) for part in parts if isinstance(part, memoryview))
            self._drained.set()

    async def _watch(self) -> NoReturn:
        for tick in itertools.count(1):
            await asyncio.sleep(TICK_S)
            self._silent_ticks += self._reading
            if self._silent_ticks * TICK_S > SILENCE_S:
                raise HandoffError(f"the other server was silent for {SILENCE_S:g} s", 504)
            if self._authenticated:
                self.post(self.ping)
            elif tick * TICK_S > _HANDSHAKE_S:
                break
        raise HandoffError(f"the handshake did not end within {_HANDSHAKE_S:g} s", 504)

    async def _expect(self, kind: type[F]) -> F:
        if not isinstance(frame := await self.receive(), kind):
            raise HandoffError(f"the other server sent {type(frame).__name__} in place of {kind.__name__}")
        return frame

    def _authenticate(self, given: bytes, expected: bytes) -> None:
        if not hmac.compare_digest(given, expected):
            raise HandoffError("the servers differ in --disaggregation-secret")
        self._authenticated = True

    async def _send(self, data: bytes | memoryview) -> None:
        assert self._socket
        self._writing = True
        with contextlib.suppress(OSError):  # the reader will find out, and perhaps be told why
            await self._loop.sock_sendall(self._socket, data)
        self._writing = False

    async def _read(self, count: int) -> bytearray:
        await self.read_into(memoryview(data := bytearray(count)))
        return data

    async def _recv_into(self, view: memoryview) -> int:
        assert self._socket
        await asyncio.sleep(0)  # a socket that always has data would keep the heartbeat from its turn
        self._reading, count = True, 0
        with contextlib.suppress(OSError):
            count = await self._loop.sock_recv_into(self._socket, view)
        if not count:
            raise HandoffError("the other server hung up")
        self._reading, self._silent_ticks = False, 0
        return count

    def _close(self, reason: HandoffError) -> None:
        """Tells the peer the reason, if that takes no waiting."""
        if self._socket:
            with contextlib.suppress(OSError):
                if not (self._writing or self._unsent):
                    self._socket.send(encode_frame(frames.Close(str(reason), reason.status)))
                self._socket.shutdown(socket.SHUT_WR)
            # Closing with bytes unread resets the connection, and the peer could lose the reason.
            self._loop.call_later(_LINGER_S, self._socket.close)


def proof(secret: str, role: bytes, *nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), b"".join([role, *nonces]), "sha256")


def encode_frame(frame: Frame) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return len(body).to_bytes(_LENGTH_BYTES, "little") + body


def _prepared(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


async def _connect(host: str, port: int) -> socket.socket:
    loop, failure = asyncio.get_running_loop(), None
    try:
        addresses: Sequence[tuple[Any, ...]] = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        addresses, failure = [], error
    for family, *_, address in addresses:
        try:
            with socket.socket(family) as sock:
                await asyncio.wait_for(loop.sock_connect(_prepared(sock), address), SILENCE_S)
                return _prepared(socket.socket(fileno=sock.detach()))
        except OSError as error:
            failure = error
    raise HandoffError(f"the prefill server at {host}:{port} cannot be reached: {str(failure) or 'no answer'}")
