"""The tiny DeepSeek-V4 checkpoint, which is written when it is first asked for, and transformers' outputs for it."""

import atexit
import functools
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from testkit.fixtures import REPOSITORY, Golden
from testkit.make_fixture import write_json
from testkit.make_v4_fixture import Shape, build_config, write_checkpoint

_GOLDEN = json.loads((REPOSITORY / "test" / "fixtures" / "v4-golden.json").read_text(encoding="utf-8"))
V4_GOLDENS = {
    prompt["name"]: Golden(prompt["name"], "v4", prompt["input_ids"], **prompt["exact"], routed_experts=[])
    for prompt in _GOLDEN["prompts"]
}

# The published sizes, with DSpark.
FLASH = Shape(
    vocab=129280,
    hidden=4096,
    heads=64,
    head_dim=512,
    q_rank=1024,
    o_groups=8,
    o_rank=1024,
    expert_width=2048,
    experts=256,
    experts_per_token=6,
    hash_layers=3,
    window=128,
    ratios=(0, 0, *[4, 128] * 20, 4),
    index_heads=64,
    index_dim=128,
    index_topk=512,
    yarn_base_length=65536,
    markov_rank=256,
)
PRO = replace(
    FLASH,
    hidden=7168,
    heads=128,
    q_rank=1536,
    o_groups=16,
    expert_width=3072,
    experts=384,
    ratios=(128, 128, *[4, 128] * 29, 4),
    index_topk=1024,
    routed_scale=2.5,
    markov_rank=512,
)


@functools.cache
def v4_checkpoint(shape=Shape(), seed=_GOLDEN["seed"]):  # noqa: B008
    """A folder that lasts as long as this process. It is shared, so leave it unchanged."""
    folder = Path(tempfile.mkdtemp(prefix="v4-tiny-"))
    atexit.register(shutil.rmtree, folder)
    digest = write_checkpoint(folder, shape, seed)
    if (shape, seed) == (Shape(), _GOLDEN["seed"]):
        assert digest == _GOLDEN["checkpoint_sha256"], "the checkpoint is not the one that the goldens are of"
    return folder


def write_v4_config(folder, shape, **changes):
    """A config alone, for `--load-format dummy` and `plan`. A change of None leaves a field out."""
    config = build_config(shape, SimpleNamespace(token_to_id=lambda _: shape.vocab - 1)) | changes
    write_json(Path(folder) / "config.json", {name: value for name, value in config.items() if value is not None})
    return Path(folder)
