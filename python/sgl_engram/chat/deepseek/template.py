"""DeepSeek's chat template: the prompt's ids, the grammar of calls and the parser of replies."""

import itertools
import re
from typing import Literal

from msgspec.structs import replace

from sgl_engram.chat.conversation import (
    CallRules,
    ChatError,
    Conversation,
    ImagePart,
    Message,
    PromptTooLongError,
    Schema,
)
from sgl_engram.chat.deepseek.grammar import call_grammar
from sgl_engram.chat.deepseek.markup import DSML, GROUNDING, Markers
from sgl_engram.chat.deepseek.parser import DsmlParser
from sgl_engram.chat.deepseek.recipe import render_pieces
from sgl_engram.chat.deepseek.versions import V41, ChatVersion
from sgl_engram.chat.template import RenderedPrompt, ReplyStyle, TextEncoder
from sgl_engram.protocol.token_ids import TokenIds

SYSTEM = "<｜System｜>"
EFFORTS = {"minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100}
KEEPS_REASONING = {"drop_thinking": False, "preserve_thinking": True}  # the options, and the value of each that does


class DeepseekTemplate:
    def __init__(
        self,
        encoder: TextEncoder,
        image_token: int | None,
        developer_role: Literal["system", "user"] | None,
        version: ChatVersion = V41,
    ) -> None:
        self._encoder, self._version = encoder, version
        self._image_token = image_token
        self._developer_role = developer_role
        think, end_think, dsml = map(self._control_id, ("<think>", "</think>", DSML))
        grounding = {token: text for text in GROUNDING if (token := encoder.token_id(text)) is not None}
        self._markers = Markers(think, end_think, dsml, grounding)
        self.reasoning_start, self.reasoning_end = think, end_think

    def check(self, conversation: Conversation) -> None:
        conversation.refuse_unknown_options(KEEPS_REASONING.keys())
        if wrong := [name for name, value in conversation.options.items() if not isinstance(value, bool)]:
            raise ChatError(f"`chat_template_kwargs.{wrong[0]}` must be true or false.")

    def render(self, conversation: Conversation, max_characters: int, cache_scope: str) -> RenderedPrompt:
        # The last one counts, since a request's options come after the server's defaults.
        keep_reasoning = [False, *(value == KEEPS_REASONING[name] for name, value in conversation.options.items())][-1]
        messages, levels = self._messages(conversation, keep_reasoning), self._version.effort_levels
        effort = EFFORTS[conversation.effort] if isinstance(conversation.effort, str) else conversation.effort
        level = levels[min(levels, key=lambda number: abs(number - effort))] if levels else None
        try:
            texts, controls = render_pieces(conversation, messages, self._version, level, keep_reasoning)
        except (UnicodeEncodeError, OverflowError, RecursionError) as error:
            raise ChatError(f"The conversation cannot be rendered: {error}.") from None
        if sum(map(len, texts)) > max_characters:
            raise PromptTooLongError
        if conversation.thinking and controls[1] == SYSTEM:  # the effort is the first number after that token
            texts[2] = re.sub(r"\d+", str(effort), texts[2], count=1)
        control_ids = {control: TokenIds.of([self._control_id(control)]) for control in set(controls)}
        first, *rest = self._encoder.encode_plain(texts, cache_scope)
        ids = TokenIds.join([first, *itertools.chain.from_iterable(zip(map(control_ids.__getitem__, controls), rest))])
        images = [control for control in controls if isinstance(control, ImagePart)]
        return RenderedPrompt(ids, images, reasoning=controls[-1] == "<think>")

    def call_grammar(self, rules: CallRules, answer: Schema | None, loose_schemas: bool) -> str:
        try:
            return call_grammar(rules, answer, self._markers, self._version, loose_schemas)
        except RecursionError:
            raise ChatError("A schema is nested too deeply.") from None

    def parser(self, style: ReplyStyle) -> DsmlParser:
        return DsmlParser(self._markers, style)

    def _control_id(self, control: str | ImagePart) -> int:
        if isinstance(control, ImagePart):
            if self._image_token is None or not self._version.has_images:
                raise ChatError("This model takes no images.")
            return self._image_token
        if (token := self._encoder.token_id(control)) is None:
            raise ChatError(f"Chat needs the token {control}, which this tokenizer lacks.")
        return token

    def _messages(self, conversation: Conversation, keep_reasoning: bool) -> list[Message]:
        """Those that the prompt keeps. A developer's that the flag makes a user's goes when past reasoning does."""
        messages, role = conversation.messages, self._developer_role or self._version.developer_role
        if self._developer_role == "user" and conversation.thinking and not conversation.tools and not keep_reasoning:
            last = max((at for at, turn in enumerate(messages) if turn.role in ("user", "developer")), default=0)
            messages = tuple(turn for at, turn in enumerate(messages) if turn.role != "developer" or at >= last)
        renamed = (replace(turn, role=role) if turn.role == "developer" else turn for turn in messages)
        droppable = ((), ("",)) if conversation.drops_empty_system else ()
        return [turn for turn in renamed if turn.role != "system" or turn.parts not in droppable]
