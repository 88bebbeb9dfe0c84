"""SGLang's own routes."""

import asyncio
from collections.abc import Awaitable

from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.entrypoints.http.lazy_json import LazyList
from sgl_engram.frontend.errors import ServerError
from sgl_engram.frontend.replies import GenerateReplies
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.frontend.thread_pools import in_thread
from sgl_engram.frontend.tokenizer_manager import TokenizerManager

HEALTH_SECONDS = 20


async def generate(manager: TokenizerManager, exchange: Exchange) -> None:
    request = await in_thread(parse_generate, exchange.fields)  # a large batch is slow to check
    with await manager.submit(request.prompts, bootstrap=exchange.bootstrap) as generation:
        replies = GenerateReplies(generation, request.batched, manager.tokenizer, LazyList)
        if request.stream:
            # It has no opening event: as with SGLang, clients time the first token by the first event.
            await exchange.stream(replies.events(manager.args.incremental_streaming_output), replies.keep_alive)
        else:
            await exchange.reply(await replies.whole())


async def ready(manager: TokenizerManager, exchange: Exchange) -> None:
    await exchange.reply()


async def health(manager: TokenizerManager, exchange: Exchange) -> None:
    await _promptly(manager.load())
    await exchange.reply()


async def health_generate(manager: TokenizerManager, exchange: Exchange) -> None:
    await _promptly(manager.prove_generation())
    await exchange.reply()


async def model_info(manager: TokenizerManager, exchange: Exchange) -> None:
    await exchange.reply(manager.model_info())


async def server_info(manager: TokenizerManager, exchange: Exchange) -> None:
    await exchange.reply(await manager.server_info())


async def weight_version(manager: TokenizerManager, exchange: Exchange) -> None:
    await exchange.reply({"weight_version": manager.weight_version})


async def _promptly(check: Awaitable[object]) -> None:
    try:
        await asyncio.wait_for(check, HEALTH_SECONDS)
    except TimeoutError:
        raise ServerError(f"The scheduler has not answered for {HEALTH_SECONDS} s.") from None
    except ServerError as error:
        raise ServerError(str(error)) from None  # whatever the cause, a failed check is a 503
