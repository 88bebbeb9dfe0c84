"""Preparing a chat request: rendering it, and deciding what its reply may say and how that is read."""

import contextlib
import dataclasses
import functools
import time

from msgspec.structs import replace

from sgl_engram.chat.conversation import CallRules, ChatError
from sgl_engram.chat.template import RenderedPrompt, ReplyStyle
from sgl_engram.frontend.chat_request import ChatRequest
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.grammars import check_grammar_characters
from sgl_engram.frontend.input_processor import InputProcessor, PreparedPrompt
from sgl_engram.frontend.requests import ImageInput, SamplingOptions
from sgl_engram.protocol.messages import Guidance

DEFAULT_NEW_TOKENS = 2**17


class ChatProcessor:
    """Its methods may be slow, and may run on any thread."""

    def __init__(self, inputs: InputProcessor) -> None:
        self._inputs = inputs

    def render(self, chat: ChatRequest) -> RenderedPrompt:
        """Reads no image."""
        template, conversation = self._inputs.template_for("Chat"), chat.conversation
        limit = self._inputs.max_characters
        try:
            template.check(conversation)
            if (length := conversation.characters) > limit:
                raise ChatError(f"The conversation's {length} characters cannot fit the context.")
            if ids := chat.prompt.input_ids:
                images = template.render(conversation, limit).images if conversation.has_images else []
                return RenderedPrompt(ids, images, reasoning=ids[-1] == template.reasoning_start)
            return template.render(conversation, limit)
        except ChatError as error:
            raise RequestError(str(error)) from None

    def count_tokens(self, chat: ChatRequest) -> int:
        rendered = self.render(chat)
        ids, _ = self._inputs.images.place(
            rendered.input_ids, _images(rendered), chat.prompt.cache_salt, time.monotonic()
        )
        return len(ids)

    def prepare(self, chat: ChatRequest) -> PreparedPrompt:
        template, rendered = self._inputs.template_for("Chat"), self.render(chat)
        options = chat.prompt.sampling_params
        grammar = self._grammar(chat.rules, options)
        check_grammar_characters(options.n * len(grammar or ""))
        free = replace(options, json_schema=None, regex=None, ebnf=None)
        prompt = replace(chat.prompt, input_ids=rendered.input_ids, image_data=_images(rendered), sampling_params=free)
        (prepared,) = self._inputs.prepare([prompt], DEFAULT_NEW_TOKENS)
        reasoning_end = template.reasoning_end if rendered.reasoning else None
        budget = chat.reasoning_budget if rendered.reasoning else None
        style = ReplyStyle(
            reasoning=rendered.reasoning,
            separate_reasoning=chat.separate_reasoning,
            calls=bool(chat.rules.tools),
            verbatim=options.is_constrained or chat.conversation.continues,
        )
        return dataclasses.replace(
            prepared,
            guidance=None if grammar is None and budget is None else Guidance(grammar, reasoning_end, budget),
            reasoning_end=reasoning_end,
            new_parser=functools.partial(template.parser, style),
        )

    def _grammar(self, rules: CallRules, options: SamplingOptions) -> str | None:
        grammars = self._inputs.grammars_for
        if not rules.tools or (rules.are_free and not options.is_constrained):
            return grammars("A grammar").for_options(options) if options.is_constrained else None
        if options.regex or options.ebnf:
            raise RequestError("`regex` and `ebnf` leave no room for tool calls. Set `tool_choice` to none.")
        template, answer = self._inputs.template_for("Chat"), options.schema()
        if rules.required:
            # A demanded call should fit its schema too, but only a strict tool is refused if that cannot be done.
            strict = tuple(dataclasses.replace(tool, strict=True) for tool in rules.tools)
            with contextlib.suppress(ChatError, RequestError):
                lark = template.call_grammar(dataclasses.replace(rules, tools=strict), answer)
                return grammars("Tools").for_calls(lark)
        try:
            return grammars("Tools").for_calls(template.call_grammar(rules, answer))
        except ChatError as error:
            raise RequestError(str(error)) from None


def _images(rendered: RenderedPrompt) -> list[str | ImageInput]:
    return [ImageInput(part.source, part.uuid) for part in rendered.images]
