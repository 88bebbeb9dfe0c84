"""SGLang's own routes."""

import asyncio
import math
from collections.abc import Awaitable
from typing import Annotated

from msgspec import Meta, Struct

from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.managers.front.errors import RequestError, ServerError
from sgl_engram.managers.front.replies import Json
from sgl_engram.managers.front.requests import (
    MAX_PROMPTS,
    AbortRequest,
    PauseRequest,
    checked,
    parse_generate,
)
from sgl_engram.managers.tokenizer_manager import TokenizerManager

HEALTH_SECONDS = 20


class TokenizeRequest(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=MAX_PROMPTS)]
    add_special_tokens: bool = True


class DetokenizeRequest(Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


async def generate(manager: TokenizerManager, exchange: Exchange) -> None:
    request = parse_generate(exchange.fields)
    with await manager.submit(request.prompts, booking=exchange.booking) as generation:
        replies = manager.replies(generation, request.batched)
        if request.stream:
            await exchange.stream(replies.events(manager.args.incremental_streaming_output))
        else:
            await exchange.reply(await replies.whole())


async def tokenize(manager: TokenizerManager, exchange: Exchange) -> None:
    work = _tokenize_texts if exchange.fields.get("messages") is None else _tokenize_chat
    reply = await asyncio.to_thread(work, manager, exchange.fields)
    await exchange.reply(reply | {"max_model_len": manager.config.context_len})


def _tokenize_texts(manager: TokenizerManager, fields: Json) -> Json:
    request = checked(fields, TokenizeRequest)
    tokenizer = manager.planner.tokenizer_for("Tokenizing")
    single = isinstance(request.prompt, str)
    texts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    tokens = [tokenizer.encode(text, request.add_special_tokens) for text in texts]
    counts = [len(ids) for ids in tokens]
    return {"tokens": tokens[0], "count": counts[0]} if single else {"tokens": tokens, "count": counts}


def _tokenize_chat(manager: TokenizerManager, fields: Json) -> Json:
    if fields.get("prompt") is not None:
        raise RequestError("Give either `prompt` or `messages`, not both.")
    chat, _ = read_chat_completion(fields, manager.args)
    tokens = manager.chat_planner.render(chat).input_ids
    return {"tokens": tokens, "count": len(tokens)}


async def detokenize(manager: TokenizerManager, exchange: Exchange) -> None:
    request = checked(exchange.fields, DetokenizeRequest)
    tokenizer = manager.planner.tokenizer_for("Detokenizing")

    def decode(tokens: list[int]) -> str:
        manager.planner.check_ids("`tokens`", tokens)
        return tokenizer.decode(tokens, request.skip_special_tokens)

    def decode_all() -> str | list[str]:
        batch = [row for row in request.tokens if isinstance(row, list)]
        if batch and len(batch) < len(request.tokens):
            raise RequestError("`tokens` must be a list of ids or a list of such lists, not a mixture.")
        return list(map(decode, batch)) if batch else decode([t for t in request.tokens if isinstance(t, int)])

    await exchange.reply({"text": await asyncio.to_thread(decode_all)})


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


async def abort_request(manager: TokenizerManager, exchange: Exchange) -> None:
    await manager.abort(checked(exchange.fields, AbortRequest).prefix)
    await exchange.reply()


async def flush_cache(manager: TokenizerManager, exchange: Exchange) -> None:
    try:
        timeout = float(exchange.query.get("timeout") or 0)
    except ValueError:
        timeout = math.nan
    if not timeout >= 0:
        raise RequestError("`timeout` must be a number of seconds.")
    await manager.flush_cache(timeout)
    await exchange.reply({"success": True, "message": "The cache is empty."})


async def pause_generation(manager: TokenizerManager, exchange: Exchange) -> None:
    await manager.pause(checked(exchange.fields, PauseRequest).mode)
    await exchange.reply({"status": "ok", "message": "Generation is paused."})


async def continue_generation(manager: TokenizerManager, exchange: Exchange) -> None:
    await manager.resume()
    await exchange.reply({"status": "ok", "message": "Generation goes on."})


async def _promptly(check: Awaitable[object]) -> None:
    try:
        await asyncio.wait_for(check, HEALTH_SECONDS)
    except TimeoutError:
        raise ServerError(f"The scheduler has not answered for {HEALTH_SECONDS} s.") from None
    except ServerError as error:
        raise ServerError(str(error)) from None  # whatever the cause, a failed check is a 503
