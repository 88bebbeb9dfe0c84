"""Write flash-slice: the published config, cut down until one H100 holds its random weights. Likewise for V4-Flash.

python -m benchmark.slice_config FOLDER [v4]
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from sgl_engram.configs.deepseek_v4 import DeepseekV4Config
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.layers.engram.layout import is_prime

PUBLISHED = Path(__file__).with_name("v41-flash.config.json")
FLASH_SLICE = {"n_routed_experts": 48, "engram_vocab_size": 1_355_000}
SERVED: dict[str, Any] = {"load_format": "dummy", "language_only": True, "engram_config": '{"placement": "cpu"}'}

# V4-Flash, as its differences from V4.1, with 64 of its 256 experts.
_ONLY_V41 = ("engram_", "candidate_", "kv_source_", "index_source_", "dspark_n_routed_", "dspark_num_experts_")
_V4_SLICE: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "quantization_config": DeepseekV4Config.quantization,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0, 0, 0],
    "hidden_size": 4096,
    "q_lora_rank": 1024,
    "index_n_heads": 64,
    "n_routed_experts": 64,
    "moe_intermediate_size": 2048,
    "num_hash_layers": 3,
    "rms_norm_eps": 1e-6,
    "dspark_target_layer_ids": [40, 41, 42],
}


def write_config(folder: Path, **changes: Any) -> Path:
    """Flash-slice with further `changes` to its text config. The tables' sizes follow from the other fields."""
    config = json.loads(PUBLISHED.read_text())
    text = config["text_config"]
    text |= FLASH_SLICE | changes
    primes = filter(is_prime, itertools.count(text["engram_vocab_size"]))
    columns = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"]
    text["engram_num_embeddings"] = [sum(itertools.islice(primes, columns)) for _ in text["engram_layer_ids"]]
    return _write(folder, config)


def write_v4_config(folder: Path, **changes: Any) -> Path:
    v41 = json.loads(PUBLISHED.read_text())
    shared = {name: value for name, value in v41["text_config"].items() if not name.startswith(_ONLY_V41)}
    shared |= {name: v41[name] for name in ("bos_token_id", "eos_token_id")}
    return _write(folder, shared | _V4_SLICE | changes)


def _write(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


WRITERS = {"v41": write_config, "v4": write_v4_config}  # by family


def slice_settings(
    changes: dict[str, Any] | None = None, family: str = "v41", **flags: Any
) -> tuple[ServerArgs, ModelConfig]:
    served = SERVED if family == "v41" else {"load_format": "dummy"}
    with tempfile.TemporaryDirectory() as folder:
        args = ServerArgs(model_path=str(WRITERS[family](Path(folder), **changes or {})), **served | flags)
        return args, ModelConfig.load(args)


if __name__ == "__main__":
    WRITERS[sys.argv[2] if sys.argv[2:] else "v41"](Path(sys.argv[1]))
