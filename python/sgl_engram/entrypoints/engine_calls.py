"""The two kinds of request that `Engine` takes, read from Python values as their routes read them from JSON."""

import io
import os
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects import chat_completions_request
from sgl_engram.entrypoints.dialects.chat_completions_reply import ChatCompletionWriter
from sgl_engram.entrypoints.dialects.writer import full_reply
from sgl_engram.frontend.bootstrap import BOOTSTRAP_FIELDS
from sgl_engram.frontend.chat_stream import ChatStream
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.long_text import with_plain_texts
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import UNSUPPORTED_INPUTS, Prompt, parse_generate
from sgl_engram.frontend.tokenizer_manager import TokenizerManager

GENERATE_FIELDS = {*Prompt.__struct_fields__, *UNSUPPORTED_INPUTS, "stream"} - {"text"}


class GenerateCall:
    def __init__(self, prompt: Any, sampling_params: Any, fields: Json) -> None:
        refuse_unknown("generate", fields, GENERATE_FIELDS | BOOTSTRAP_FIELDS)
        if any(
            isinstance(text, bytes | bytearray) for text in (prompt if isinstance(prompt, list | tuple) else [prompt])
        ):
            raise TypeError("A prompt must be text, not bytes. Decode it first.")
        self._request = parse_generate(as_json({"text": prompt, "sampling_params": sampling_params, **fields}))
        self.stream, self._rooms = self._request.stream, _rooms(fields)

    async def submit(self, manager: TokenizerManager) -> Generation:
        with manager.bootstrap(self._rooms) as bootstrap:
            return await manager.submit(self._request.prompts, bootstrap=bootstrap)

    async def whole(self, manager: TokenizerManager, generation: Generation) -> Json | list[Json]:
        reply: Json | list[Json] = with_plain_texts(await manager.replies(generation, self._request.batched).whole())
        return reply

    async def events(self, manager: TokenizerManager, generation: Generation) -> AsyncIterator[list[Json]]:
        replies = manager.replies(generation, self._request.batched)
        async for events in replies.events(manager.args.incremental_streaming_output):
            yield with_plain_texts(events)


class ChatCall:
    def __init__(self, messages: Any, fields: Json, args: ServerArgs) -> None:
        refuse_unknown("chat", fields, {*chat_completions_request.FIELDS, *BOOTSTRAP_FIELDS})
        body = as_json({"messages": messages, **fields})
        self._chat, self._request = chat_completions_request.read_chat_completion(body, args)
        self.stream, self._rooms = self._request.stream, _rooms(fields)

    async def submit(self, manager: TokenizerManager) -> Generation:
        with manager.bootstrap(self._rooms) as bootstrap:
            return await manager.submit_chat(self._chat, bootstrap)

    async def whole(self, manager: TokenizerManager, generation: Generation) -> Json:
        writer = ChatCompletionWriter(manager, self._request, generation)
        reply: Json = with_plain_texts(await full_reply(generation, writer))
        return reply

    async def events(self, manager: TokenizerManager, generation: Generation) -> AsyncIterator[list[Json]]:
        writer = ChatCompletionWriter(manager, self._request, generation)
        yield writer.opening()
        async for updates in ChatStream(generation).updates():
            if chunks := [chunk for update in updates for chunk in writer.events(update)]:
                yield with_plain_texts(chunks)


Call = GenerateCall | ChatCall


def refuse_unknown(method: str, fields: Json, known: Iterable[str]) -> None:
    if unknown := sorted(fields.keys() - known):
        raise TypeError(f"{method}() got an unexpected keyword argument {unknown[0]!r}")


def _rooms(fields: Json) -> Json:
    return as_json({name: fields.get(name) for name in BOOTSTRAP_FIELDS})


def as_json(body: Json) -> Json:
    """Bytes become base64, which is how an image travels."""
    converted: Json = msgspec.to_builtins(body, str_keys=True, enc_hook=_plain)
    return converted


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array, a tensor or one of numpy's scalars
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "getbands"):  # one of Pillow's images
        picture = value.convert("I;16" if value.mode.startswith("I") else "RGB")  # RGB would clip 16-bit grey
        picture.save(file := io.BytesIO(), "PNG", compress_level=0)
        return file.getvalue()
    raise TypeError(f"A request cannot hold a {type(value).__name__}.")
