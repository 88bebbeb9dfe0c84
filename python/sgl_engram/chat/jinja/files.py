"""Finding a checkpoint's template, and the special tokens that it may name."""

from pathlib import Path
from typing import Any

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.text_files import read_json, read_text, typed_path


def find_template(named: str | None, folder: Path) -> str | None:
    """`named` is --chat-template, and `folder` the tokenizer's."""
    if named is not None:
        file = typed_path(named)
        if (source := _from_file(file)) is None:
            raise StartupError(f"--chat-template {file} holds no template, or none named `default`.")
        return source
    files = (folder / name for name in ("chat_template.jinja", "tokenizer_config.json", "chat_template.json"))
    return next(filter(None, (_from_file(file) for file in files if file.is_file())), None)


def special_tokens(folder: Path) -> dict[str, str]:
    """Such as `bos_token`, with their spellings."""
    tokens = {}
    for file in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        for name, value in read_json(file).items() if file.is_file() else ():
            spelling = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(spelling, str):
                tokens[name] = spelling
    return tokens


def _from_file(file: Path) -> str | None:
    source = _default(read_json(file).get("chat_template")) if file.suffix.lower() == ".json" else read_text(file)
    if not isinstance(source, str | None):
        raise StartupError(f"{file}: `chat_template` must be a text, or a list of objects with `name` and `template`.")
    return source if source and source.strip() else None


def _default(templates: Any) -> Any:
    """The others of a list are for tools and documents."""
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        return next((entry.get("template") for entry in templates if entry.get("name") == "default"), None)
    return templates.get("default") if isinstance(templates, dict) else templates
