"""Finding a checkpoint and reading its `config.json`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import RankLayout, divisors
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.vision import VisionConfig

FAMILIES = {"DeepseekV41ForCausalLM": DeepseekV41Config}

_MOST_RANKS = 64  # that an error message suggests
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class ModelConfig:
    """What the engine knows of any model. Only `models/` looks inside `family`."""

    path: Path
    tokenizer_file: Path | None  # None: requests and replies are token ids
    architectures: list[str]
    model_type: str
    context_len: int
    eos_token_ids: tuple[int, ...]
    family: DeepseekV41Config
    image_token_id: int | None = None
    ngram_embedding_n: int = 0  # the longest n-gram of an n-gram input embedding, which Engram is not

    @classmethod
    def load(cls, args: ServerArgs) -> Self:
        dummy = args.load_format == "dummy"
        path = _fetch(args.model_path, ["*.json"])
        file = path / "config.json"
        raw = read_json(file)
        architectures = raw.get("architectures") or []
        known = [FAMILIES[name] for name in FAMILIES if isinstance(architectures, list) and name in architectures]
        if not known:
            raise StartupError(f"{file}: architecture {architectures} is not one of {', '.join(FAMILIES)}")
        text = raw.get("text_config") or raw
        try:
            present = {key: value for key, value in msgspec.convert(text, dict[str, Any]).items() if value is not None}
            vision = None if args.language_only else raw.get("vision_config")
            served = {"vision": vision} | _drafting(args, present)
            family = msgspec.convert(present | served, known[0], strict=False)
            image_token_id = msgspec.convert(raw.get("image_token_id"), int if vision else int | None)
            eos = msgspec.convert(raw.get("eos_token_id", present.get("eos_token_id")), int | list[int] | None)
        except msgspec.ValidationError as error:
            raise StartupError(f"{file}: {error}") from None

        _check_division(family, args.layout(0))
        longest = family.max_position_embeddings
        if (args.context_length or 0) > longest:
            raise StartupError(f"--context-length {args.context_length} exceeds the model's {longest}")
        tokenizer_file = _find_tokenizer(args.tokenizer_path, path)
        if tokenizer_file is None and not dummy:
            raise StartupError(f"{path} has no tokenizer.json; name one with --tokenizer-path")
        return cls(
            path=path if dummy else _fetch(args.model_path, ["*.json", "*.safetensors"]),  # only now, as they are large
            tokenizer_file=tokenizer_file,
            architectures=architectures,
            model_type=str(raw.get("model_type") or ""),
            context_len=args.context_length or longest,
            eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
            family=family,
            image_token_id=image_token_id,
        )

    @property
    def vocab_size(self) -> int:
        return self.family.vocab_size

    @property
    def num_layers(self) -> int:
        return self.family.num_hidden_layers

    @property
    def experts_per_token(self) -> int:
        return self.family.num_experts_per_tok

    @property
    def vision(self) -> VisionConfig | None:
        """None if images are not served."""
        return self.family.vision

    @property
    def drafts(self) -> int:
        """The most in a step; 0 without speculation."""
        return self.family.drafts

    @property
    def use_engram(self) -> bool:
        return bool(self.family.engram_layer_ids)

    @property
    def use_ngram_embedding(self) -> bool:
        return self.ngram_embedding_n > 0


def read_json(file: Path) -> dict[str, Any]:
    """The object in a JSON file, in any of the encodings that editors save."""
    try:
        value = json.loads(file.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{file} does not hold a JSON object")
    return value


def _drafting(args: ServerArgs, text: dict[str, Any]) -> dict[str, Any]:
    if args.disaggregation_mode == "prefill":  # it never drafts, but its decode server may
        return {"drafts": 0, "draft_context": bool(text.get("dspark_block_size"))}
    if args.speculative_algorithm == "none":
        return {"drafts": 0, "draft_context": False}
    return {"drafts": args.speculative_dspark_block_size or text.get("dspark_block_size") or 1, "draft_context": True}


def _check_division(family: DeepseekV41Config, asked: RankLayout) -> None:
    if family.divides(asked):
        return
    sizes = [size for size in range(1, _MOST_RANKS + 1) if family.divides(RankLayout(0, size))]
    with_groups = [size for size in divisors(asked.tp_size) if family.divides(RankLayout(0, asked.tp_size, 1, size))]
    sets = [size for size in divisors(asked.tp_size) if family.divides(RankLayout(0, size, size, size))]
    others = f"; this one with --attn-dp-size {with_groups} and --ep-size {sets}" if with_groups else ""
    raise StartupError(
        f"The model cannot be divided as --tp-size {asked.tp_size} --ep-size {asked.ep_size} --attn-dp-size "
        f"{asked.dp_size}. A --tp-size of {sizes} divides it{others}."
    )


def _find_tokenizer(named: str | None, model_folder: Path) -> Path | None:
    if named is None:
        file = model_folder / "tokenizer.json"
        return file if file.is_file() else None
    file = Path(named).expanduser()
    if not file.is_file():
        file = _fetch(named, ["tokenizer*.json"]) / "tokenizer.json"
    if not file.is_file():
        raise StartupError(f"--tokenizer-path {named} has no tokenizer.json")
    return file


def _fetch(name: str, patterns: list[str]) -> Path:
    """The local folder for a path or a hub name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not _HUB_NAME.fullmatch(name):
        raise StartupError(f"{name} is neither a folder nor a hub name such as owner/model")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise StartupError(f"{name} is not a folder, and downloading it from the hub failed: {error}") from None
