"""Conversations of plain text, rendered as transformers renders them."""

import uuid
from collections.abc import Mapping
from typing import Any

from sgl_engram.chat.conversation import CallRules, ChatError, Conversation, Message, ReplyPart, Role, Schema
from sgl_engram.chat.jinja.sandbox import SandboxedTemplate
from sgl_engram.chat.template import RenderedPrompt, ReplyStyle, TextEncoder

NO_TOOLS = "Tools are not supported with this model: the server cannot read its tool calls."
THINKING_SWITCHES = ("enable_thinking", "thinking")
OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


class JinjaTemplate:
    """A template does not say how its model marks up reasoning and calls, so requests for either are refused."""

    reasoning_start = reasoning_end = None

    def __init__(self, source: str, tokens: Mapping[str, str], encoder: TextEncoder, developer_role: Role) -> None:
        self._template = SandboxedTemplate(source)
        self._options = self._template.variables - {*OWN_VARIABLES, *tokens}
        self._tokens = tokens
        self._encoder = encoder
        self._developer_role = developer_role

    def check(self, conversation: Conversation) -> None:
        messages = conversation.messages
        if conversation.tools or any(message.calls for message in messages):
            raise ChatError(NO_TOOLS)
        if conversation.has_images:
            raise ChatError("Images are not supported with this model's chat template.")
        if conversation.thinking:
            raise ChatError("Thinking is not supported with this model: the server cannot read its reasoning.")
        if any(message.role == "latest_reminder" for message in messages):
            raise ChatError("The role latest_reminder is not supported with this model.")
        conversation.refuse_unknown_options(self._options)

    def render(self, conversation: Conversation, max_characters: int, cache_scope: str) -> RenderedPrompt:
        try:
            messages = list(map(self._message, conversation.messages))
            variables = self._escaped(conversation.options) | dict(self._tokens)
            if conversation.thinking is False:
                variables |= dict.fromkeys(THINKING_SWITCHES, False)
            cut = uuid.uuid4().hex
            if conversation.continues:
                messages[-1]["content"] += f"{cut} "
            variables |= dict(zip(OWN_VARIABLES, (messages, None, None, not conversation.continues)))
            padding = sum(len(message["content"]) for message in messages) - conversation.characters
            prompt = self._template.render(variables, max_characters + padding)
        except RecursionError:
            raise ChatError("`chat_template_kwargs` is nested too deeply.") from None
        ids = self._encoder.encode_escaped(_left_open(prompt, cut) if conversation.continues else prompt, cache_scope)
        return RenderedPrompt(ids, [], reasoning=False)

    def call_grammar(self, rules: CallRules, answer: Schema | None, loose_schemas: bool) -> str:
        raise ChatError(NO_TOOLS)

    def parser(self, style: ReplyStyle) -> "TextParser":
        return TextParser("" if style.verbatim else self._encoder.leading_space)

    def _message(self, message: Message) -> dict[str, str]:
        role = self._developer_role if message.role == "developer" else message.role
        turn = {"role": role, "content": self._encoder.escape(_text(message))}
        return turn | ({"reasoning_content": self._encoder.escape(message.reasoning)} if message.reasoning else {})

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return self._encoder.escape(value) if isinstance(value, str) else value


class TextParser:
    """A reply is all text, less the space that the tokenizer puts in front of any text."""

    dropped_calls = 0

    def __init__(self, leading_space: str) -> None:
        self._leading_space = leading_space

    def feed(self, token: int, text: str) -> list[ReplyPart]:
        return self.finish(text, is_complete=False)

    def finish(self, text: str, is_complete: bool) -> list[ReplyPart]:
        if text:
            text, self._leading_space = text.removeprefix(self._leading_space), ""
        return [text] if text else []


def _text(message: Message) -> str:
    return "\n\n".join(part for part in message.parts if isinstance(part, str))


def _left_open(prompt: str, cut: str) -> str:
    """`cut` and a space follow the last message. A template that trims that space would trim the message too."""
    before, found, after = prompt.rpartition(cut)
    if not found:
        raise ChatError("The last message cannot be continued: the chat template leaves it out.")
    return before if after.startswith(" ") else before.rstrip()
