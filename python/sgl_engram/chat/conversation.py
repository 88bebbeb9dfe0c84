"""Conversations and reply parts, independent of protocol and model."""

import functools
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

Role = Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]
Schema = dict[str, Any]


class ChatError(ValueError):
    """The model's template cannot express a conversation. The message is meant for the client."""


class PromptTooLongError(ChatError):
    """The prompt has more characters than the context's tokens could spell."""


@dataclass(frozen=True)
class ImagePart:
    """An image that has not been read yet. Without a `source`, it is the one uploaded earlier under `uuid`."""

    source: str | None
    uuid: str | None = None


@dataclass(frozen=True)
class Reasoning:
    text: str


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str  # JSON; in a reply, always a whole object


ReplyPart = Reasoning | str | ToolCall  # a string is the answer's text


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False  # whether calls must match `parameters`
    deferred: bool = False  # whether it is left out of the opening list, and shown only by a message


class Message(Struct, frozen=True, gc=False):
    """A struct, like `ToolCall`, since an agent sends thousands of them with every turn."""

    role: Role
    parts: tuple[str | ImagePart, ...] = ()
    reasoning: str = ""  # only an assistant message has reasoning and calls
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    tools: tuple[Tool, ...] = ()  # that a system message shows in mid-conversation


@dataclass(frozen=True)
class CallRules:
    """Which tools a reply may call, and how often."""

    tools: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True

    @property
    def are_free(self) -> bool:
        """Whether they can be kept without a grammar."""
        return not self.tools or (self.parallel and not self.required and not any(tool.strict for tool in self.tools))


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    thinking: bool | None = None  # None if neither the request nor the server sets it
    effort: str | int = "high"  # a name, or 1 to 100
    answer_format: Schema | Literal["json_object"] | None = None
    continues: bool = False  # whether the last message, an assistant's, is left open
    options: Mapping[str, Any] = field(default_factory=dict)  # variables for the template
    drops_empty_system: bool = False  # DeepSeek does so in Chat Completions, and not in the other protocols

    @functools.cached_property
    def has_images(self) -> bool:
        return any(isinstance(part, ImagePart) for message in self.messages for part in message.parts)

    @functools.cached_property
    def characters(self) -> int:
        """The length of the texts and of past calls' arguments."""
        texts = sum(len(part) for message in self.messages for part in message.parts if isinstance(part, str))
        return texts + sum(len(call.arguments) for message in self.messages for call in message.calls)

    def refuse_unknown_options(self, known: Set[str]) -> None:
        if unknown := sorted(self.options.keys() - known):
            raise ChatError(
                f"`chat_template_kwargs` has {unknown[0][:100]!r}, which this model's template does not take."
            )
