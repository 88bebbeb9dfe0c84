"""Reading the text files that people edit, and the paths that they type."""

import json
import os
from pathlib import Path
from typing import Any

from sgl_engram.configs.errors import StartupError


def typed_path(name: str | os.PathLike[str]) -> Path:
    """`~` is expanded as a shell would. If what follows it is no user, it stays."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        return Path(name)


def read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None


def read_text(file: Path) -> str:
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(f"{file} is not UTF-8: {error.reason} at byte {error.start}. Save it as UTF-8.") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_bytes(file))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{file} does not hold a JSON object")
    return value
