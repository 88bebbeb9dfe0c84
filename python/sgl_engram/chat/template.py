"""The interface of a model family's chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sgl_engram.chat.conversation import CallRules, Conversation, ImagePart, ReplyPart, Schema
from sgl_engram.protocol.token_ids import TokenIds


class TextEncoder(Protocol):
    leading_space: str  # what encoding puts in front of a text

    def token_id(self, spelling: str) -> int | None: ...

    def encode_plain(self, texts: list[str], cache_scope: str) -> list[TokenIds]:
        """Encodes each text without the added tokens, so that spelling one does not make one.

        Results are cached within a `Prompt.cache_scope`.
        """

    def escape(self, text: str) -> str:
        """`text`, marked so that `encode_escaped` makes no control token of any part of it."""

    def encode_escaped(self, text: str, cache_scope: str) -> TokenIds:
        """Only the control tokens outside escaped text count as such."""


@dataclass(frozen=True)
class RenderedPrompt:
    input_ids: Sequence[int] | TokenIds  # with one placeholder for each image
    images: list[ImagePart]  # those that the template kept, in the order of their placeholders
    reasoning: bool  # whether the reply begins as reasoning


@dataclass(frozen=True)
class ReplyStyle:
    reasoning: bool = False  # whether the reply begins as reasoning
    separate_reasoning: bool = True  # if not, the reasoning and its end marker are part of the text
    rules: CallRules = CallRules()
    verbatim: bool = False  # keep the newlines around the text, as a grammar or an open turn needs


class ReplyParser(Protocol):
    """Reads one reply. It sees single tokens, so its result cannot depend on how they were grouped on the way."""

    @property
    def dropped_calls(self) -> int: ...

    def feed(self, token: int, text: str) -> list[ReplyPart]:
        """The parts that `token` completes. `text` is what it adds to the decoded reply."""

    def finish(self, text: str, is_complete: bool) -> list[ReplyPart]:
        """The parts that were held back. `text` is the decoder's rest. A reply is complete if the model ended it."""


class ChatTemplate(Protocol):
    """Thread-safe. Its methods raise `ChatError` for what the model cannot express."""

    @property
    def reasoning_start(self) -> int | None: ...

    @property
    def reasoning_end(self) -> int | None: ...

    def check(self, conversation: Conversation) -> None:
        """Refuses the features that the model lacks. The other methods take only what has passed."""

    def render(self, conversation: Conversation, max_characters: int, cache_scope: str) -> RenderedPrompt:
        """A prompt of more than `max_characters` is refused before the slow work of encoding it."""

    def call_grammar(self, rules: CallRules, answer: Schema | None, loose_schemas: bool) -> str:
        """A Lark grammar for what follows the reasoning: calls by `rules` or, failing that, JSON by `answer`.

        With `loose_schemas`, tools that are not strict follow their schemas too.
        """

    def parser(self, style: ReplyStyle) -> ReplyParser: ...
