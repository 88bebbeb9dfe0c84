"""A prefill server that needs no device: it records one hand-off from a real one, and repeats it for every request."""

import contextlib
import socket
import threading

import msgspec
from msgspec.structs import replace

from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.connection import encode_frame, proof


class RecordedPrefill:
    """For one peer without a secret. Its thread spends its time in system calls, and so disturbs no clock here."""

    def __init__(self, host: str, real_port: int) -> None:
        self._real, self._listener = (host, real_port), socket.create_server((host, 0))
        self.port: int = self._listener.getsockname()[1]
        self._tape: list[tuple[frames.Begin | frames.Chunk | frames.Results, bytes]] = []
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def size(self) -> int:
        return sum(len(payload) for _, payload in self._tape)

    def close(self) -> None:
        self._listener.close()

    def _serve(self) -> None:
        with self._listener.accept()[0] as decode, contextlib.suppress(OSError, msgspec.DecodeError):  # once it leaves
            decode.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            decode.sendall(encode_frame(frames.Challenge(frames.VERSION, b"")))
            hello = _read(decode)
            assert isinstance(hello, frames.Hello)
            decode.sendall(encode_frame(frames.Welcome(proof("", b"prefill", hello.nonce))))
            while True:
                match frame := _read(decode):
                    case frames.Ping():
                        decode.sendall(encode_frame(frame))
                    case frames.Open():
                        if not self._tape:
                            self._record(hello, frame, decode)
                        decode.sendall(encode_frame(frames.Matched(frame.id)))
                    case frames.Start():
                        for taped, payload in self._tape:
                            decode.sendall(encode_frame(replace(taped, id=frame.id)))
                            decode.sendall(payload)

    def _record(self, hello: frames.Hello, opening: frames.Open, decode: socket.socket) -> None:
        with socket.create_connection(self._real) as prefill:
            while True:
                match frame := _read(prefill):
                    case frames.Challenge():
                        prefill.sendall(
                            encode_frame(replace(hello, proof=proof("", b"decode", frame.nonce, hello.nonce)))
                        )
                        prefill.sendall(encode_frame(opening))
                    case frames.Ping():
                        for each in (prefill, decode):
                            each.sendall(encode_frame(frame))
                    case frames.Matched():
                        prefill.sendall(encode_frame(frames.Start(frame.id)))
                    case frames.Begin() | frames.Results():
                        self._tape.append((frame, b""))
                    case frames.Chunk():
                        self._tape.append((frame, prefill.recv(frame.size, socket.MSG_WAITALL)))
                if isinstance(frame, frames.Results) and frame.output.finish:
                    prefill.sendall(encode_frame(frames.Done(frame.id)))
                    prefill.shutdown(socket.SHUT_WR)
                    while prefill.recv(1 << 16):
                        pass
                    return


def _read(peer: socket.socket) -> frames.Frame:
    size = int.from_bytes(peer.recv(4, socket.MSG_WAITALL), "little")
    frame: frames.Frame = msgspec.msgpack.decode(peer.recv(size, socket.MSG_WAITALL), type=frames.Frame)
    return frame
