"""Writing a reply of Anthropic's Messages."""

from collections.abc import Sequence

import orjson

from sgl_engram.chat.conversation import Reasoning, ReplyPart, ToolCall
from sgl_engram.entrypoints.dialects.writer import ERROR_TYPES, dropped_calls_extension, routing_extension
from sgl_engram.frontend.chat_stream import ChatUpdate
from sgl_engram.frontend.errors import ApiError, ContextOverflowError
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.sample import Sample
from sgl_engram.frontend.tokenizer_manager import TokenizerManager

# The protocol has no word for an abort. Like a reply at its length limit, an aborted one is unfinished.
STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "abort": "max_tokens"}
OWN_ERROR_TYPES = ERROR_TYPES | {413: "request_too_large", 503: "overloaded_error"}
SIGNATURE = "unsigned"  # clients drop thinking that has none, and the model needs it back


def anthropic_error(error: ApiError) -> Json:
    kind = OWN_ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = str(error)
    if isinstance(error, ContextOverflowError):  # Claude Code compacts on this wording, and reads the two numbers
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {error.cause}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter:
    def __init__(self, manager: TokenizerManager, sample: Sample) -> None:
        self._args = manager.args
        self._sample = sample
        self._index = -1  # of the latest block
        self._open: type[ReplyPart] | None = None  # what the open block holds

    def whole(self, updates: Sequence[ChatUpdate]) -> Json:
        (update,) = updates
        content = {"content": list(map(_block, update.parts))}
        return self._message() | content | _stop(update) | _extensions(update.sample)

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def events(self, update: ChatUpdate) -> list[Json]:
        events: list[Json] = []
        for part in update.parts:
            if type(part) is not self._open:
                events += self._close_block()
                self._index, self._open = self._index + 1, type(part)
                events.append(self._event("start", content_block=_empty_block(part)))
            events.append(self._event("delta", delta=_delta(part)))
            if isinstance(part, ToolCall):
                events += self._close_block()
        if update.finish:
            last = {"type": "message_delta", "delta": _stop(update), "usage": self._usage()}
            events += [*self._close_block(), last | _extensions(update.sample), {"type": "message_stop"}]
        return events

    def failure(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def _close_block(self) -> list[Json]:
        kind, self._open = self._open, None
        signature = self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        return [] if kind is None else [signature, self._event("stop")] if kind is Reasoning else [self._event("stop")]

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index, **fields}

    def _message(self) -> Json:
        head = {"id": self._sample.rid, "type": "message", "role": "assistant", "model": self._args.model_name}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _usage(self) -> Json:
        """Here, cached tokens are not among the input tokens."""
        sample = self._sample
        cached = sample.cached_tokens if self._args.enable_cache_report else 0
        return {
            "input_tokens": len(sample.prepared.input_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": sample.completion_tokens,
        }


def _block(part: ReplyPart) -> Json:
    if isinstance(part, ToolCall):
        return _empty_block(part) | {"input": orjson.Fragment(part.arguments)}
    if isinstance(part, Reasoning):
        return {"type": "thinking", "thinking": part.text, "signature": SIGNATURE}
    return {"type": "text", "text": part}


def _empty_block(part: ReplyPart) -> Json:
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
    if isinstance(part, Reasoning):
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _delta(part: ReplyPart) -> Json:
    if isinstance(part, ToolCall):
        return {"type": "input_json_delta", "partial_json": part.arguments}
    if isinstance(part, Reasoning):
        return {"type": "thinking_delta", "thinking": part.text}
    return {"type": "text_delta", "text": part}


def _stop(update: ChatUpdate) -> Json:
    assert update.finish and update.sample.ending
    if isinstance(matched := update.sample.ending.matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": matched}
    return {"stop_reason": STOP_REASONS[update.finish], "stop_sequence": None}


def _extensions(sample: Sample) -> Json:
    return routing_extension(sample) | dropped_calls_extension(sample)
