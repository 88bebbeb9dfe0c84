"""Writing a reply of OpenAI's Responses."""

import itertools
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
import orjson

from sgl_engram.chat.conversation import Reasoning, ReplyPart, ToolCall
from sgl_engram.entrypoints.dialects.responses_request import ResponsesOptions, seal_reasoning
from sgl_engram.entrypoints.dialects.writer import (
    dropped_calls_extension,
    logprob_entry,
    openai_error,
    routing_extension,
)
from sgl_engram.frontend.chat_stream import ChatUpdate, FinishReason
from sgl_engram.frontend.errors import ApiError, RequestError
from sgl_engram.frontend.replies import Json, Listing
from sgl_engram.frontend.sample import Sample
from sgl_engram.frontend.tokenizer_manager import TokenizerManager
from sgl_engram.protocol.messages import TokenLogprobs

Scored = tuple[int, bytes]  # a token and its logprobs, which as objects would take six times the memory
_unpack = msgspec.msgpack.Decoder(TokenLogprobs).decode

CALL_ID_PREFIXES = {"function_call": "fc_", "custom_tool_call": "ctc_", "tool_search_call": "tsc_"}
# The settings that a response repeats, with their defaults.
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
}


@dataclass
class TextItem:
    """An output item that is still growing: the reasoning or the answer."""

    is_reasoning: bool
    id: str
    entries: Callable[[list[Scored]], object]
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Scored] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return "reasoning_text" if self.is_reasoning else "output_text"

    def part(self) -> Json:
        extras = {} if self.is_reasoning else {"annotations": [], "logprobs": self.entries(self.logprobs)}
        return {"type": self.kind, "text": "".join(self.pieces)} | extras

    def item(self, status: str) -> Json:
        head = {"type": "reasoning", "summary": []} if self.is_reasoning else {"type": "message", "role": "assistant"}
        return head | {"id": self.id, "status": status, "content": [self.part()] if self.pieces else []}


class ResponsesWriter:
    def __init__(
        self,
        manager: TokenizerManager,
        options: ResponsesOptions,
        fields: Json,
        head: Json,
        sample: Sample,
        listing: Listing,
    ) -> None:
        """`fields` are the request's, and `head` has the response's `id` and `store`."""
        self.final: Json | None = None  # the response, once it has ended
        self._options, self._sample, self._listing = options, sample, listing
        self._tokenizer = manager.inputs.tokenizer_for("Chat")
        self._report_cache = manager.args.enable_cache_report
        echoed = ECHOED | {name: manager.inputs.sampling_defaults[name] for name in ("temperature", "top_p")}
        self._head = echoed | {name: _echo(name, fields[name]) for name in echoed if fields.get(name) is not None}
        self._head |= head | {"object": "response", "created_at": int(time.time())}
        self._head |= {"model": manager.args.model_name, "truncation": "disabled"}
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the finished items
        self._text_item: TextItem | None = None
        self._logprobs: list[Scored] = []  # of every token so far

    def whole(self, updates: Sequence[ChatUpdate]) -> Json:
        (update,) = updates
        response: Json = self.events(update)[-1]["response"]
        return response

    def opening(self) -> list[Json]:
        return [self._response_event("created", "in_progress"), *self.keep_alive()]

    def keep_alive(self) -> list[Json]:
        return [] if self.final else [self._response_event("in_progress", "in_progress")]

    def events(self, update: ChatUpdate) -> list[Json]:
        events = []
        self._logprobs += zip(update.delta.token_ids, map(msgspec.msgpack.encode, update.delta.logprobs))
        for part in update.parts:
            events += self._add(part)
        if update.finish:
            events += self._finish(update.finish)
        return events

    def failure(self, error: ApiError) -> list[Json]:
        """Some clients look for the first of these, and some for the second."""
        closing = self._close_text("incomplete")
        cause = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": str(error)}
        event = {"type": "error", "sequence_number": next(self._numbers), "param": None} | cause
        return [*closing, event | openai_error(error), self._last_event("failed", error=cause)]

    def cancelled(self) -> Json:
        """The response as it stands, when its client has left."""
        self._close_text("incomplete")
        response: Json = self._last_event("cancelled")["response"]
        return response

    def _add(self, part: ReplyPart) -> list[Json]:
        if isinstance(part, ToolCall):
            return self._close_text("completed") + self._add_call(part)
        events, is_reasoning = [], isinstance(part, Reasoning)
        if self._text_item is None or self._text_item.is_reasoning != is_reasoning:
            events += self._close_text("completed")
            self._text_item = TextItem(
                is_reasoning, ("rs_" if is_reasoning else "msg_") + uuid.uuid4().hex, self._entries
            )
            events.append(self._item_event("output_item.added", item=self._text_item.item("in_progress")))
            events.append(self._text_event(self._text_item, "content_part.added", part=self._text_item.part()))
        item, text = self._text_item, part.text if isinstance(part, Reasoning) else part
        item.pieces.append(text)
        delta = self._text_event(item, f"{item.kind}.delta", delta=text)
        if not is_reasoning:
            start = self._sample.reasoning_tokens + len(item.logprobs)
            scored = self._logprobs[start : self._sample.text_end]
            delta["logprobs"] = self._entries(scored)
            item.logprobs += scored
        return [*events, delta]

    def _entries(self, scored: list[Scored]) -> object:
        """Of the tokens that `scored` has now."""
        return self._listing(logprob_entry(self._tokenizer, token, _unpack(packed)) for token, packed in scored.copy())

    def _add_call(self, call: ToolCall) -> list[Json]:
        fields = self._options.call_fields.get(call.name) or {"type": "function_call", "name": call.name}
        key = CALL_ID_PREFIXES[fields["type"]] + uuid.uuid4().hex
        item, opened = fields | {"id": key, "call_id": call.id, "status": "completed"}, {"status": "in_progress"}
        if fields["type"] == "tool_search_call":
            added = self._item_event("output_item.added", item=item | opened | {"arguments": {}})
            return [added, self._close_item(item | {"arguments": orjson.Fragment(call.arguments)})]
        is_custom = fields["type"] == "custom_tool_call"
        name, text = ("input", _custom_input(call.arguments)) if is_custom else ("arguments", call.arguments)
        return [
            self._item_event("output_item.added", item=item | opened | {name: ""}),
            self._item_event(f"{fields['type']}_{name}.delta", item_id=key, delta=text),
            self._item_event(f"{fields['type']}_{name}.done", item_id=key, name=fields["name"], **{name: text}),
            self._close_item(item | {name: text}),
        ]

    def _close_text(self, status: str) -> list[Json]:
        item, self._text_item = self._text_item, None
        if item is None:
            return []
        part = item.part()
        is_sealed = item.is_reasoning and self._options.seals_reasoning
        sealed = {"encrypted_content": seal_reasoning(part["text"])} if is_sealed else {}
        logprobs = {} if item.is_reasoning else {"logprobs": part["logprobs"]}
        return [
            self._text_event(item, f"{item.kind}.done", text=part["text"], **logprobs),
            self._text_event(item, "content_part.done", part=part),
            self._close_item(item.item(status) | sealed),
        ]

    def _close_item(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._output.append(item)
        return event

    def _finish(self, reason: FinishReason) -> list[Json]:
        sample, status = self._sample, "incomplete" if reason in ("length", "abort") else "completed"
        cached = sample.cached_tokens if self._report_cache else 0
        usage = {
            "input_tokens": len(sample.prepared.input_ids),
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": sample.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": sample.reasoning_tokens},
            "total_tokens": len(sample.prepared.input_ids) + sample.completion_tokens,
        }
        fields = routing_extension(sample) | dropped_calls_extension(sample) | {"usage": usage}
        if reason == "length":
            fields["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*self._close_text(status), self._last_event(status, **fields)]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response_event(self, kind: str, status: str, **fields: object) -> Json:
        blank = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._event(kind, response=self._head | blank | {"status": status, "output": [*self._output], **fields})

    def _last_event(self, status: str, **fields: object) -> Json:
        event = self._response_event(status, status, **fields)
        self.final = event["response"]
        return event

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, output_index=len(self._output), **fields)

    def _text_event(self, item: TextItem, kind: str, **fields: object) -> Json:
        return self._item_event(kind, item_id=item.id, content_index=0, **fields)


def _custom_input(arguments: str) -> str:
    """The one parameter of a custom tool. If the model wrote others instead, the client gets them all, as JSON."""
    text = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw]).get("input")
    return msgspec.json.decode(text, type=str) if text and bytes(text).startswith(b'"') else arguments


def _echo(name: str, value: object) -> orjson.Fragment:
    """Encoded once and at the start, since the encoder takes less nesting than the decoder."""
    try:
        return orjson.Fragment(orjson.dumps(value))
    except orjson.JSONEncodeError:
        raise RequestError(f"`{name}` is nested too deeply.") from None
