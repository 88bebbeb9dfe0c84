"""Finding a checkpoint and reading its `config.json`."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import msgspec

from sgl_engram.configs import hub
from sgl_engram.configs.deepseek_v4 import DeepseekV4Config
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.family import Dtype, FamilyConfig
from sgl_engram.configs.generation import GenerationConfig, SamplingDefaults
from sgl_engram.configs.llama import LlamaConfig
from sgl_engram.configs.longcat import LongcatConfig
from sgl_engram.configs.quantization import check_quantization
from sgl_engram.configs.ranks import RankLayout, divisors
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import StateSpec
from sgl_engram.configs.text_files import read_json, typed_path
from sgl_engram.configs.vision import VisionConfig

FAMILIES: dict[str, type[FamilyConfig]] = {
    "DeepseekV41ForCausalLM": DeepseekV41Config,
    "DeepseekV4ForCausalLM": DeepseekV4Config,
    "LlamaForCausalLM": LlamaConfig,
    "LongcatFlashForCausalLM": LongcatConfig,
    "LongcatFlashNgramForCausalLM": LongcatConfig,
}

_PAGE_SIZE = 64  # by default, unless the model needs more
_MAX_RANKS = 64  # that an error message suggests


class _TokenIds(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    image_token_id: int | None = None


@dataclass(frozen=True)
class ModelConfig:
    """What the engine knows of any model. Only `models/` knows the class of `family`."""

    path: Path
    tokenizer_file: Path | None  # None: requests and replies are token ids
    architectures: list[str]
    model_type: str
    context_len: int
    eos_token_ids: tuple[int, ...]
    family: FamilyConfig
    page_size: int = _PAGE_SIZE
    round_wo_a_input: bool = True
    bos_token_ids: tuple[int, ...] = ()  # one or none
    image_token_id: int | None = None
    ngram_embedding_n: int = 0  # the longest n-gram of an n-gram input embedding, which Engram is not
    sampling_defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    commit: str | None = None  # if it is from the hub

    @classmethod
    def load(cls, args: ServerArgs, config_only: bool = False) -> Self:
        """With `config_only`, neither weights nor a tokenizer need be there."""
        weightless = config_only or args.load_format == "dummy"
        path = hub.fetch(args.model_path, hub.SMALL_FILES, args.revision, args.download_dir)
        commit = args.revision if hub.is_local(args.model_path) else path.name
        file = path / "config.json"
        raw = read_json(file)
        architectures = raw.get("architectures") or []
        known = [name for name in FAMILIES if isinstance(architectures, list) and name in architectures]
        if not known:
            raise StartupError(f"{file}: architecture {architectures} is not one of {', '.join(FAMILIES)}")
        check_quantization(path, raw, FAMILIES[known[0]].quantization)
        with _blaming(file):
            fields = FAMILIES[known[0]].fields(raw, args)
            family = msgspec.convert(fields, FAMILIES[known[0]], strict=False)
            nested = {name: fields.get(name) for name in ("bos_token_id", "eos_token_id")}
            ids = msgspec.convert(nested | raw, _TokenIds, strict=False)
        if family.vision and ids.image_token_id is None:
            raise StartupError(f"{file} has a vision_config but no image_token_id")
        generation = _read_generation(path) if family.has_generation_config else GenerationConfig()

        _check_flags(known[0], family, args)
        _check_division(family, args.layout(0))
        page_size = _page_size(family, args)
        tokenizer_file = _find_tokenizer(args, path)
        if tokenizer_file is None and not weightless:
            raise StartupError(f"{path} has no tokenizer.json; name one with --tokenizer-path")
        if not weightless:  # large, so last
            hub.fetch(args.model_path, hub.ALL_FILES, commit, args.download_dir)
        return cls(
            path=path,
            tokenizer_file=tokenizer_file,
            architectures=architectures,
            model_type=str(raw.get("model_type") or ""),
            context_len=args.context_length or family.max_position_embeddings,
            eos_token_ids=_drawable([ids.eos_token_id, generation.eos_token_id], family.vocab_size),
            family=family,
            page_size=page_size,
            round_wo_a_input=family.rounds_wo_a_input if args.round_wo_a_input is None else args.round_wo_a_input,
            bos_token_ids=_drawable([ids.bos_token_id], family.vocab_size),
            image_token_id=ids.image_token_id,
            ngram_embedding_n=family.ngram_embedding_n,
            sampling_defaults=generation.sampling,
            commit=commit,
        )

    def pin(self, args: ServerArgs) -> ServerArgs:
        """The settings for ranks, which then read these very files and never ask the hub."""
        tokenizer = args.tokenizer_path and str(self.tokenizer_file)
        return replace(args, model_path=str(self.path), tokenizer_path=tokenizer, revision=self.commit)

    def dtype(self, args: ServerArgs, device: str) -> Dtype:
        """Of the activations."""
        if args.dtype != "auto":
            return args.dtype
        return self.family.cpu_dtype if device == "cpu" else "bfloat16"

    def state(self, dtype: Dtype, layout: RankLayout) -> StateSpec:
        return replace(self.family.state(packed=dtype != "float32"), share=layout.attention)

    @property
    def vocab_size(self) -> int:
        return self.family.vocab_size

    @property
    def num_layers(self) -> int:
        """Those that route tokens to experts, if any do."""
        return self.family.routed_layers

    @property
    def experts_per_token(self) -> int:
        return self.family.experts_per_token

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
        return self.family.use_engram

    @property
    def use_ngram_embedding(self) -> bool:
        return self.ngram_embedding_n > 0


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise StartupError(f"{file}: {error}") from None


def _read_generation(folder: Path) -> GenerationConfig:
    file = folder / "generation_config.json"
    with _blaming(file):
        return msgspec.convert(read_json(file) if file.exists() else {}, GenerationConfig, strict=False)


def _drawable(fields: list[int | list[int] | None], vocab_size: int) -> tuple[int, ...]:
    """The distinct ids in some fields, without placeholders such as -1."""
    ids = [token for given in fields for token in ([given] if isinstance(given, int) else given or [])]
    return tuple(dict.fromkeys(token for token in ids if 0 <= token < vocab_size))


def _check_flags(architecture: str, family: FamilyConfig, args: ServerArgs) -> None:
    needs = [
        ("--speculative-algorithm", args.speculative_algorithm != "none", "draft stages", family.draft_context),
        ("--enable-return-routed-experts", args.enable_return_routed_experts, "experts", family.experts_per_token),
        ("--ep-size", args.ep_size > 1, "experts", family.experts_per_token),
        ("--kv-cache-dtype", args.kv_cache_dtype != "auto", "an FP8 cache", family.quantised),
    ]
    for flag, given, part, present in needs:
        if given and not present:
            raise StartupError(f"{flag} needs a model with {part}, and this {architecture} has none.")
    if (args.context_length or 0) > (longest := family.max_position_embeddings):
        raise StartupError(f"--context-length {args.context_length} exceeds the model's {longest}")
    if family.tables and args.table_placement == "file" and args.load_format == "dummy":
        raise StartupError("N-gram tables cannot be read from their files with --load-format dummy, which has none.")


def _page_size(family: FamilyConfig, args: ServerArgs) -> int:
    least = family.state(packed=True).least_page_size
    if args.page_size and args.page_size % least:
        raise StartupError(f"--page-size {args.page_size} is not a multiple of the compression ratio {least}.")
    return args.page_size or math.lcm(_PAGE_SIZE, least)


def _check_division(family: FamilyConfig, asked: RankLayout) -> None:
    if family.divides(asked):
        return
    sizes = [size for size in range(1, _MAX_RANKS + 1) if family.divides(RankLayout(0, size))]
    layouts = [RankLayout(0, asked.tp_size, *pair) for pair in itertools.product(divisors(asked.tp_size), repeat=2)]
    fitting = [layout for layout in layouts if family.divides(layout)]
    groups, sets = sorted({each.dp_size for each in fitting}), sorted({each.ep_size for each in fitting})
    others = f"; this one with --attn-dp-size {groups} and --ep-size {sets}" if fitting else ""
    raise StartupError(
        f"The model cannot be divided as --tp-size {asked.tp_size} --ep-size {asked.ep_size} --attn-dp-size "
        f"{asked.dp_size}. A --tp-size of {sizes} divides it{others}."
    )


def _find_tokenizer(args: ServerArgs, model_folder: Path) -> Path | None:
    if (named := args.tokenizer_path) is None:
        file = model_folder / "tokenizer.json"
        return file if file.is_file() else None
    file = typed_path(named)
    if not file.is_file():
        folder = (
            model_folder if named == args.model_path else hub.fetch(named, hub.SMALL_FILES, None, args.download_dir)
        )
        file = folder / "tokenizer.json"
    if not file.is_file():
        raise StartupError(f"--tokenizer-path {named} has no tokenizer.json")
    return file
