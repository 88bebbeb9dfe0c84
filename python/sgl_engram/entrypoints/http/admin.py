"""The routes that change the server. All that are listed here need the admin key, and no others may use `admin`."""

import math
from collections.abc import Awaitable, Callable

from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.frontend.admin.requests import AbortRequest, PauseRequest
from sgl_engram.frontend.admin.server_admin import Fields, ServerAdmin
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.requests import checked
from sgl_engram.frontend.tokenizer_manager import TokenizerManager

Handler = Callable[[TokenizerManager, Exchange], Awaitable[None]]


async def abort_request(manager: TokenizerManager, exchange: Exchange) -> None:
    await manager.admin.abort(checked(exchange.fields, AbortRequest).prefix)
    await exchange.reply()


async def flush_cache(manager: TokenizerManager, exchange: Exchange) -> None:
    try:
        timeout = float(exchange.query.get("timeout") or 0)
    except ValueError:
        timeout = math.nan
    if not timeout >= 0:
        raise RequestError("`timeout` must be a number of seconds.")
    await manager.admin.flush_cache(timeout)
    await exchange.reply({"success": True, "message": "The cache is empty."})


async def pause_generation(manager: TokenizerManager, exchange: Exchange) -> None:
    message = await manager.admin.pause(checked(exchange.fields, PauseRequest).mode)
    await exchange.reply({"status": "ok", "message": message})


async def continue_generation(manager: TokenizerManager, exchange: Exchange) -> None:
    await exchange.reply({"status": "ok", "message": await manager.admin.resume()})


async def update_weight_version(manager: TokenizerManager, exchange: Exchange) -> None:
    _refuse_query(exchange)
    message = await manager.admin.change_version(exchange.fields)
    await exchange.reply({"success": True, "message": message, "new_version": exchange.fields["new_version"]})


async def update_from_group(manager: TokenizerManager, exchange: Exchange) -> None:
    if exchange.query:
        await manager.admin.close_groups()
    await _reporting(ServerAdmin.update_from_group)(manager, exchange)


async def on_unreadable_body(handler: Handler, manager: Callable[[], TokenizerManager]) -> None:
    """The caller has passed the route's access check."""
    if handler is update_from_group:
        await manager().admin.close_groups()


def _refuse_query(exchange: Exchange) -> None:
    """Ignored, `/start_profile?num_steps=5` would record until the memory is full."""
    if exchange.query:
        raise RequestError("This route takes its fields as a JSON body, not in the URL.")


def _reporting(method: Callable[[ServerAdmin, Fields], Awaitable[str]]) -> Handler:
    async def handler(manager: TokenizerManager, exchange: Exchange) -> None:
        _refuse_query(exchange)
        await exchange.reply({"success": True, "message": await method(manager.admin, exchange.fields)})

    return handler


def _refusing(reason: str) -> Handler:
    async def handler(_manager: TokenizerManager, _exchange: Exchange) -> None:
        raise RequestError(reason)

    return handler


_NO_PICKLES = (
    "This server does not take tensors in a request, since they come as a pickle. "
    "Use /update_weights_from_distributed or /update_weights_from_disk."
)
_NO_RELEASE = (
    "This server cannot give up its memory while it runs. To share a GPU with a trainer, "
    "lower --mem-fraction-static, or stop the server and start it again."
)

ROUTES: list[tuple[str, str, Handler]] = [
    ("/abort_request", "POST", abort_request),
    ("/flush_cache", "GET POST", flush_cache),
    ("/pause_generation", "POST", pause_generation),
    ("/continue_generation", "POST", continue_generation),
    ("/update_weights_from_disk", "POST", _reporting(ServerAdmin.update_from_disk)),
    ("/init_weights_update_group", "POST", _reporting(ServerAdmin.join_group)),
    ("/destroy_weights_update_group", "POST", _reporting(ServerAdmin.leave_group)),
    ("/update_weights_from_distributed", "POST", update_from_group),
    ("/begin_weight_update", "POST", _reporting(ServerAdmin.begin_update)),
    ("/end_weight_update", "POST", _reporting(ServerAdmin.end_update)),
    ("/update_weight_version", "POST", update_weight_version),
    ("/start_profile", "POST GET", _reporting(ServerAdmin.start_profile)),
    ("/stop_profile", "POST GET", _reporting(ServerAdmin.stop_profile)),
    ("/update_weights_from_tensor /update_weights_from_ipc", "POST", _refusing(_NO_PICKLES)),
    ("/release_memory_occupation /resume_memory_occupation", "POST GET", _refusing(_NO_RELEASE)),
]
