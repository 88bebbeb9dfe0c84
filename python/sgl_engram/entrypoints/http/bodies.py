"""Receiving request bodies, within a limit on each and a limit on all of them together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from starlette.requests import Request

from sgl_engram.frontend.errors import RequestError, ServerError

MAX_BODY_BYTES = 32 * 2**20
MAX_TOTAL_BODY_BYTES = 256 * 2**20


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    data: bytearray = field(default_factory=bytearray)


class BodyBuffers:
    """At the total limit the largest unfinished body is refused, so stalled uploads cannot shut out small requests."""

    def __init__(self) -> None:
        self._uploads: set[_Upload] = set()
        self._bytes = 0  # of the uploads
        self._held_bytes = 0  # of whole bodies that wait to be parsed, which cannot be taken back

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts until the block ends. Large ones leave an eighth of the limit to small ones."""
        body = await self._upload(request)
        size, reserve = len(body), MAX_TOTAL_BODY_BYTES // 8
        if size > reserve // 32 and self._held_bytes and self._held_bytes + size > MAX_TOTAL_BODY_BYTES - reserve:
            raise _too_many_bytes()
        self._held_bytes += size
        try:
            yield body
        finally:
            self._held_bytes -= size

    async def _upload(self, request: Request) -> bytearray:
        too_large = RequestError(f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.", 413)
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        upload = _Upload(asyncio.timeout(None))
        self._uploads.add(upload)
        try:
            async with upload.deadline:
                async for chunk in request.stream():
                    if len(upload.data) + len(chunk) > MAX_BODY_BYTES:
                        raise too_large
                    self._append(upload, chunk)
            return upload.data
        except TimeoutError:
            raise _too_many_bytes() from None
        finally:
            self._release(upload)

    def _append(self, upload: _Upload, chunk: bytes) -> None:
        if upload in self._uploads:
            upload.data += chunk
            self._bytes += len(chunk)
        while self._bytes + self._held_bytes > MAX_TOTAL_BODY_BYTES:
            largest = max(self._uploads, key=lambda each: len(each.data))
            self._release(largest)
            largest.data.clear()
            largest.deadline.reschedule(0)  # wakes its reader, whose client may be silent
        if upload not in self._uploads:
            raise TimeoutError

    def _release(self, upload: _Upload) -> None:
        if upload in self._uploads:
            self._uploads.remove(upload)
            self._bytes -= len(upload.data)


def _too_many_bytes() -> ServerError:
    return ServerError(
        f"The bodies being received exceed the limit of {MAX_TOTAL_BODY_BYTES} bytes together. Try later."
    )
