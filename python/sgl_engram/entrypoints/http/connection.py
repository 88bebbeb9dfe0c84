"""One HTTP connection, with guards that apply before any key is checked.

uvicorn has no public setting for a timeout on a half-sent request, for evicting idle connections at the limit on open
files, or for keeping the body of a request that offers an upgrade. So this extends its private protocol class, and
pyproject.toml pins uvicorn's minor version. Run test_connection.py before moving the pin.
"""

import asyncio
import resource
from collections import OrderedDict
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sgl_engram.entrypoints.http import access_log

MAX_HEAD_BYTES = 2**20
SPARE_FILES = 128  # for images, imports, and the next connections


class Connection(HttpToolsProtocol):
    """Closed after the keep-alive timeout of silence, or sooner if the server runs out of file descriptors."""

    _idle: ClassVar[OrderedDict["Connection", None]] = OrderedDict()  # waiting for the client, oldest first
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if self._idle and len(self.connections) > max(files - SPARE_FILES, files // 2):
            self._idle.popitem(last=False)[0].transport.close()
        self._restart_timeout()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timeout()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        while data:
            data = self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")
        self._restart_timeout()

    def on_headers_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self._offers_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_timeout()

    def send_400_response(self, msg: str) -> None:
        access_log.logger.warning("A request from %s: 400. %s", self.client[0] if self.client else "-", msg)
        super().send_400_response(msg)

    def _restart_timeout(self) -> None:
        """No timeout runs while a response is pending. uvicorn's own runs only between two requests."""
        self._cancel_timeout()
        responding = self.pipeline or (self.cycle and not self.cycle.more_body and not self.cycle.response_complete)
        if not responding and not self.transport.is_closing():
            self._idle[self] = None
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _cancel_timeout(self) -> None:
        self._idle.pop(self, None)
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _parse(self, data: bytes) -> bytes:
        """Returns what has to be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP request.")
        except httptools.HttpParserUpgrade as upgrade:
            if self._offers_upgrade():
                return self._decline_upgrade() + data[upgrade.args[0] :]
        return b""

    def _decline_upgrade(self) -> bytes:
        """The request's head without the offer. Java's client offers HTTP/2, and the parser then skips the body."""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([start, *headers, b"", b""])
