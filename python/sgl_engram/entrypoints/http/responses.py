"""The routes of OpenAI's Responses, the one protocol in which the server remembers a conversation."""

import uuid
from collections.abc import AsyncIterator
from typing import Any

import orjson
from msgspec import Struct

from sgl_engram.entrypoints.dialects.fields import MessageList
from sgl_engram.entrypoints.dialects.responses_reply import ResponsesWriter
from sgl_engram.entrypoints.dialects.responses_request import read_response
from sgl_engram.entrypoints.dialects.writer import event_batches, full_reply
from sgl_engram.entrypoints.http.bodies import MAX_BODY_BYTES
from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.entrypoints.http.lazy_json import Lazy, LazyList, encode, fill
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import checked
from sgl_engram.frontend.response_store import ResponseStore
from sgl_engram.frontend.thread_pools import in_thread
from sgl_engram.frontend.tokenizer_manager import TokenizerManager


class StoreFields(Struct):
    input: str | MessageList[Any] = []
    previous_response_id: str = ""
    store: bool = True


async def create(manager: TokenizerManager, exchange: Exchange) -> None:
    store = manager.responses
    fields, history = await in_thread(_with_stored_items, exchange.fields, store)
    chat, request = await in_thread(read_response, fields, manager.args, manager.inputs.chat_version)
    # A client chooses its `rid`, so that cannot be the key to a stored conversation.
    response_id = f"resp_{uuid.uuid4().hex}" if history is not None and fields.get("rid") else chat.prompt.rid

    async def remember(response: Json) -> None:
        if history is not None:
            lists: list[Lazy] = []
            pieces = await fill(encode(response, lists), lists)
            body = await in_thread(b"".join, pieces) if len(pieces) > 64 else b"".join(pieces)
            items = {item["id"]: orjson.dumps(item, default=lambda _logprobs: []) for item in response["output"]}
            store.put(response_id, body, (*history, *items.values()), items)

    async def batches() -> AsyncIterator[list[Json]]:
        async for events in event_batches(generation, writer):
            if writer.final:  # before it is sent, since the next request may follow at once
                await remember(writer.final)
            yield events

    with await manager.submit_chat(chat, exchange.bootstrap) as generation:
        head = {"id": response_id, "store": history is not None}
        writer = ResponsesWriter(manager, request, fields, head, generation.samples[0], LazyList)
        if not request.stream:
            await remember(response := await full_reply(generation, writer))
            await exchange.reply(response)
            return
        try:
            await exchange.stream(batches(), writer.keep_alive, named=True)
        finally:
            if not writer.final:  # the client has left, but it may refer to the items that it has seen
                generation.close()
                await remember(writer.cancelled())


async def count_tokens(manager: TokenizerManager, exchange: Exchange) -> None:
    fields, _ = await in_thread(_with_stored_items, exchange.fields | {"store": False}, manager.responses)
    chat, _ = await in_thread(read_response, fields, manager.args, manager.inputs.chat_version)
    await exchange.reply({"object": "response.input_tokens", "input_tokens": await manager.count_tokens(chat)})


async def retrieve(manager: TokenizerManager, exchange: Exchange) -> None:
    if exchange.query.get("stream", "false").lower() != "false":
        raise RequestError("A stored response cannot be streamed again. Leave `stream` out.")
    await exchange.reply_bytes(manager.responses.response(exchange.path["id"]), b"application/json")


async def delete(manager: TokenizerManager, exchange: Exchange) -> None:
    manager.responses.delete(exchange.path["id"])
    await exchange.reply({"id": exchange.path["id"], "object": "response", "deleted": True})


def _with_stored_items(fields: Json, store: ResponseStore) -> tuple[Json, tuple[bytes, ...] | None]:
    """`fields` with the whole conversation in `input`, and its items as JSON if the response is to be stored."""
    request = checked(fields, StoreFields)
    given = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    is_stored = request.store and store.capacity > 0
    if not is_stored and not request.previous_response_id and not any(map(_is_reference, given)):
        return fields, None
    history = list(store.history(request.previous_response_id) if request.previous_response_id else ())
    items, size = list(map(orjson.loads, history)), sum(map(len, history))
    for at, item in enumerate(given):
        try:
            history.append(store.item(str(item.get("id"))) if _is_reference(item) else orjson.dumps(item))
        except orjson.JSONEncodeError as error:
            raise RequestError(f"`input[{at}]` cannot be stored: {error}.") from None
        if (size := size + len(history[-1])) > MAX_BODY_BYTES:
            raise RequestError(f"With its stored items, the body is over the limit of {MAX_BODY_BYTES} bytes.", 413)
        items.append(orjson.loads(history[-1]) if _is_reference(item) else item)
    return fields | {"input": items}, tuple(history) if is_stored and size < store.capacity else None


def _is_reference(item: Any) -> bool:
    """Its `type` is optional."""
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)
