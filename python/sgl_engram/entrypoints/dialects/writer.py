"""The interface of a protocol's reply writer, and reply fields that several protocols share."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from sgl_engram.frontend.chat_stream import ChatStream, ChatUpdate
from sgl_engram.frontend.errors import ApiError, ContextOverflowError
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.sample import Sample
from sgl_engram.frontend.tokenizer import Tokenizer
from sgl_engram.protocol.messages import TokenLogprobs

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


class ReplyWriter(Protocol):
    """Formats one reply, either whole or as events."""

    def whole(self, updates: Sequence[ChatUpdate]) -> Json: ...

    def opening(self) -> list[Json]:
        """The first events of a stream, which are sent before any token."""

    def events(self, update: ChatUpdate) -> list[Json]: ...

    def keep_alive(self) -> list[Json]:
        """Events that add nothing to the reply. Clients' idle timers ignore comment lines."""

    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has failed."""


async def full_reply(generation: Generation, writer: ReplyWriter) -> Json:
    updates = await ChatStream(generation).whole()
    return await generation.written(lambda: writer.whole(updates))


async def event_batches(generation: Generation, writer: ReplyWriter) -> AsyncIterator[list[Json]]:
    """Yields the events that are ready together, and raises no `ApiError`."""
    yield writer.opening()
    try:
        async for updates in ChatStream(generation).updates():
            yield [event for update in updates for event in writer.events(update)]
    except ApiError as error:
        yield writer.failure(error)


def openai_error(error: ApiError) -> Json:
    """Both SGLang's clients and OpenAI's can read this."""
    kind = ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else error.status
    return {"error": {"message": str(error), "type": kind, "code": code}}


def completion_usage(samples: Sequence[Sample], report_cache: bool) -> Json:
    """A prompt counts once, however many samples it has."""
    firsts = {id(sample.prepared): sample for sample in reversed(samples)}.values()
    prompt = sum(len(sample.prepared.input_ids) for sample in firsts)
    completion = sum(sample.completion_tokens for sample in samples)
    usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    if report_cache:
        usage["prompt_tokens_details"] = {"cached_tokens": sum(sample.cached_tokens for sample in firsts)}
    return usage


def routing_extension(sample: Sample) -> Json:
    routed_experts = sample.routed_experts()
    return {} if routed_experts is None else {"sglext": {"routed_experts": routed_experts}}


def dropped_calls_extension(sample: Sample) -> Json:
    return {"dropped_tool_calls": sample.dropped_calls} if sample.ending and sample.dropped_calls else {}


def logprob_entry(tokenizer: Tokenizer, token: int, scores: TokenLogprobs) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": tokenizer.token_name(token), "bytes": list(tokenizer.token_bytes(token)), "logprob": logprob}

    return entry(token, scores.logprob) | {"top_logprobs": list(map(entry, scores.top_ids, scores.top_logprobs))}
