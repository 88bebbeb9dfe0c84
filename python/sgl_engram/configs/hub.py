"""From a folder or a name on the Hugging Face hub to local files."""

import os
import re
import sys
from pathlib import Path

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.text_files import typed_path

SMALL_FILES = ["*.json", "*.jinja"]
ALL_FILES = [*SMALL_FILES, "*.safetensors"]
_OTHER_FORMATS = ["*/*", "consolidated*"]  # such as onnx/ and original/, which repeat the weights
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_local(name: str) -> bool:
    return typed_path(name).is_dir()


def fetch(name: str, patterns: list[str], revision: str | None, download_dir: str | None) -> Path:
    """The local folder. That of a download is named after its commit."""
    folder = typed_path(name)
    if is_local(name):
        if revision not in (None, folder.name):
            raise StartupError(f"--revision {revision} needs a name on the hub, but {name} is a folder.")
        return folder
    if folder.exists() or not _HUB_NAME.fullmatch(name):
        raise StartupError(f"{name} is neither a folder nor a hub name such as owner/model")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()
    cache = typed_path(download_dir) if download_dir else None
    try:
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=cache, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS
            )
        )
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        wanted = f"its revision {revision}" if revision else "it"
        raise StartupError(f"{name} is not a folder, and downloading {wanted} from the hub failed: {error}") from None
