"""Reading the text files that people edit, and the paths that they type."""

import codecs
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


def read_text(file: Path) -> str:
    """UTF-8, or UTF-16 as Windows saves it. The result has no byte order mark."""
    try:
        data = file.read_bytes()
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{file} is not UTF-8: {error.reason} at byte {error.start}. Save it as UTF-8.") from None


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
