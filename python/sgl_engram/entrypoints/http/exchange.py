"""One HTTP request and its response: JSON in, and JSON or server-sent events out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping

from starlette.types import Send

from sgl_engram.entrypoints.dialects.writer import openai_error
from sgl_engram.entrypoints.http.lazy_json import Lazy, encode, fill
from sgl_engram.frontend.bootstrap import BootstrapInfo
from sgl_engram.frontend.errors import ApiError
from sgl_engram.frontend.pace import Pace
from sgl_engram.frontend.replies import Json

STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
KEEP_ALIVE_SECONDS = 5  # the longest silence of a stream
WRITE_BYTES = 2**17


class Exchange:
    """A route's handler reads `fields` and `query`, and answers once, by `reply` or `stream`."""

    def __init__(self, fields: Json, query: Mapping[str, str], path: Mapping[str, str], send: Send) -> None:
        self.fields = fields
        self.query = query
        self.path = path  # the parameters in the route's path
        self.bootstrap: BootstrapInfo | None = None  # on the routes that generate
        self._send = send

    async def reply(self, content: object = None) -> None:
        lists: list[Lazy] = []
        body = b"" if content is None else encode(content, lists)
        await self._reply(await fill(body, lists), b"text/plain" if content is None else b"application/json")

    async def reply_bytes(self, body: bytes, kind: bytes) -> None:
        await self._reply([body], kind)

    async def stream(
        self, batches: AsyncIterator[list[Json]], keep_alive: Callable[[], list[Json]], named: bool = False
    ) -> None:
        """Sends each batch of events in one write. While the client is not reading, `batches` is not read either.

        A stream that has been silent for a while gets the events of `keep_alive`. `named` events are labelled with
        their `type`, and no `[DONE]` follows them.
        """
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        writing, writes = asyncio.Lock(), 0

        async def write(events: list[Json]) -> None:
            nonlocal writes
            lists: list[Lazy] = []
            body = b"".join([_event(event, named, lists) for event in events])
            async with writing:
                await self._write(await fill(body, lists) if lists else [body], more=True)
            writes += 1

        async def break_silences() -> None:
            while True:
                before = writes
                await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
                if writes == before and not writing.locked() and (events := keep_alive()):
                    await write(events)

        timer = asyncio.create_task(break_silences())
        try:
            async for events in batches:
                if events:
                    await write(events)
        except ApiError as error:
            await write([openai_error(error)])
        finally:
            timer.cancel()
        await self._write([b"" if named else b"data: [DONE]\n\n"], more=False)

    async def _reply(self, pieces: list[bytes], kind: bytes) -> None:
        headers = [(b"content-type", kind), (b"content-length", b"%d" % sum(map(len, pieces)))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(pieces, more=False)

    async def _write(self, pieces: list[bytes], more: bool) -> None:
        """In parts, so that a client that is not reading has no second copy waiting for it."""
        body, pace = b"", Pace()
        pieces.reverse()
        while pieces:
            piece = pieces.pop()  # freeing a gigabyte all at once would stall every stream
            for start in range(0, len(piece), WRITE_BYTES):
                if len(body) >= WRITE_BYTES:
                    await self._send({"type": "http.response.body", "body": body, "more_body": True})
                    await pace.give_way()
                    body = b""
                body += piece[start : start + WRITE_BYTES]
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _event(content: Json, named: bool, lists: list[Lazy]) -> bytes:
    data = b"data: %b\n\n" % encode(content, lists)
    return b"event: %b\n%b" % (content["type"].encode(), data) if named else data
