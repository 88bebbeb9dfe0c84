"""OpenAI's /v1/completions and /v1/models."""

import itertools
import time
import uuid
from array import array
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from sgl_engram.entrypoints.dialects.fields import (
    NATIVE_LOGPROBS,
    SHARED_FIELDS,
    Format,
    StreamOptions,
    answer_format,
    sampling_options,
)
from sgl_engram.entrypoints.dialects.writer import completion_usage, routing_extension
from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.entrypoints.http.lazy_json import LazyList
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.generation import Generation, raise_if_failed
from sgl_engram.frontend.input_processor import PreparedPrompt
from sgl_engram.frontend.long_text import LongText
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import (
    UNSUPPORTED_INPUTS,
    Prompt,
    TopLogprobs,
    checked,
    parse_generate,
    refuse_unserved,
    refuse_unsupported,
)
from sgl_engram.frontend.sample import Delta, Sample
from sgl_engram.frontend.thread_pools import in_thread
from sgl_engram.frontend.tokenizer import Detokenizer, Tokenizer
from sgl_engram.frontend.tokenizer_manager import TokenizerManager
from sgl_engram.protocol.messages import TokenLogprobs

DEFAULT_NEW_TOKENS = 16


class CompletionRequest(Struct):
    """The fields that /generate lacks, or names otherwise."""

    prompt: str | list[Any]
    response_format: Format | None = None
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False


async def models(manager: TokenizerManager, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": [_model_card(manager)]})


async def model(manager: TokenizerManager, exchange: Exchange) -> None:
    card, name = _model_card(manager), exchange.path["id"]
    if name != card["id"]:
        raise RequestError(f"No model is named {name[:100]!r}. This server has {card['id']!r}.", 404)
    await exchange.reply(card)


def _model_card(manager: TokenizerManager) -> Json:
    name = manager.args.model_name
    # Routers recognise the dialect by `owned_by`.
    card = {"id": name, "object": "model", "created": 0, "owned_by": "sglang", "root": name}
    return card | {"max_model_len": manager.config.context_len}


async def completions(manager: TokenizerManager, exchange: Exchange) -> None:
    request = checked(exchange.fields, CompletionRequest)
    prompts = await in_thread(_prompts, request, exchange.fields)
    if request.echo or request.logprobs is not None:
        manager.inputs.tokenizer_for("`echo` or `logprobs`")
    with await manager.submit(prompts, DEFAULT_NEW_TOKENS, exchange.bootstrap) as generation:
        if request.echo or len(generation.samples) > 1:
            replies = await in_thread(CompletionReplies, manager, request, generation)
        else:
            replies = CompletionReplies(manager, request, generation)
        if request.stream:
            await exchange.stream(replies.chunks(), replies.keep_alive)
        else:
            await exchange.reply(await replies.whole())


def _prompts(request: CompletionRequest, fields: Json) -> list[Prompt]:
    refuse_unsupported(fields, (*UNSUPPORTED_INPUTS, *NATIVE_LOGPROBS, "image_data", "custom_params"))
    refuse_unserved(fields, (*SHARED_FIELDS, *request.__struct_fields__))
    answer = answer_format("response_format", request.response_format)
    is_text = isinstance(request.prompt, str) or any(isinstance(first, str) for first in request.prompt[:1])
    body = {name: fields.get(name) for name in SHARED_FIELDS} | {
        "text" if is_text else "input_ids": request.prompt,
        "sampling_params": sampling_options(fields, answer),
        "return_logprob": request.logprobs is not None,
        "top_logprobs_num": request.logprobs,
        "logprob_start_len": 0 if request.echo else -1,
    }
    prompts = parse_generate(body).prompts
    n = prompts[0].sampling_params.n
    if request.best_of not in (None, 1, n):
        raise RequestError("`best_of` is not supported by this server, unless it equals `n`.")
    if n * len(prompts) > 1 and any(prompt.return_routed_experts for prompt in prompts):
        raise RequestError("A completion has room for the routed experts of one choice only. Use /generate for more.")
    return prompts


class Echo:
    """A prompt's text and, if logprobs are asked for, where each token begins in it. This is slow for a long one."""

    def __init__(self, prepared: PreparedPrompt, tokenizer: Tokenizer) -> None:
        self.text = prepared.prompt.text or tokenizer.decode(prepared.input_ids, skip_special_tokens=False)
        ids = prepared.input_ids if prepared.logprobs else ()
        offsets = _offsets(ids, Detokenizer(tokenizer, skip_special_tokens=False), 0)
        added = max(offsets.pop() - len(self.text), 0)  # by the tokenizer, such as BOS, which takes no room in the text
        self.offsets = array("q", (max(offset - added, 0) for offset in offsets))


class CompletionReplies:
    def __init__(self, manager: TokenizerManager, request: CompletionRequest, generation: Generation) -> None:
        self._options = request.stream_options or StreamOptions()
        self._generation = generation
        self._report_cache = manager.args.enable_cache_report
        tokenizer, prompts = manager.tokenizer, {id(sample.prepared): sample.prepared for sample in generation.samples}
        echoes = {key: Echo(prepared, tokenizer) for key, prepared in prompts.items() if request.echo and tokenizer}
        self._choices = [
            Choice(sample, request, tokenizer, echoes.get(id(sample.prepared))) for sample in generation.samples
        ]
        self._head = {
            "id": generation.samples[0].rid if len(self._choices) == 1 else uuid.uuid4().hex,
            "object": "text_completion",
            "created": int(time.time()),
            "model": manager.args.model_name,
        }

    async def whole(self) -> Json:
        await self._generation.succeeded()
        choices = LazyList(choice.read() for choice in self._choices)
        return (
            self._head
            | {"choices": choices, "usage": self._usage(self._generation.samples)}
            | routing_extension(self._generation.samples[0])
        )

    async def chunks(self) -> AsyncIterator[list[Json]]:
        yield self.keep_alive()
        async for samples in self._generation:
            yield [self._chunk(sample, self._choices[sample.index].read()) for sample in samples]
        if extension := routing_extension(self._generation.samples[0]):
            yield [self._head | {"choices": []} | extension]
        if self._options.include_usage:
            yield [self._head | {"choices": [], "usage": self._usage(self._generation.samples)}]

    def keep_alive(self) -> list[Json]:
        waiting = next((sample for sample in self._generation.samples if not sample.ending), None)
        return [self._chunk(waiting, self._choices[waiting.index].empty())] if waiting else []

    def _chunk(self, sample: Sample, choice: Json) -> Json:
        usage = self._usage([sample]) if self._options.continuous_usage_stats else None
        return self._head | {"choices": [choice], "usage": usage}

    def _usage(self, samples: Sequence[Sample]) -> Json:
        return completion_usage(samples, self._report_cache)


class Choice:
    """Renders what is new in one sample."""

    def __init__(
        self, sample: Sample, request: CompletionRequest, tokenizer: Tokenizer | None, echo: Echo | None
    ) -> None:
        self._sample, self._echo = sample, echo
        self._request = request
        self._tokenizer = tokenizer
        self._is_first = True
        self._characters = 0  # that the tokens so far spell
        skip_special_tokens = sample.prepared.prompt.sampling_params.skip_special_tokens
        self._speller = Detokenizer(tokenizer, skip_special_tokens) if tokenizer else None

    def read(self) -> Json:
        raise_if_failed(self._sample)
        is_first, self._is_first = self._is_first, False
        return self._render(self._sample.read(), is_first)

    def empty(self) -> Json:
        return self._render(Delta(), is_first=False)

    def _render(self, delta: Delta, is_first: bool) -> Json:
        ending, echo = self._sample.ending, self._echo if is_first else None
        choice: Json = {
            "index": self._sample.index,
            "text": LongText.if_long(echo.text + delta.text) if echo else delta.text,
            "logprobs": None if self._request.logprobs is None else self._logprobs(delta, echo),
            "finish_reason": ending and ending.reason,
            "matched_stop": ending and ending.matched,
        }
        if self._request.return_token_ids or self._tokenizer is None:
            choice["token_ids"] = delta.token_ids
            choice["prompt_token_ids"] = self._sample.prepared.input_ids if is_first else None
        return choice

    def _logprobs(self, delta: Delta, echo: Echo | None) -> Json:
        assert self._tokenizer and self._speller
        name = self._tokenizer.token_name

        def scores() -> Iterator[TokenLogprobs | None]:
            return itertools.chain([None], delta.prompt_logprobs, delta.logprobs) if echo else iter(delta.logprobs)

        def after_echo(of_prompt: Iterable[int], of_reply: Iterable[int]) -> Iterator[int]:
            scored = 1 + len(delta.prompt_logprobs) if echo else 0  # an abort may leave some unscored
            return itertools.chain(itertools.islice(of_prompt, scored), of_reply)

        self._characters += len(echo.text) if echo else 0
        offsets = _offsets(delta.token_ids, self._speller, self._characters)
        self._characters = offsets.pop()
        return {
            "tokens": LazyList(map(name, after_echo(self._sample.prepared.input_ids, delta.token_ids))),
            "token_logprobs": LazyList(score and score.logprob for score in scores()),
            "top_logprobs": LazyList(s and dict(zip(map(name, s.top_ids), s.top_logprobs)) for s in scores()),
            "text_offset": LazyList(after_echo(echo.offsets if echo else (), offsets)),
        }


def _offsets(tokens: Iterable[int], speller: Detokenizer, start: int) -> "array[int]":
    """Where each token's text begins, and then where the last one's ends."""
    return array("q", itertools.accumulate((len(speller.step(token)) for token in tokens), initial=start))
