"""Giving each request an id, and logging how it was answered."""

import logging
import re
import time
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sgl_engram.frontend.request_log import request_id

logger = logging.getLogger(__name__)  # its level is --log-level-http

CAUSE = "sgl_engram.cause"  # the key of a request's scope that says why it was refused
_VALID_ID = re.compile(r"[!-~]{1,256}")
_POLLED = ("/health", "/health_generate", "/ready", "/metrics", "/v1/loads", "/get_load")


@dataclass(frozen=True)
class AccessLog:
    """ASGI middleware. It leaves out the query and the headers, where keys may be."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        identity, began = offered if _VALID_ID.fullmatch(offered) else uuid.uuid4().hex, time.monotonic()
        request_id.set(identity)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", identity.encode())]
                _log(scope, message["status"], time.monotonic() - began)
            return send(message)

        await self.app(scope, receive, send_with_id)


def _log(scope: Scope, status: int, seconds: float) -> None:
    if status in (200, 503) and scope["path"] in _POLLED:
        level = logging.DEBUG
    else:
        level = logging.INFO if status < 400 else logging.ERROR if status == 500 else logging.WARNING
    if logger.isEnabledFor(level):
        client = scope["client"][0] if scope.get("client") else "-"
        line = f"{scope['method']} {scope['path'][:200]!a} from {client}: {status} after {seconds:.3f} s"
        logger.log(level, "Request %s, %s. %s", request_id.get(), line, scope.get(CAUSE, ""))
