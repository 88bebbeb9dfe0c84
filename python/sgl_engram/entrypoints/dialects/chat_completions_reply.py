"""Writing a reply of OpenAI's Chat Completions, which `Engine` shares."""

import time
from collections import Counter
from collections.abc import Sequence

from sgl_engram.chat.conversation import Reasoning, ToolCall
from sgl_engram.entrypoints.dialects.chat_completions_request import ChatCompletionRequest
from sgl_engram.entrypoints.dialects.fields import StreamOptions
from sgl_engram.entrypoints.dialects.writer import (
    completion_usage,
    dropped_calls_extension,
    error_body,
    logprob_entry,
    routing_extension,
)
from sgl_engram.frontend.chat_stream import ChatUpdate
from sgl_engram.frontend.errors import ApiError
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.replies import GenerateReplies, Json, Listing
from sgl_engram.frontend.sample import Sample
from sgl_engram.frontend.tokenizer_manager import TokenizerManager


class ChatCompletionWriter:
    def __init__(
        self, manager: TokenizerManager, request: ChatCompletionRequest, generation: Generation, listing: Listing = list
    ) -> None:
        self._request, self._listing = request, listing
        self._samples = generation.samples
        self._unfinished = len(self._samples)
        self._calls: Counter[int] = Counter()  # sent so far, by sample
        self._tokenizer = manager.inputs.tokenizer_for("Chat")
        self._native = GenerateReplies(generation, False, self._tokenizer, listing)
        self._report_cache = manager.args.enable_cache_report
        rid = self._samples[0].prepared.prompt.rid
        self._head = {"id": rid, "created": int(time.time()), "model": manager.args.model_name}

    def whole(self, updates: Sequence[ChatUpdate]) -> Json:
        choices = []
        for update in updates:
            fields = self._message_fields(update)
            blank = {"content": None if "tool_calls" in fields else "", "reasoning_content": None, "tool_calls": None}
            choices.append({"message": {"role": "assistant"} | blank | fields} | self._choice(update))
        reply = {"object": "chat.completion", "choices": choices, "usage": self._usage(self._samples)}
        return self._head | reply | routing_extension(self._samples[0])

    def events(self, update: ChatUpdate) -> list[Json]:
        options = self._request.stream_options or StreamOptions()
        delta = self._message_fields(update)
        for call in delta.get("tool_calls", ()):
            call["index"] = self._calls[update.sample.index]
            self._calls[update.sample.index] += 1
        if update.is_first:
            delta = {"role": "assistant", "content": ""} | delta
        chunks: list[Json] = []
        has_extras = update.delta.logprobs or self._request.return_token_ids or self._request.return_meta_info
        if delta or update.finish or has_extras:
            usage = self._usage([update.sample]) if options.continuous_usage_stats else None
            chunks.append({"choices": [{"delta": delta} | self._choice(update)], "usage": usage})
        self._unfinished -= update.finish is not None
        if not self._unfinished:
            if extension := routing_extension(self._samples[0]):
                chunks.append({"choices": []} | extension)
            if options.include_usage:
                chunks.append({"choices": [], "usage": self._usage(self._samples)})
        return [self._head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]

    def failure(self, error: ApiError) -> list[Json]:
        return [error_body(str(error), error.status)]

    def _message_fields(self, update: ChatUpdate) -> Json:
        fields: Json = {}
        for part in update.parts:
            if isinstance(part, ToolCall):
                function = {"name": part.name, "arguments": part.arguments}
                fields.setdefault("tool_calls", []).append({"id": part.id, "type": "function", "function": function})
            elif isinstance(part, Reasoning):
                fields["reasoning_content"] = part.text
            else:
                fields["content"] = part
        return fields

    def _choice(self, update: ChatUpdate) -> Json:
        sample, delta = update.sample, update.delta
        entries = (logprob_entry(self._tokenizer, *pair) for pair in zip(delta.token_ids, delta.logprobs))
        choice: Json = {
            "index": sample.index,
            "logprobs": {"content": self._listing(entries)} if sample.prepared.logprobs else None,
            "finish_reason": update.finish,
            "matched_stop": sample.ending and sample.ending.matched,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = delta.token_ids
            choice["prompt_token_ids"] = sample.prepared.input_ids if update.is_first else None
        if self._request.return_meta_info:
            choice["meta_info"] = self._native.meta_info(sample, delta, update.is_first)
        return choice | dropped_calls_extension(sample)

    def _usage(self, samples: Sequence[Sample]) -> Json:
        reasoning = {"reasoning_tokens": sum(sample.reasoning_tokens for sample in samples)}
        # SGLang has the count at the top, and OpenAI among the details.
        return completion_usage(samples, self._report_cache) | reasoning | {"completion_tokens_details": reasoning}
