"""Generating with each variant, and scoring every reply on a plainer one.

Two replies can be compared only until they part. So the plainer variant instead scores each reply's own tokens, in one
forward over the prompt and the reply.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.same_bits import why_bits_vary
from sgl_engram.entrypoints.engine import Engine
from sgl_engram.entrypoints.verify.variants import BASELINES, NEED_KERNELS, Variant


@dataclass(frozen=True)
class Reply:
    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]


@dataclass(frozen=True)
class Difference:
    """Between the logprobs that a variant gave its tokens, and those that a plainer one gives them."""

    feature: str
    means: dict[int, float]  # by the prompts' length
    largest: float
    same_bits: bool | None = None  # in tokens and logprobs; None where that is not promised


def compare(
    variants: Sequence[Variant],
    config: ModelConfig,
    prompts: Sequence[list[int]],
    new_tokens: int,
    announce: Callable[[str], None],
) -> tuple[list[Difference], str]:
    """Also returns the kind of device that the servers took.

    One runs at a time. The operator's own goes first, so that a flag which cannot work fails early. Replies wait to be
    scored by the next baseline, which is the plainest variant that should round as they did.
    """
    remaining, found, unscored = list(variants), list[Difference](), dict[str, list[Reply]]()
    while remaining:
        variant = remaining.pop()
        announce(variant.feature)
        with Engine(**vars(variant.args)) as engine:
            info = engine.get_server_info()
            device, providers = info["device"], set(info["chosen_kernels"].values())
            if providers == {"reference"}:  # so this server is also the variant without those features
                *remaining, variant = [each for each in (*remaining, variant) if each.feature not in NEED_KERNELS]
            if variant.feature not in BASELINES:
                if not variant.args.disable_radix_cache:
                    _generate(engine, [prompt[: len(prompt) * 2 // 3 + 1] for prompt in prompts], 1)
                unscored[variant.feature] = _generate(engine, prompts, new_tokens)
                continue
            together, due = _generate(engine, prompts, new_tokens) if remaining or not found else [], None
            if not found:
                alone = [reply for prompt in prompts for reply in _generate(engine, [prompt], new_tokens)]
                unscored |= {"batching": together, "plain decoding": alone}
                due = None if why_bits_vary(config, device, providers) else alone
            found += _differences(engine, unscored, due)
            unscored = {variant.feature: together}
    return found[::-1], device


def _generate(engine: Engine, prompts: Sequence[list[int]], new_tokens: int) -> list[Reply]:
    answers = engine.generate(input_ids=prompts, sampling_params=_greedy(new_tokens), return_logprob=True)
    return [
        Reply(tuple(prompt), tuple(answer["output_ids"]), _logprobs(answer, "output_token_logprobs"))
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def _score(engine: Engine, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> tuple[float, ...]:
    answer = engine.generate(
        input_ids=prompt + tokens, sampling_params=_greedy(0), return_logprob=True, logprob_start_len=len(prompt) - 1
    )
    return _logprobs(answer, "input_token_logprobs")[1:]


def _greedy(new_tokens: int) -> dict[str, Any]:
    return {"max_new_tokens": new_tokens, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True}


def _logprobs(answer: dict[str, Any], field: str) -> tuple[float, ...]:
    return tuple(logprob for logprob, *_ in answer["meta_info"][field])


def _differences(engine: Engine, by_feature: dict[str, list[Reply]], due: list[Reply] | None) -> list[Difference]:
    """With `due`, every feature must give those very replies, and scoring must give their very logprobs."""
    distinct = {(reply.prompt, reply.tokens) for replies in by_feature.values() for reply in replies}
    scores, found = {key: _score(engine, *key) for key in distinct}, []
    for feature, replies in by_feature.items():
        errors: dict[int, list[float]] = {}
        for reply in replies:
            pairs = zip(reply.logprobs, scores[reply.prompt, reply.tokens], strict=True)
            errors.setdefault(len(reply.prompt), []).extend(abs(own - plain) for own, plain in pairs)
        means = {length: statistics.fmean(values) for length, values in errors.items()}
        largest = max(map(max, errors.values()))
        found.append(Difference(feature, means, largest, None if due is None else largest == 0 and replies == due))
    return found
