"""The table of routes, and what happens to every request before and around its handler."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects.anthropic_reply import anthropic_error
from sgl_engram.entrypoints.dialects.writer import openai_error
from sgl_engram.entrypoints.http import admin, chat, loads, native, openai_completions, openapi, responses, tokenizing
from sgl_engram.entrypoints.http.access import Access, check_access
from sgl_engram.entrypoints.http.access_log import CAUSE, AccessLog
from sgl_engram.entrypoints.http.admin import Handler
from sgl_engram.entrypoints.http.bodies import BodyBuffers
from sgl_engram.entrypoints.http.cross_site import CrossSiteGuard
from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.entrypoints.http.json_body import read_fields
from sgl_engram.entrypoints.supervisor import SHUTTING_DOWN
from sgl_engram.frontend.errors import ApiError, ServerError
from sgl_engram.frontend.request_log import log_body, loggable, request_id
from sgl_engram.frontend.tokenizer_manager import TokenizerManager

logger = logging.getLogger(__name__)


async def openapi_json(manager: TokenizerManager, exchange: Exchange) -> None:
    await exchange.reply(await asyncio.to_thread(openapi.describe, ROUTES))


ROUTES: list[tuple[str, str, Access, Handler]] = [
    ("/generate", "POST PUT", Access.USER, native.generate),
    ("/tokenize /v1/tokenize", "POST", Access.USER, tokenizing.tokenize),
    ("/detokenize /v1/detokenize", "POST", Access.USER, tokenizing.detokenize),
    ("/tokenizer_info", "GET", Access.USER, tokenizing.tokenizer_info),
    ("/v1/completions", "POST", Access.USER, openai_completions.completions),
    ("/v1/chat/completions", "POST", Access.USER, chat.chat_completions),
    ("/v1/responses", "POST", Access.USER, responses.create),
    ("/v1/responses/input_tokens", "POST", Access.USER, responses.count_tokens),
    ("/v1/responses/{id}", "GET", Access.USER, responses.retrieve),
    ("/v1/responses/{id}", "DELETE", Access.USER, responses.delete),
    ("/v1/messages", "POST", Access.USER, chat.messages),
    ("/v1/messages/count_tokens", "POST", Access.USER, chat.count_tokens),
    ("/v1/models", "GET", Access.USER, openai_completions.models),
    ("/v1/models/{id:path}", "GET", Access.USER, openai_completions.model),
    ("/model_info /get_model_info", "GET", Access.USER, native.model_info),
    ("/get_weight_version /weight_version", "GET", Access.USER, native.weight_version),
    ("/server_info /get_server_info", "GET", Access.USER, native.server_info),
    ("/v1/loads", "GET", Access.USER, loads.loads),
    ("/get_load", "GET", Access.USER, loads.get_load),
    ("/openapi.json", "GET", Access.USER, openapi_json),
    ("/metrics", "GET", Access.OPEN, loads.metrics),
    ("/ready", "GET", Access.OPEN, native.ready),
    ("/health", "GET", Access.OPEN, native.health),
    ("/health_generate", "GET", Access.OPEN, native.health_generate),
    *((paths, methods, Access.ADMIN, handler) for paths, methods, handler in admin.ROUTES),
]
GENERATING = {native.generate, openai_completions.completions, chat.chat_completions, responses.create, chat.messages}


def build_app(args: ServerArgs, manager: Callable[[], TokenizerManager]) -> Starlette:
    """`manager` raises a `ServerError` while the server is starting, or has stopped."""
    guard = CrossSiteGuard(args)
    endpoint = functools.partial(Endpoint, args, manager, guard, BodyBuffers())
    routes = [
        Route(path, endpoint(access, handler), methods=methods.split())
        for paths, methods, access, handler in ROUTES
        for path in paths.split()
    ]
    middleware = [Middleware(AccessLog)]
    if guard.origins:
        cors: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["x-request-id"]}
        middleware.append(Middleware(CORSMiddleware, guard.origins, allow_private_network=True, **cors))
    handlers = dict.fromkeys((ApiError, HTTPException), _refuse)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


@dataclass(frozen=True)
class Endpoint:
    """Runs a handler until it has answered or the client has gone. Cancelling a handler aborts its request."""

    args: ServerArgs
    manager: Callable[[], TokenizerManager]
    guard: CrossSiteGuard
    bodies: BodyBuffers
    access: Access
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._serve(Request(scope, receive), send)
        except ClientDisconnect:
            return
        except ApiError:
            raise
        except Exception:
            logger.exception("Request %s met an internal error.", request_id.get())
            raise ServerError("An internal error occurred. The server's log has the details.", 500) from None

    async def _serve(self, request: Request, send: Send) -> None:
        self.guard.check(request, is_admin=self.access is Access.ADMIN)
        check_access(self.access, request.headers, self.args)
        try:
            async with self.bodies.receive(request) as body:
                fields = await read_fields(body)
            del body  # its request may run for long
        except (ApiError, ClientDisconnect):
            await admin.on_unreadable_body(self.handler, self.manager)
            raise
        exchange = Exchange(fields, request.query_params, request.path_params, send)
        log_body(exchange.fields)
        answering = asyncio.ensure_future(self._answer(self.manager(), exchange))
        leaving = asyncio.ensure_future(request.receive())  # the body has been read, so only a disconnect can follow
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, manager: TokenizerManager, exchange: Exchange) -> None:
        with contextlib.ExitStack() as stack:
            if self.handler in GENERATING:
                exchange.bootstrap = stack.enter_context(manager.bootstrap(exchange.fields))
            if manager.draining:
                raise ServerError(SHUTTING_DOWN)
            await self.handler(manager, exchange)


async def _refuse(request: Request, error: Exception) -> Response:
    headers = error.headers if isinstance(error, HTTPException) else None
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.scope['path']}", error.status_code)
    assert isinstance(error, ApiError)
    shape = anthropic_error if request.scope["path"].startswith("/v1/messages") else openai_error
    is_admin = getattr(request.scope.get("endpoint"), "access", None) is Access.ADMIN
    request.scope[CAUSE] = loggable(str(error), may_quote_prompt=error.status in (400, 422) and not is_admin)
    outcome = {"success": False, "message": str(error)} if is_admin else {}  # where trainers look
    return JSONResponse(shape(error) | outcome, error.status, headers)
