"""Preparing a chat request: rendering it, and deciding what its reply may say and how that is read."""

import dataclasses
import functools
import time

from msgspec.structs import replace

from sgl_engram.chat.conversation import ChatError, PromptTooLongError
from sgl_engram.chat.template import RenderedPrompt, ReplyStyle
from sgl_engram.frontend.chat_request import ChatRequest
from sgl_engram.frontend.errors import ContextOverflowError, RequestError, TooManyTokensError
from sgl_engram.frontend.input_processor import InputProcessor, PreparedPrompt
from sgl_engram.frontend.requests import ImageInput
from sgl_engram.protocol.messages import Guidance

DEFAULT_NEW_TOKENS = 2**17


class ChatProcessor:
    """Its methods may be slow, and may run on any thread."""

    def __init__(self, inputs: InputProcessor, context_len: int) -> None:
        self._inputs = inputs
        self._context_len = context_len

    def render(self, chat: ChatRequest) -> RenderedPrompt:
        """Reads no image."""
        template, conversation = self._inputs.template_for("Chat"), chat.conversation
        limit, scope = self._inputs.max_characters, chat.prompt.cache_scope
        try:
            template.check(conversation)
            if conversation.characters > limit:
                raise PromptTooLongError
            if ids := chat.prompt.input_ids:
                images = template.render(conversation, limit, scope).images if conversation.has_images else []
                return RenderedPrompt(ids, images, reasoning=ids[-1] == template.reasoning_start)
            return template.render(conversation, limit, scope)
        except (PromptTooLongError, TooManyTokensError):
            cause = "The conversation's characters cannot fit, so its tokens were not counted."
            raise ContextOverflowError(cause, self._context_len + 1, self._context_len) from None
        except ChatError as error:
            raise RequestError(str(error)) from None

    def count_tokens(self, chat: ChatRequest) -> int:
        rendered = self.render(chat)
        ids = self._inputs.check_ids("The prompt", rendered.input_ids)
        ids, _ = self._inputs.images.place(ids, _images(rendered), chat.prompt.cache_scope, time.monotonic())
        return len(ids)

    def compile_grammar(self, chat: ChatRequest) -> str:
        template = self._inputs.template_for("Chat")
        return self._inputs.grammars_for("A grammar").for_chat(template, chat.rules, chat.prompt.sampling_params)

    def prepare(self, chat: ChatRequest, grammar: str | None) -> PreparedPrompt:
        template, rendered = self._inputs.template_for("Chat"), self.render(chat)
        prompt = replace(chat.prompt, input_ids=rendered.input_ids, image_data=_images(rendered))
        (prepared,) = self._inputs.prepare([prompt], [grammar], DEFAULT_NEW_TOKENS)
        reasoning_end = template.reasoning_end if rendered.reasoning else None
        budget = chat.reasoning_budget if rendered.reasoning else None
        style = ReplyStyle(
            reasoning=rendered.reasoning,
            separate_reasoning=chat.separate_reasoning,
            rules=chat.rules,
            verbatim=prompt.sampling_params.is_constrained or chat.conversation.continues,
        )
        return dataclasses.replace(
            prepared,
            guidance=None if grammar is None and budget is None else Guidance(grammar, reasoning_end, budget),
            reasoning_end=reasoning_end,
            new_parser=functools.partial(template.parser, style),
        )


def _images(rendered: RenderedPrompt) -> list[str | ImageInput]:
    return [ImageInput(part.source, part.uuid) for part in rendered.images]
