"""A chat request in no protocol's terms, with the checks that hold for all of them."""

from collections import Counter
from dataclasses import dataclass

from sgl_engram.chat.conversation import CallRules, Conversation
from sgl_engram.managers.front.errors import RequestError
from sgl_engram.managers.front.requests import Prompt


@dataclass(frozen=True)
class Chat:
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
        unanswered: Counter[str] = Counter()
        for message in messages:
            if message.role == "assistant":
                unanswered = Counter(call.id for call in message.calls)
            elif message.role == "tool":
                if not unanswered[message.call_id]:
                    raise RequestError(
                        f"The tool result for {message.call_id[:100]!r} answers no open call of the turn before it."
                    )
                unanswered[message.call_id] -= 1
