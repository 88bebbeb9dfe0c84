"""Reading Responses and Messages histories with deepseek-recipe's converters, DeepSeek's own reading of them.

The converters decide what becomes a message and how tools are named and shown. They refuse some of what this server
takes (image paths and uuids, unusual tool names and schemas), and hold the GIL while they parse. So they are given a
skeleton, in which a placeholder stands for each text, image and schema, and the originals are put back afterwards.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal

import orjson

from sgl_engram.chat.conversation import ChatError, ImagePart, Message, Role, Schema, Tool, ToolCall
from sgl_engram.chat.deepseek.recipe import import_recipe
from sgl_engram.chat.deepseek.versions import ChatVersion
from sgl_engram.entrypoints.dialects.fields import MAX_TOOLS, without_billing_line
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.replies import Json

if TYPE_CHECKING:
    import deepseek_recipe

Parts = tuple[str | ImagePart, ...]

# A namespace's description is repeated for each of its tools, and a tool for each reference to it.
MAX_REFERENCES = 8192
MAX_RESTORED_CHARACTERS = 2**26
PLAIN_NAME = re.compile(r"[\w-]{1,128}", re.ASCII)  # the tool names that the converters take
_MARK = secrets.token_hex(8)  # it never leaves the process, so no request can hold it
_PLACEHOLDER = re.compile(rf"{_MARK}\d+_")
_SCHEMA_PLACEHOLDER = re.compile(rf'{{"type":"object","description":"({_PLACEHOLDER.pattern})"}}')
DEVELOPER = f"{_MARK}developer"  # as a part of a system message: it is a developer message
OMITTED = f"{_MARK}omitted"  # the content of a message that only the converter needs, such as a missing result


class Converter:
    """For one request: make the placeholders, then call `convert`."""

    def __init__(self, protocol: Literal["ResponsesRequest", "MessagesRequest"], version: ChatVersion) -> None:
        self._protocol, self.version = protocol, version
        self._parts: dict[str, Parts] = {}
        self._schemas: dict[str, tuple[Schema | None, bool, Json]] = {}
        self._aliases: dict[str, str] = {}
        self._references = self._restored_characters = 0
        self.tools: dict[str, Tool] = {}  # after `convert`, by the name that the model sees
        self.origins: dict[str, Json] = {}  # by the same name: what was given to `schema`

    def text(self, *parts: str | ImagePart) -> str:
        """The placeholder of `parts`, which are joined by blank lines. Empty text stays empty."""
        if parts in ((), ("",)):
            return ""
        if not self.version.has_images and any(isinstance(part, ImagePart) for part in parts):
            raise RequestError("This model takes no images.")
        self._parts[placeholder := f"{_MARK}{len(self._parts)}_"] = parts
        return placeholder

    def description(self, text: str | None) -> str | None:
        return text and self.text(text)

    def name(self, name: str) -> str:
        """A tool's name as the converters can take it."""
        return name if PLAIN_NAME.fullmatch(name) else self._aliases.setdefault(name, self.text(name))

    def reference(self, name: str) -> str:
        """Like `name`, for a block that makes the converter show the tool again."""
        self._references += 1
        if self._references > MAX_REFERENCES:
            raise RequestError(f"A request may have {MAX_REFERENCES} references to tools.")
        return self.name(name)

    def schema(self, schema: Schema | None, strict: bool | None = None, **origin: str) -> Schema:
        """The placeholder of a tool's parameters."""
        if len(self._schemas) >= MAX_TOOLS:
            raise RequestError(f"A request may have {MAX_TOOLS} tools, counting those in namespaces and results.")
        self._schemas[placeholder := f"{_MARK}{len(self._schemas)}_"] = schema, bool(strict), origin
        return {"type": "object", "description": placeholder}

    def convert(self, bodies: Iterable[Json]) -> list[Message]:
        """`bodies` are consecutive slices of one history, each with the request's tools."""
        try:
            recipe = import_recipe()
        except ChatError as error:
            raise RequestError(str(error)) from None
        options = recipe.ConversionOptions(messages_web_search=recipe.WebSearchBehavior.Drop)
        messages: list[Message] = []
        for body in bodies:
            try:
                request = getattr(recipe, self._protocol)(orjson.dumps(body | {"model": self.version.model}))
                conversation = request.convert(options).conversation
            except (recipe.ConversionError, ValueError, orjson.JSONEncodeError) as error:
                raise RequestError(self._restore(str(error))[:1000]) from None
            for tool in map(self._tool, conversation.tools):
                self.tools.setdefault(tool.name, tool)  # a search may find a tool that is already known
            messages += filter(None, map(self._message, conversation.messages))
        return messages

    def _message(self, message: "deepseek_recipe.Message") -> Message | None:
        role: Role = message.role
        content = message.content
        if content == OMITTED:
            return None
        if content.endswith(DEVELOPER):
            role, content = "developer", content.removesuffix(DEVELOPER).removesuffix("\n\n")
        parts = self._parts.get(content) or tuple(self._split(content))
        if role == "assistant":  # the Messages converter writes the arguments' placeholder as JSON, in quotes
            calls = (
                ToolCall(call.id, self._restore(call.name), self._restore(call.arguments.strip('"')))
                for call in message.tool_calls or ()
            )
            return Message(role, parts, self._restore(message.reasoning_content or ""), tuple(calls))
        if role in ("system", "developer"):
            tools = tuple(map(self._tool, getattr(message, "tools", None) or ()))
            return Message(role, without_billing_line(parts), tools=tools)
        return Message(role, parts, call_id=message.tool_call_id)

    def _split(self, content: str) -> Iterator[str | ImagePart]:
        for piece in content.split("\n\n"):
            yield from self._parts.get(piece) or (self._restore(piece),)

    def _tool(self, definition: "deepseek_recipe.ToolDefinition") -> Tool:
        name, parameters = self._restore(definition.name), definition.parameters
        description, strict = self._restore(definition.description or ""), False
        if hidden := self._schemas.get(parameters.get("description")):  # apply_patch has the converter's own schema
            parameters, strict, self.origins[name] = hidden
        return Tool(name, description, parameters or {}, strict, deferred=definition.defer_loading)

    def _restore(self, text: str) -> str:
        if _MARK not in text:
            return text
        if text in self._parts:
            return self._original(text)
        if not text.startswith("[{"):
            return _PLACEHOLDER.sub(lambda match: self._original(match[0]), text)
        # The result of a tool search, which is the tools as JSON.
        pieces = _SCHEMA_PLACEHOLDER.split(text)
        pieces[::2] = [_PLACEHOLDER.sub(lambda match: _compact(self._original(match[0]))[1:-1], p) for p in pieces[::2]]
        pieces[1::2] = [_compact(self._schemas[placeholder][0]) for placeholder in pieces[1::2]]
        return "".join(pieces)

    def _original(self, placeholder: str) -> str:
        text = "\n\n".join(map(str, self._parts[placeholder]))
        self._restored_characters += len(text)
        if self._restored_characters > MAX_RESTORED_CHARACTERS:
            raise RequestError(
                f"With each tool shown wherever it is named, the request has over {MAX_RESTORED_CHARACTERS} characters."
            )
        return text


def _compact(value: Schema | str | None) -> str:
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError as error:
        raise RequestError(f"A tool cannot be rendered: {error}.") from None
