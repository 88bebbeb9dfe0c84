"""Reading `tokenizer.json`, for each of the libraries that take one."""

from pathlib import Path
from typing import Any

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.text_files import read_json

Json = dict[str, Any]

SPACE = "▁"  # as a SentencePiece vocabulary spells it


def read_tokenizer(file: Path) -> Json:
    """The file's object, with the way of splitting text that transformers gives it."""
    spec = read_json(file) | {"padding": None, "truncation": None}
    settings = read_json(beside) if (beside := file.with_name("tokenizer_config.json")).is_file() else {}
    if not is_sentencepiece(spec):
        if not steps(spec.get("decoder"), "ByteLevel"):
            raise StartupError(
                f"{file} is neither a byte-level nor a SentencePiece tokenizer. "
                "--skip-tokenizer-init serves token ids instead."
            )
    elif str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        # Older files put a space after every special token, whatever their settings say.
        pads = settings.get("add_prefix_space") is not False
        spec |= splitting("never" if not pads else "always" if settings.get("legacy") else "first")
    return spec


def is_sentencepiece(spec: Json) -> bool:
    decoder = spec.get("decoder")
    replaced = [step.get("pattern") for step in steps(decoder, "Replace")]
    return {"String": SPACE} in replaced or any(
        step.get("replacement") == SPACE for step in steps(decoder, "Metaspace")
    )


def splitting(prepend_scheme: str) -> Json:
    """The parts of a SentencePiece tokenizer that lie around its model."""
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(prepend_scheme != "never"), "stop": 0},
    ]
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def steps(decoder: Any, kind: str) -> list[Json]:
    """Those of one kind in a decoder, which may be a sequence."""
    if not isinstance(decoder, dict):
        return []
    if isinstance(members := decoder.get("decoders"), list):
        return [step for member in members for step in steps(member, kind)]
    return [decoder] if decoder.get("type") == kind else []
