"""The v41-tiny checkpoint and its goldens. `test/fixtures/v41-tiny/README.md` describes every field.

Only `golden_tensors` needs torch, so tests of the front process stay quick.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
TINY_CHECKPOINT = REPOSITORY / "test" / "fixtures" / "v41-tiny" / "checkpoint"
TINY_GOLDEN = TINY_CHECKPOINT.with_name("golden")
EXACT_TOLERANCE = 2e-4


@dataclass(frozen=True)
class Golden:
    """What a model computes from one prompt of N tokens, continued greedily for G more."""

    name: str
    group: str  # short, long or image
    input_ids: list[int]
    next_logprobs: list[float]  # [N - 1]: entry i scores token i + 1
    greedy_ids: list[int]  # [G]
    greedy_logprobs: list[float]  # [G]
    greedy_margins: list[float]  # [G]
    routed_experts: list[list[list[int]]]  # [N + G - 1, layers, experts per token], ascending


@functools.cache
def golden_json(name):
    """`manifest`, `plain` or `engram_real_size`. The result is shared, so leave it unchanged."""
    return json.loads((TINY_GOLDEN / f"{name}.json").read_text(encoding="utf-8"))


@functools.cache
def golden_tensors(name="exact"):
    """`exact`, `released` or `inputs`, as a dict with keys such as `len17.index_picks`."""
    from safetensors.torch import load_file

    return load_file(TINY_GOLDEN / f"{name}.safetensors")


def text_goldens(tier="exact"):
    """Every prompt without an image, by name."""
    return {
        prompt["name"]: Golden(prompt["name"], prompt["group"], prompt["input_ids"], **prompt[tier])
        for prompt in golden_json("plain")["prompts"]
        if prompt["group"] != "image"
    }


def tolerances(tier):
    return golden_json("manifest")["tolerances"][tier]
