"""One HTTP request and its response: JSON in, and JSON or server-sent events out."""

import codecs
from collections.abc import AsyncIterator, Mapping
from typing import Any

import orjson
from starlette.requests import Request
from starlette.types import Send

from sgl_engram.managers.front.errors import ApiError, RequestError

MAX_BODY_BYTES = 32 * 2**20

STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


def error_body(message: str, status: int) -> dict[str, Any]:
    """Both SGLang's clients and OpenAI's can read this."""
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "code": status}}


async def read_fields(request: Request) -> dict[str, Any]:
    """The body's JSON object. No body counts as an empty object."""
    too_large = RequestError(f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        fields = orjson.loads(body.removeprefix(codecs.BOM_UTF8).strip() or b"{}")
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    return fields


class Exchange:
    """A route's handler reads `fields` and `query`, and answers once, by `reply` or `stream`."""

    def __init__(self, fields: dict[str, Any], query: Mapping[str, str], send: Send) -> None:
        self.fields = fields
        self.query = query
        self._send = send

    async def reply(self, content: object = None) -> None:
        body, kind = (b"", b"text/plain") if content is None else (orjson.dumps(content), b"application/json")
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def stream(self, bursts: AsyncIterator[list[dict[str, Any]]]) -> None:
        """Sends each burst of events in one write. While the client is not reading, `bursts` is not read either."""
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        last = b"data: [DONE]\n\n"
        try:
            async for events in bursts:
                body = b"".join(map(_event, events))
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        except ApiError as error:
            last = _event(error_body(str(error), error.status)) + last
        await self._send({"type": "http.response.body", "body": last})


def _event(content: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)
