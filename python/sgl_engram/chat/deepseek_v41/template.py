"""Rendering with deepseek-recipe, which alone decides what a prompt keeps and in what order."""

import dataclasses
import itertools
import re
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from sgl_engram.chat.conversation import CallRules, ChatError, Conversation, ImagePart, Message, Schema
from sgl_engram.chat.deepseek_v41.grammar import call_grammar
from sgl_engram.chat.deepseek_v41.markup import DSML, GROUNDING, Markers
from sgl_engram.chat.deepseek_v41.parser import DsmlParser
from sgl_engram.chat.template import RenderedPrompt, ReplyStyle, TextEncoder

if TYPE_CHECKING:
    import deepseek_recipe

EFFORTS = {"minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100}


class DeepseekV41Template:
    def __init__(
        self, encoder: TextEncoder, image_token: int | None, developer_role: Literal["system", "user"]
    ) -> None:
        self._encoder = encoder
        self._image_token = image_token
        self._developer_role = developer_role
        think, end_think, dsml = map(self._control_id, ("<think>", "</think>", DSML))
        grounding = {token: text for text in GROUNDING if (token := encoder.token_id(text)) is not None}
        self._markers = Markers(think, end_think, dsml, grounding)
        self.reasoning_start, self.reasoning_end = think, end_think

    def check(self, conversation: Conversation) -> None:
        conversation.refuse_unknown_options(set())

    def render(self, conversation: Conversation, max_characters: int, cache_scope: str) -> RenderedPrompt:
        messages = self._without_developer(conversation)
        images: list[ImagePart] = []
        # The library takes the first spellings of the image token in a text for its images. No client can spell this.
        mark = uuid.uuid4().hex
        try:
            rendered = _render(conversation, messages, images, mark)
        except (UnicodeEncodeError, OverflowError, RecursionError) as error:
            raise ChatError(f"The conversation cannot be rendered: {error}.") from None
        prompt, ranges = rendered.prompt, rendered.special_ranges
        if (length := len(prompt) - len(mark) * len(images)) > max_characters:
            raise ChatError(f"The conversation's {length} characters cannot fit the context.")
        edges = [0, *(edge for span in ranges for edge in span), len(prompt)]
        pieces = [prompt[start:end] for start, end in itertools.pairwise(edges)]
        texts, controls = pieces[::2], pieces[1::2]
        if conversation.thinking:  # the effort is the first number after the system token
            effort = conversation.effort
            texts[2] = re.sub(r"\d+", str(EFFORTS[effort] if isinstance(effort, str) else effort), texts[2], count=1)
        first, *rest = self._encoder.encode_plain(texts, cache_scope)
        ids = list(first)
        for control, text_ids in zip(controls, rest):
            ids += [self._placeholder() if control == mark else self._control_id(control), *text_ids]
        kept = [images[int(source.url or "")] for source in rendered.image_sources]
        return RenderedPrompt(ids, kept, reasoning=controls[-1] == "<think>")

    def call_grammar(self, rules: CallRules, answer: Schema | None, loose_schemas: bool) -> str:
        try:
            return call_grammar(rules, answer, self._markers, loose_schemas)
        except RecursionError:
            raise ChatError("A schema is nested too deeply.") from None

    def parser(self, style: ReplyStyle) -> DsmlParser:
        return DsmlParser(self._markers, style)

    def _control_id(self, spelling: str) -> int:
        if (token := self._encoder.token_id(spelling)) is None:
            raise ChatError(f"Chat needs the token {spelling}, which this tokenizer lacks.")
        return token

    def _placeholder(self) -> int:
        if self._image_token is None:
            raise ChatError("This model takes no images.")
        return self._image_token

    def _without_developer(self, conversation: Conversation) -> list[Message]:
        messages = conversation.messages
        if self._developer_role == "user" and conversation.thinking and not conversation.tools:
            last = max((at for at, turn in enumerate(messages) if turn.role in ("user", "developer")), default=0)
            messages = tuple(turn for at, turn in enumerate(messages) if turn.role != "developer" or at >= last)
        role = self._developer_role
        return [dataclasses.replace(turn, role=role) if turn.role == "developer" else turn for turn in messages]


def _render(
    conversation: Conversation, messages: Sequence[Message], images: list[ImagePart], mark: str
) -> "deepseek_recipe.RenderedPrompt":
    """Appends every image to `images`. The library sees only its index there, in the place of a URL."""
    try:
        import deepseek_recipe as recipe
    except ImportError:
        raise ChatError("Chat needs the deepseek-recipe package, which this server lacks.") from None

    def convert(message: Message, is_open: bool) -> recipe.Message:
        text = "\n\n".join(part if isinstance(part, str) else mark for part in message.parts)
        own = [part for part in message.parts if isinstance(part, ImagePart)]
        sources = [recipe.UrlImageSource(str(len(images) + offset)) for offset in range(len(own))]
        images.extend(own)
        if message.role == "system":
            return recipe.SystemMessage(text, sources, image_token=mark)
        if message.role == "user":
            return recipe.UserMessage(text, sources, image_token=mark)
        if message.role == "tool":
            return recipe.ToolMessage(text, message.call_id, sources, image_token=mark)
        if sources:
            raise ChatError(f"A message with the role {message.role} cannot hold an image.")
        if message.role == "latest_reminder":
            return recipe.LatestReminderMessage(text)
        calls = [recipe.ToolCall(call.id, call.name, call.arguments) for call in message.calls]
        return recipe.AssistantMessage(text, message.reasoning, calls or None, prefix=is_open)

    answer = conversation.answer_format
    converted = recipe.Conversation(
        [convert(turn, conversation.continues and at == len(messages) - 1) for at, turn in enumerate(messages)],
        thinking_mode=bool(conversation.thinking),
        tools=[recipe.ToolDefinition(tool.name, tool.description, tool.parameters) for tool in conversation.tools],
        response_format="json_object" if answer == "json_object" else "text",
        response_schema=answer if isinstance(answer, dict) else None,
    )
    return recipe.DeepseekV41Encoding().render_conversation(converted)
