"""The tiny DeepSeek-V4 checkpoint, which is written when it is first asked for, and transformers' outputs for it."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

from testkit.fixtures import REPOSITORY, Golden
from testkit.make_v4_fixture import Shape, write_checkpoint

_GOLDEN = json.loads((REPOSITORY / "test" / "fixtures" / "v4-golden.json").read_text(encoding="utf-8"))
V4_GOLDENS = {
    prompt["name"]: Golden(prompt["name"], "v4", prompt["input_ids"], **prompt["exact"], routed_experts=[])
    for prompt in _GOLDEN["prompts"]
}


@functools.cache
def v4_checkpoint(shape=Shape(), seed=_GOLDEN["seed"]):  # noqa: B008
    """A folder that lasts as long as this process. It is shared, so leave it unchanged."""
    folder = Path(tempfile.mkdtemp(prefix="v4-tiny-"))
    atexit.register(shutil.rmtree, folder)
    digest = write_checkpoint(folder, shape, seed)
    if (shape, seed) == (Shape(), _GOLDEN["seed"]):
        assert digest == _GOLDEN["checkpoint_sha256"], "the checkpoint is not the one that the goldens are of"
    return folder
