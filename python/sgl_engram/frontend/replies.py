"""Replies in the shape of /generate, which `Engine` shares."""

import base64
import itertools
from array import array
from collections.abc import AsyncIterator, Callable, Iterable
from http import HTTPStatus
from typing import Any

from sgl_engram.frontend.generation import Generation, raise_if_failed
from sgl_engram.frontend.long_text import LongText
from sgl_engram.frontend.sample import Delta, Sample
from sgl_engram.frontend.tokenizer import Tokenizer
from sgl_engram.protocol.messages import TokenLogprobs

Json = dict[str, Any]
Entry = list[float | int | str | None]  # [logprob, token id, text]
Listing = Callable[[Iterable[Any]], Any]  # makes each list of logprobs: `list`, or a lazy one


class GenerateReplies:
    """Reads one generation. A batch reports a failed sample in its place, so that the others are not lost."""

    def __init__(
        self, generation: Generation, batched: bool, tokenizer: Tokenizer | None, listing: Listing = list
    ) -> None:
        self._generation = generation
        self._batched = batched
        self._tokenizer = tokenizer
        self._listing = listing
        self._latest: dict[int, Json] = {}  # by sample that has had an event: what the next one repeats

    async def whole(self) -> Json | list[Json]:
        samples = await self._generation.finished()
        replies = (self._reply(sample, is_first=True) for sample in samples)
        whole: Json | list[Json] = await self._generation.written(
            lambda: self._listing(replies) if self._batched else next(replies)
        )
        return whole

    async def events(self, incremental: bool) -> AsyncIterator[list[Json]]:
        """Yields the events that are ready together."""
        async for samples in self._generation:
            events = []
            for sample in samples:
                events.append(self._event(sample, self._reply(sample, is_first=sample.index not in self._latest)))
                self._latest[sample.index] = {} if incremental or sample.ending else events[-1]
            yield events

    def keep_alive(self) -> list[Json]:
        """An event with nothing new. SGLang's clients read every line as JSON, so a comment would fail them."""
        if (sample := next((sample for sample in self._generation.samples if not sample.ending), None)) is None:
            return []
        reply = {"text": "", "output_ids": [], "meta_info": self.meta_info(sample, Delta(), is_first=False)}
        return [self._event(sample, reply)]

    def _event(self, sample: Sample, reply: Json) -> Json:
        if earlier := self._latest.get(sample.index):
            _prepend(earlier, reply)
        return reply | {"index": sample.index} if self._batched else reply

    def _reply(self, sample: Sample, is_first: bool) -> Json:
        if not self._batched:
            raise_if_failed(sample)
        delta = sample.read()
        return {"text": delta.text, "output_ids": delta.token_ids, "meta_info": self.meta_info(sample, delta, is_first)}

    def meta_info(self, sample: Sample, delta: Delta, is_first: bool) -> Json:
        meta_info: Json = {
            "id": sample.rid,
            "finish_reason": _finish_reason(sample),
            "prompt_tokens": len(sample.prepared.input_ids),
            "completion_tokens": sample.completion_tokens,
            "cached_tokens": sample.cached_tokens,
            "reasoning_tokens": sample.reasoning_tokens,
            "weight_version": sample.weight_version,
            "num_retractions": sample.retractions,
        }
        if sample.verifies:
            meta_info["spec_verify_ct"] = sample.verifies
            meta_info["spec_accept_length"] = sample.verified_tokens / sample.verifies
        if sample.verified_drafts:
            meta_info["spec_accept_rate"] = (sample.verified_tokens - sample.verifies) / sample.verified_drafts
        if sample.prepared.logprobs:
            meta_info |= self._logprobs(sample, delta, is_first)
        if sample.prepared.prompt.return_sampling_mask:
            masks = [scores.sampling_mask for scores in delta.logprobs if scores.sampling_mask]
            meta_info["output_token_sampling_mask"] = self._listing(array("i", m.token_ids).tolist() for m in masks)
            meta_info["output_token_sampling_logprobs"] = self._listing(mask.logprob for mask in masks)
        if sample.ending and sample.prepared.prompt.sampling_params.return_top_p_token_ids:
            offsets = array("i", itertools.accumulate((len(ids) // 4 for ids in sample.mask_ids), initial=0))
            meta_info["top_p_token_ids"] = LongText.base64(memoryview(b"".join(sample.mask_ids)))
            meta_info["top_p_token_offsets"] = base64.b64encode(offsets).decode()
        if sample.ending:
            meta_info["e2e_latency"] = sample.latency
            if (routed_experts := sample.routed_experts()) is not None:
                meta_info["routed_experts"] = routed_experts
        return meta_info

    def _logprobs(self, sample: Sample, delta: Delta, is_first: bool) -> Json:
        prompt, listing = sample.prepared.prompt, self._listing
        tokenizer = self._tokenizer if prompt.return_text_in_logprobs else None

        def entry(logprob: float | None, token: int) -> Entry:
            return [logprob, token, tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else None]

        def own_logprob(score: TokenLogprobs) -> float:
            """slime compares it with its own logprob among the kept tokens."""
            mask = score.sampling_mask
            return mask.logprob if mask and prompt.sampling_params.return_top_p_token_ids else score.logprob

        def fields_for(name: str, tokens: Iterable[int], scores: Callable[[], Iterable[TokenLogprobs | None]]) -> Json:
            own = (entry(own_logprob(score) if score else None, token) for score, token in zip(scores(), tokens))
            fields: Json = {f"{name}_token_logprobs": listing(own)}
            if prompt.top_logprobs_num:
                rows = (s and [*map(entry, s.top_logprobs, s.top_ids)] for s in scores())
                fields[f"{name}_top_logprobs"] = listing(rows)
            if asked := prompt.token_ids_logprob:
                rows = (s and [*map(entry, s.asked_logprobs, asked)] for s in scores())
                fields[f"{name}_token_ids_logprobs"] = listing(rows)
            return fields

        ids, start = sample.prepared.input_ids, prompt.logprob_start_len
        unscored = [None] * (is_first and 0 <= start < len(ids))  # the first token
        scored = itertools.islice(ids, max(start, 0), None)
        inputs = fields_for(
            "input", scored, lambda: itertools.chain(unscored, delta.prompt_logprobs) if unscored else ()
        )
        return inputs | fields_for("output", delta.token_ids, lambda: delta.logprobs)


def _finish_reason(sample: Sample) -> Json | None:
    ending = sample.ending
    if ending is None:
        return None
    if ending.reason == "stop":
        return {"type": "stop", "matched": ending.matched}
    if ending.reason == "length":
        return {"type": "length", "length": sample.completion_tokens}
    error_type = HTTPStatus(ending.status).phrase.replace(" ", "") if ending.status else None
    return {"type": "abort", "message": ending.message, "status_code": ending.status, "err_type": error_type}


def _prepend(earlier: Json, event: Json) -> None:
    """Makes `event` cumulative."""
    for name in ("text", "output_ids"):
        event[name] = earlier[name] + event[name]
    for name, entries in earlier["meta_info"].items():
        if name.endswith(("_logprobs", "_sampling_mask")):
            event["meta_info"][name] = entries + event["meta_info"][name]
