"""A protocol-independent chat request, and its validation."""

import itertools
from dataclasses import dataclass

import msgspec

from sgl_engram.chat.conversation import CallRules, Conversation
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.requests import Prompt

MAX_SCHEMA_BYTES = 2**22  # rendering a schema takes a hundred times its size


def orphan_result(call_id: str) -> RequestError:
    return RequestError(f"The tool result for {call_id[:100]!r} answers no open call of the turn before it.")


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    rules: CallRules
    prompt: Prompt  # the sampling and the extras; if it has `input_ids`, they stand in for the rendered ones
    reasoning_budget: int | None = None
    separate_reasoning: bool = True

    def __post_init__(self) -> None:
        messages = self.conversation.messages
        if not messages and not self.prompt.input_ids:
            raise RequestError("The conversation has no messages.")
        if self.conversation.continues and (not messages or messages[-1].role != "assistant"):
            raise RequestError("Only an assistant's message can be continued, and the last message is not one.")
        if messages and messages[-1].calls:
            raise RequestError("The last message has tool calls, and no results follow.")
        self._check_schemas()
        unanswered: dict[str, int] = {}
        for message in messages:
            if message.role == "assistant":
                unanswered = {}
                for call in message.calls:
                    unanswered[call.id] = unanswered.get(call.id, 0) + 1
            elif message.call_id is not None:
                if not unanswered.get(message.call_id):
                    raise orphan_result(message.call_id)
                unanswered[message.call_id] -= 1

    @property
    def has_grammar(self) -> bool:
        return self.prompt.sampling_params.is_constrained or not self.rules.are_free

    def _check_schemas(self) -> None:
        tools = [*self.conversation.tools, *(tool for message in self.conversation.messages for tool in message.tools)]
        schemas = [self.conversation.answer_format, *(tool.parameters for tool in tools)]
        try:
            sizes = itertools.accumulate(len(msgspec.json.encode(schema)) for schema in schemas)
            too_large = any(size > MAX_SCHEMA_BYTES for size in sizes)
        except (UnicodeEncodeError, RecursionError) as error:
            raise RequestError(f"A schema cannot be rendered: {error}.") from None
        if too_large:
            raise RequestError(f"The schemas of a request may have {MAX_SCHEMA_BYTES} bytes in all.")
