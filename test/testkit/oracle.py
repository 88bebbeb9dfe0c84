"""Goldens made by the plain model, for prompts, checkpoints and modes that the reference's goldens do not cover."""

import contextlib
import functools
import random
import tempfile
from pathlib import Path

import torch

from testkit.fixtures import TINY_CHECKPOINT, Golden
from testkit.make_fixture import Shape, write_checkpoint
from testkit.plain_model import PlainModel

NEAR_TIE = 1e-5  # float32 implementations differ by about 1e-6 here, so a narrower cut could fall either way

_UNUSED_PARTS = {"draft_stages": 1, "draft_experts": 2, "vit_layers": 1, "vit_hidden": 32, "vit_width": 32}

# No size is a power of two. Engram sits in the first layer and above the last KV source.
NARROW = Shape(
    vocab=701,
    hidden=96,
    heads=6,
    head_dim=96,
    rope_dim=24,
    q_rank=96,
    o_groups=3,
    o_rank=96,
    expert_width=160,
    experts=7,
    experts_per_token=2,
    window=11,
    yarn_base_length=600,
    ratios=(0, 2, 2, 1, 1, 1, 1),
    kv_sources=(1, 3),
    index_sources=(1, 3, 5),
    index_heads=6,
    index_dim=96,
    index_topk=10,
    candidate_source=3,
    candidate_blocks=5,
    candidate_block_size=5,
    engram_layers=(0, 5),
    engram_ngram=3,
    engram_heads=3,
    engram_dim=96,
    engram_buckets=61,
    **_UNUSED_PARTS,
)

# Groups of four, a window-only layer among the others, a last KV source that pools, and a window wider than a page.
POOLED = Shape(
    vocab=515,
    hidden=160,
    heads=10,
    head_dim=64,
    rope_dim=16,
    q_rank=32,
    o_groups=2,
    o_rank=48,
    expert_width=96,
    experts=20,
    experts_per_token=5,
    window=21,
    yarn_base_length=256,
    ratios=(4, 4, 0, 2, 2, 2),
    kv_sources=(0, 3),
    index_sources=(0, 1, 3, 4),
    index_heads=4,
    index_dim=32,
    index_topk=24,
    candidate_source=3,
    candidate_blocks=3,
    candidate_block_size=12,
    engram_layers=(2,),
    engram_ngram=5,
    engram_heads=2,
    engram_dim=32,
    engram_buckets=211,
    attention_gain=(0.45, 0.35, 0.75, 0.75, 0.75),
    **_UNUSED_PARTS,
)


@contextlib.contextmanager
def temporary_checkpoint(shape):
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), shape, seed=7)
        yield Path(folder)


@functools.cache
def tiny_model():
    return PlainModel(TINY_CHECKPOINT)


def follow(model, prompt, output_ids, bounded=False):
    """What the model gives for `prompt`, judged along a reply's `output_ids`.

    Each greedy id is the model's choice after the reply's earlier tokens. So if the two lists are equal, the reply is
    the model's greedy path, and one pass has shown it.
    """
    ids, last = [*prompt, *output_ids[:-1]], len(prompt) - 1
    result = model.run(ids, bounded=len(prompt) if bounded else None)
    logprobs = result.logprobs
    best, best_ids = logprobs[last:].topk(2)
    return Golden(
        name=f"{len(prompt)} tokens (smallest gap {result.smallest_gap:.1e})",
        group="plain",
        input_ids=list(prompt),
        next_logprobs=logprobs[torch.arange(last), torch.tensor(prompt)[1:]].tolist(),
        greedy_ids=best_ids[:, 0].tolist(),
        greedy_logprobs=best[:, 0].tolist(),
        greedy_margins=(best[:, 0] - best[:, 1]).tolist(),
        routed_experts=result.experts.tolist(),
    )


def random_prompt(model, length, seed):
    """Ordinary tokens only: the tokenizers keep their control tokens at both ends of the vocabulary."""
    return random.Random(f"{length} {seed}").choices(range(3, model.config.vocab_size - 32), k=length)


def make_golden(model, length, new_tokens):
    """A random prompt and its greedy continuation, with no near-tie at any top-k cut or greedy choice."""
    prompt = random_prompt(model, length, seed=0)
    for attempt in range(1, 100):
        ids, result = list(prompt), model.run(prompt)
        while result.smallest_gap >= NEAR_TIE and len(ids) < length + new_tokens - 1:
            ids.append(result.logits[-1].argmax().item())
            result = model.run(ids)
        ties = (result.gaps < NEAR_TIE).nonzero()[:, 0].tolist()
        if not ties:
            golden = follow(model, prompt, [*ids[length:], result.logits[-1].argmax().item()])
            if min(golden.greedy_margins) > 1e-3:
                return golden
        redrawn = min([*ties, length - 1])  # the model is causal, so everything before this position stays clear
        prompt[redrawn] = random_prompt(model, length, attempt)[redrawn]
    raise AssertionError(f"found no prompt of {length} tokens without a near-tie")
