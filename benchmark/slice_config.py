"""Write flash-slice: the published config, cut down until one H100 holds its random weights.

python -m benchmark.slice_config FOLDER
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.layers.engram.layout import is_prime

PUBLISHED = Path(__file__).with_name("v41-flash.config.json")
FLASH_SLICE = {"n_routed_experts": 48, "engram_vocab_size": 1_355_000}
SERVED: dict[str, Any] = {"load_format": "dummy", "language_only": True, "engram_config": '{"placement": "cpu"}'}


def write_config(folder: Path, **changes: Any) -> Path:
    """Flash-slice with further `changes` to its text config. The tables' sizes follow from the other fields."""
    config = json.loads(PUBLISHED.read_text())
    text = config["text_config"]
    text |= FLASH_SLICE | changes
    primes = filter(is_prime, itertools.count(text["engram_vocab_size"]))
    columns = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"]
    text["engram_num_embeddings"] = [sum(itertools.islice(primes, columns)) for _ in text["engram_layer_ids"]]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def slice_settings(changes: dict[str, Any] | None = None, **flags: Any) -> tuple[ServerArgs, ModelConfig]:
    with tempfile.TemporaryDirectory() as folder:
        args = ServerArgs(model_path=str(write_config(Path(folder), **changes or {})), **SERVED | flags)
        return args, ModelConfig.load(args)


if __name__ == "__main__":
    write_config(Path(sys.argv[1]))
