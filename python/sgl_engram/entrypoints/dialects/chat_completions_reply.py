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
    logprob_entry,
    openai_error,
    routing_extension,
)
from sgl_engram.frontend.chat_stream import ChatUpdate
from sgl_engram.frontend.errors import ApiError
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.replies import GenerateReplies, Json, Listing
from sgl_engram.frontend.sample import Delta, Sample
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
        self._chunk_head = self._head | {"object": "chat.completion.chunk"}
        self._options = request.stream_options or StreamOptions()

    def whole(self, updates: Sequence[ChatUpdate]) -> Json:
        choices = []
        for update in updates:
            fields = self._message_fields(update)
            blank = {"content": None if "tool_calls" in fields else "", "reasoning_content": None, "tool_calls": None}
            choices.append({"message": {"role": "assistant"} | blank | fields} | self._choice(update, True))
        reply = {"object": "chat.completion", "choices": self._listing(choices), "usage": self._usage(self._samples)}
        return self._head | reply | routing_extension(self._samples[0])

    def opening(self) -> list[Json]:
        return [self._empty_chunk(sample, is_opening=True) for sample in self._samples]

    def keep_alive(self) -> list[Json]:
        return [self._empty_chunk(sample, is_opening=False) for sample in self._samples if not sample.ending][:1]

    def events(self, update: ChatUpdate) -> list[Json]:
        delta = self._message_fields(update)
        for call in delta.get("tool_calls", ()):
            call["index"] = self._calls[update.sample.index]
            self._calls[update.sample.index] += 1
        chunks: list[Json] = []
        has_extras = update.delta.logprobs or self._request.return_token_ids or self._request.return_meta_info
        if delta or update.finish or has_extras:
            chunks.append(self._chunk(update.sample, {"delta": delta} | self._choice(update, False)))
        self._unfinished -= update.finish is not None
        if not self._unfinished:
            if extension := routing_extension(self._samples[0]):
                chunks.append(self._chunk_head | {"choices": []} | extension)
            if self._options.include_usage:
                chunks.append(self._chunk_head | {"choices": [], "usage": self._usage(self._samples)})
        return chunks

    def failure(self, error: ApiError) -> list[Json]:
        return [openai_error(error)]

    def _chunk(self, sample: Sample, choice: Json) -> Json:
        usage = self._usage([sample]) if self._options.continuous_usage_stats else None
        return self._chunk_head | {"choices": [choice], "usage": usage}

    def _empty_chunk(self, sample: Sample, is_opening: bool) -> Json:
        """It has every field of the other chunks, so that a client can read them all alike."""
        update = ChatUpdate(sample, Delta(), [], is_first=False, finish=None)
        delta = {"role": "assistant", "content": ""} if is_opening else {}
        return self._chunk(sample, {"delta": delta} | self._choice(update, is_opening))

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

    def _choice(self, update: ChatUpdate, with_prompt: bool) -> Json:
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
        if self._request.return_token_ids or self._request.return_prompt_token_ids:
            choice["prompt_token_ids"] = self._listing(sample.prepared.input_ids) if with_prompt else None
        if self._request.return_meta_info:
            choice["meta_info"] = self._native.meta_info(sample, delta, update.is_first)
        return choice | dropped_calls_extension(sample)

    def _usage(self, samples: Sequence[Sample]) -> Json:
        reasoning = {"reasoning_tokens": sum(sample.reasoning_tokens for sample in samples)}
        # SGLang has the count at the top, and OpenAI among the details.
        return completion_usage(samples, self._report_cache) | reasoning | {"completion_tokens_details": reasoning}
