"""One connection between the halves of a request: framing, authentication and deadlines."""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.frames import Frame

SILENCE_S = 5.0  # a peer that is quiet for this long is taken for dead
_BEAT_S = _LINGER_S = 1.0
_LENGTH_BYTES, _REASON_LENGTH = 4, 2048
_STRANGER_BYTES, _PEER_BYTES = 1 << 14, 1 << 28  # the largest frame before and after authentication

F = TypeVar("F", bound=Frame)


class HandoffError(Exception):
    """Its message and status are meant for the client."""

    def __init__(self, message: str, status: frames.Status = 502) -> None:
        super().__init__(message)
        self.status: frames.Status = status

    @classmethod
    def from_ending(cls, cause: BaseException) -> "HandoffError":
        if isinstance(cause, HandoffError):
            return cause
        return cls("the request was aborted", None) if isinstance(cause, asyncio.CancelledError) else cls(repr(cause))


@contextlib.asynccontextmanager
async def deadline(seconds: float, complaint: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise HandoffError(f"{complaint} within {seconds:g} s", 504) from None


@dataclass(frozen=True)
class Timeouts:
    bootstrap: float  # until both halves of a request have come
    waiting: float  # from then until its state has arrived


class Credentials:
    def __init__(self, secret: str, identify: Callable[[str], dict[str, str]], version: str) -> None:
        """`identify` describes the model as it is now, given its weights' version."""
        self.secret, self._identify, self.identity = secret, identify, identify(version)

    def relabel(self, version: str) -> None:
        self.identity = self._identify(version)

    def proof(self, role: bytes, *nonces: bytes) -> bytes:
        return hmac.digest(self.secret.encode(), b"".join([role, *nonces]), "sha256")

    def check_identity(self, decode: dict[str, str]) -> None:
        for name, value in self.identity.items():
            if (theirs := decode.get(name)) != value:
                raise HandoffError(f"the servers differ in {name}: prefill has {value!r} and decode {theirs!r}")


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._loop = sock, asyncio.get_running_loop()
        self._writing = asyncio.Lock()
        self._torn = False  # whether a frame was left half written
        self._limit = _STRANGER_BYTES

    @classmethod
    async def connect(cls, host: str, port: int) -> "Connection":
        """Only a name's lookup holds a thread, so an unreachable host delays no request for another."""
        loop, failure = asyncio.get_running_loop(), None
        async with deadline(SILENCE_S, f"the prefill server at {host}:{port} did not answer"):
            try:
                addresses = await _resolve(host, port)
            except (OSError, UnicodeError) as error:
                addresses, failure = [], error
            for family, *_, address in addresses:
                try:
                    with socket.socket(family) as sock:
                        sock.setblocking(False)
                        await loop.sock_connect(sock, address)
                        return cls(socket.socket(fileno=sock.detach()))
                except OSError as error:
                    failure = error
        raise HandoffError(f"the prefill server at {host}:{port} cannot be reached: {failure}")

    async def send(self, frame: Frame, payload: memoryview | bytes = b"") -> None:
        """Waits for as long as the peer does not read, so someone must be receiving meanwhile."""
        async with self._writing:
            if self._torn:
                raise HandoffError("a frame to the other server was cut short")
            self._torn = True
            try:
                for part in filter(len, (_encode(frame), payload)):
                    await self._loop.sock_sendall(self._socket, part)
            except OSError:
                raise HandoffError("the other server hung up") from None
            self._torn = False

    async def receive(self) -> Frame:
        while True:
            length = int.from_bytes(await self._read(_LENGTH_BYTES), "little")
            if length > self._limit:
                raise HandoffError(f"the other server sent a frame of {length} bytes")
            try:
                frame: Frame = _DECODER.decode(await self._read(length))
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                raise HandoffError(f"the other server sent a bad frame: {error}") from None
            if isinstance(frame, frames.Refusal):
                raise HandoffError(f"the other server says: {frame.message}", frame.status)
            if not isinstance(frame, frames.Ping) or self._limit == _STRANGER_BYTES:
                return frame

    async def expect(self, kind: type[F]) -> F:
        frame = await self.receive()
        if not isinstance(frame, kind):
            raise HandoffError(f"the other server sent {type(frame).__name__} in place of {kind.__name__}")
        return frame

    async def read_into(self, view: memoryview) -> None:
        while view:
            try:
                async with asyncio.timeout(SILENCE_S):
                    count = await self._loop.sock_recv_into(self._socket, view)
            except TimeoutError:
                raise HandoffError(f"the other server was silent for {SILENCE_S:g} s", 504) from None
            except OSError:
                count = 0
            if not count:
                raise HandoffError("the other server hung up")
            view = view[count:]

    async def welcome(self, own: Credentials) -> frames.Hello:
        """The prefill side's handshake."""
        nonce = secrets.token_bytes(16)
        await self.send(frames.Challenge(frames.VERSION, nonce))
        async with deadline(SILENCE_S, "no greeting came"):
            hello = await self.expect(frames.Hello)
        self._authenticate(hello.proof, own.proof(b"decode", nonce, hello.nonce))
        await self.send(frames.Welcome(own.proof(b"prefill", nonce, hello.nonce)))
        return hello

    async def greet(
        self, own: Credentials, room: tuple[int, int], digests: dict[str, bytes], wanted: list[str]
    ) -> None:
        """The decode side's handshake."""
        challenge, nonce = await self.expect(frames.Challenge), secrets.token_bytes(16)
        if challenge.version != frames.VERSION:
            raise HandoffError(f"prefill speaks hand-off version {challenge.version} and decode {frames.VERSION}")
        await self.send(
            frames.Hello(nonce, own.proof(b"decode", challenge.nonce, nonce), own.identity, room, digests, wanted)
        )
        self._authenticate((await self.expect(frames.Welcome)).proof, own.proof(b"prefill", challenge.nonce, nonce))

    @contextlib.asynccontextmanager
    async def beating(self) -> AsyncIterator[None]:
        async def beat() -> None:
            with contextlib.suppress(HandoffError):  # whoever is receiving will say why
                while True:
                    await asyncio.sleep(_BEAT_S)
                    await self.send(frames.Ping())

        task = asyncio.create_task(beat())
        try:
            yield
        finally:
            task.cancel()

    def close(self, reason: HandoffError | None = None) -> None:
        """Tells the peer the reason, if that takes no waiting."""
        self._loop.remove_writer(self._socket.fileno())
        with contextlib.suppress(OSError):
            if reason and not self._torn:
                self._socket.send(_encode(frames.Refusal(str(reason)[:_REASON_LENGTH], reason.status)))
            self._socket.shutdown(socket.SHUT_WR)
        # Closing with bytes unread would reset the connection, and the peer would lose the reason.
        self._loop.add_reader(self._socket.fileno(), self._discard)
        self._loop.call_later(_LINGER_S, self._release)

    def _discard(self) -> None:
        with contextlib.suppress(OSError):
            if self._socket.recv(1 << 16):
                return
        self._release()

    def _release(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _authenticate(self, proof: bytes, expected: bytes) -> None:
        if not hmac.compare_digest(proof, expected):
            raise HandoffError("the servers differ in --disaggregation-secret")
        self._limit = _PEER_BYTES

    async def _read(self, count: int) -> bytearray:
        buffer = bytearray(count)
        await self.read_into(memoryview(buffer))
        return buffer


_DECODER: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


async def _resolve(host: str, port: int) -> Sequence[tuple[Any, ...]]:
    with contextlib.suppress(socket.gaierror):
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)


def _encode(frame: Frame) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return len(body).to_bytes(_LENGTH_BYTES, "little") + body
