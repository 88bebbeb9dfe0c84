"""Where each tensor of a safetensors checkpoint is stored."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath

from safetensors import SafetensorError, safe_open

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.text_files import read_json
from sgl_engram.configs.units import show_bytes
from sgl_engram.layers.mapped_files import FileStamp

INDEX_FILE = "model.safetensors.index.json"
_ONLY_FILE = "model.safetensors"
_MAX_INDEX_BYTES = 32 << 20  # three times what 100,000 tensors take
_MAX_NAME_LENGTH = 255


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    stamp: FileStamp  # when its header was read
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in _shards(folder):
        for name, stored in _read_header(file).items():
            if name in tensors:
                raise StartupError(f"tensor {name} is in both {tensors[name].file} and {file}")
            tensors[name] = stored
    return tensors


def _shards(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if not os.path.lexists(index):
        if (folder / _ONLY_FILE).is_file():  # others beside it are adapters, or copies in another naming
            return [folder / _ONLY_FILE]
        if files := sorted(folder.glob("*.safetensors")):
            return files
        raise StartupError(f"{folder} has no .safetensors file; --load-format dummy needs none")
    if _stamp(index).size > _MAX_INDEX_BYTES:
        raise StartupError(f"{index} is larger than {show_bytes(_MAX_INDEX_BYTES)}")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise StartupError(f"{index} has no weight_map from tensors' names to files' names")
    examples = {file: name for name, file in reversed(weight_map.items())}
    for file, name in examples.items():
        _check_name(name, index)
        _check_name(file, index)
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise StartupError(f"{index} names {file}, which is outside its folder")
        if not _is_file(folder / file):
            raise StartupError(f"{folder / file} is missing, and with it tensor {name}")
    return sorted({folder / file for file in examples})


def _is_file(file: Path) -> bool:
    try:
        return file.is_file()
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None


def _stamp(file: Path) -> FileStamp:
    if not _is_file(file):  # opening a pipe would wait for ever
        raise StartupError(f"{file} is not a file, or is a link to none")
    return FileStamp.of(file.stat())


def _check_name(name: str, file: Path) -> None:
    """So that errors can quote it."""
    if len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        raise StartupError(f"{file} holds a damaged name: {name[:40]!a}")


def _read_header(file: Path) -> dict[str, StoredTensor]:
    """The library does not give offsets, but checks that the tensors fill the end of the file without gaps."""
    stamp = _stamp(file)
    end, tensors = stamp.size, {}
    try:
        file.open("rb").close()  # the library reports any failure to open as a missing file
        with safe_open(file, "numpy") as shard:
            for name in reversed(shard.offset_keys()):
                _check_name(name, file)
                entry = shard.get_slice(name)
                dtype, shape = entry.get_dtype(), tuple(entry.get_shape())
                nbytes = math.prod(shape) * _bits(dtype) // 8
                end -= nbytes
                tensors[name] = StoredTensor(file, stamp, dtype, shape, end, nbytes)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise StartupError(f"{file} is truncated, or is not a safetensors file: {str(error)[:200]!a}") from None
    return dict(reversed(tensors.items()))


def _bits(dtype: str) -> int:
    """The first number in a name such as BF16 or F8_E4M3. BOOL has none."""
    return int(number[0]) if (number := re.search(r"\d+", dtype)) else 8
