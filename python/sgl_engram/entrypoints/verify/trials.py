"""Generating with each variant, and scoring every reply on the plainest.

Two replies can be compared only until they part. So the plainest configuration instead scores each reply's own tokens,
in one forward over the prompt and the reply.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sgl_engram.entrypoints.engine import Engine
from sgl_engram.entrypoints.verify.variants import Variant

_NEED_KERNELS = ("kernels", "CUDA graphs")


@dataclass(frozen=True)
class Reply:
    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    logprobs: list[float]


@dataclass(frozen=True)
class Difference:
    """Between the logprobs that a variant gave its tokens, and those that the plainest gives them."""

    feature: str
    means: dict[int, float]  # by the prompts' length
    largest: float


def compare(
    variants: Sequence[Variant], prompts: Sequence[list[int]], new_tokens: int, announce: Callable[[str], None]
) -> tuple[list[Difference], str]:
    """Also returns the kind of device that the servers took.

    One runs at a time. The operator's own goes first, so that a flag which cannot work fails early.
    """
    plain, replies, on_references = variants[0], {}, False
    for variant in reversed(variants[1:]):
        if on_references and variant.feature in _NEED_KERNELS:
            continue
        announce(variant.feature)
        with Engine(**vars(variant.args)) as engine:
            on_references = set(engine.get_server_info()["chosen_kernels"].values()) == {"reference"}
            if not variant.args.disable_radix_cache:
                _generate(engine, [prompt[: len(prompt) * 2 // 3 + 1] for prompt in prompts], 1)
            if not (on_references and variant.feature in _NEED_KERNELS):
                replies[variant.feature] = _generate(engine, prompts, new_tokens)
    announce(plain.feature)
    with Engine(**vars(plain.args)) as engine:
        device = engine.get_server_info()["device"]
        replies["batching"] = _generate(engine, prompts, new_tokens)
        replies["plain decoding"] = [reply for prompt in prompts for reply in _generate(engine, [prompt], new_tokens)]
        distinct = {(reply.prompt, reply.tokens) for each in replies.values() for reply in each}
        scores = {key: _score(engine, *key) for key in distinct}
    return [_difference(feature, each, scores) for feature, each in reversed(replies.items())], device


def _generate(engine: Engine, prompts: Sequence[list[int]], new_tokens: int) -> list[Reply]:
    answers = engine.generate(input_ids=prompts, sampling_params=_greedy(new_tokens), return_logprob=True)
    return [
        Reply(tuple(prompt), tuple(answer["output_ids"]), _logprobs(answer, "output_token_logprobs"))
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def _score(engine: Engine, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> list[float]:
    answer = engine.generate(
        input_ids=prompt + tokens, sampling_params=_greedy(0), return_logprob=True, logprob_start_len=len(prompt) - 1
    )
    return _logprobs(answer, "input_token_logprobs")[1:]


def _greedy(new_tokens: int) -> dict[str, Any]:
    return {"max_new_tokens": new_tokens, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True}


def _logprobs(answer: dict[str, Any], field: str) -> list[float]:
    return [logprob for logprob, *_ in answer["meta_info"][field]]


def _difference(
    feature: str, replies: list[Reply], scores: dict[tuple[tuple[int, ...], tuple[int, ...]], list[float]]
) -> Difference:
    errors: dict[int, list[float]] = {}
    for reply in replies:
        pairs = zip(reply.logprobs, scores[reply.prompt, reply.tokens], strict=True)
        errors.setdefault(len(reply.prompt), []).extend(abs(own - plain) for own, plain in pairs)
    means = {length: statistics.fmean(values) for length, values in errors.items()}
    return Difference(feature, means, max(map(max, errors.values())))
