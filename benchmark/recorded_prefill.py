"""A prefill server that needs no device: it relays one hand-off from a real one, and repeats it to every caller."""

import contextlib
import socket
import threading
from typing import BinaryIO

import msgspec

from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.connection import Credentials


class RecordedPrefill:
    """For peers without a secret. Its threads spend their time in system calls, and so disturb no clock here."""

    def __init__(self, host: str, real_port: int) -> None:
        self._real, self._listener = (host, real_port), socket.create_server((host, 0))
        self.port: int = self._listener.getsockname()[1]
        self._tape = bytearray()  # all that follows `Met`
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def size(self) -> int:
        return len(self._tape)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # once closed
            self._record(self._listener.accept()[0])
            while True:
                threading.Thread(target=self._replay, args=self._listener.accept()[:1], daemon=True).start()

    def _record(self, decode: socket.socket) -> None:
        with decode, socket.create_connection(self._real) as prefill, prefill.makefile("rb") as heard:
            threading.Thread(target=_pipe, args=(decode, prefill), daemon=True).start()
            while not isinstance(frame := _read(heard), frames.Matched):
                _write(decode, frame)
            _write(decode, frame)
            while chunk := heard.read1(1 << 20):
                self._tape += chunk
                decode.sendall(chunk)

    def _replay(self, decode: socket.socket) -> None:
        decode.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with decode, decode.makefile("rb") as heard:
            _write(decode, frames.Challenge(frames.VERSION, b""))
            hello = _read(heard)
            assert isinstance(hello, frames.Hello)
            _write(decode, frames.Welcome(Credentials("", lambda _: {}, "").proof(b"prefill", hello.nonce)))
            _write(decode, frames.Matched())
            while not isinstance(_read(heard), frames.Start):
                pass
            decode.sendall(self._tape)
            heard.read()


def _read(stream: BinaryIO) -> frames.Frame:
    frame: frames.Frame = msgspec.msgpack.decode(
        stream.read(int.from_bytes(stream.read(4), "little")), type=frames.Frame
    )
    return frame


def _write(connection: socket.socket, frame: frames.Frame) -> None:
    body = msgspec.msgpack.encode(frame)
    connection.sendall(len(body).to_bytes(4, "little") + body)


def _pipe(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            target.sendall(chunk)
