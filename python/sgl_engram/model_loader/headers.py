"""Where each tensor of a safetensors checkpoint is stored.

The safetensors library refuses a truncated shard without saying which tensor is cut, and hides the offsets that
reading straight into place needs.
"""

import os
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated

import msgspec

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.text_files import read_json
from sgl_engram.configs.units import show_bytes

INDEX_FILE = "model.safetensors.index.json"
_ONLY_FILE = "model.safetensors"
_LENGTH_BYTES = 8
_MAX_JSON_BYTES = 32 << 20  # of an index or a header: three times what 100,000 tensors take
_LONGEST_NAME = 255

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class _Entry(msgspec.Struct):
    dtype: Annotated[str, msgspec.Meta(pattern=r"^\w{1,16}\Z")]
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True)
class Stored:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def read_headers(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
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
    if _size(index) > _MAX_JSON_BYTES:
        raise StartupError(f"{index} is larger than {show_bytes(_MAX_JSON_BYTES)}")
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise StartupError(f"{index} has no weight_map from tensors' names to files' names")
    examples = {file: name for name, file in reversed(homes.items())}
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


def _size(file: Path) -> int:
    if not _is_file(file):  # opening a pipe would wait for ever
        raise StartupError(f"{file} is not a file, or is a link to none")
    return file.stat().st_size


def _check_name(name: str, file: Path) -> None:
    """So that errors can quote it."""
    if len(name) > _LONGEST_NAME or not name.isprintable():
        raise StartupError(f"{file} holds a damaged name: {name[:40]!a}")


def _read_header(file: Path) -> dict[str, Stored]:
    try:
        size = _size(file)
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            if length > size - _LENGTH_BYTES:
                raise StartupError(f"{file} is not a safetensors file, or is cut off inside its header")
            if length > _MAX_JSON_BYTES:
                raise StartupError(f"the header of {file} is larger than {show_bytes(_MAX_JSON_BYTES)}")
            raw = msgspec.json.decode(stream.read(length), type=dict[str, msgspec.Raw])
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read the header of {file}: {error}") from None
    raw.pop("__metadata__", None)

    tensors = {}
    for name, text in raw.items():
        _check_name(name, file)
        try:
            entry = msgspec.json.decode(text, type=_Entry)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise StartupError(f"tensor {name} in {file} has a damaged header: {error}") from None
        begin, end = (_LENGTH_BYTES + length + offset for offset in entry.data_offsets)
        tensors[name] = Stored(file, entry.dtype, entry.shape, begin, end - begin)
    _check_places(tensors, file, size)
    return tensors


def _check_places(tensors: dict[str, Stored], file: Path, size: int) -> None:
    end = 0
    for name, stored in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if stored.offset < end or stored.nbytes < 0:
            raise StartupError(f"tensor {name} in {file} has offsets that run backwards or into another tensor")
        if (end := stored.offset + stored.nbytes) > size:
            raise StartupError(f"tensor {name} is truncated: it ends at byte {end} of {file}, which has {size}")
    if tensors and end < size:  # as when the header's length is wrong, which would shift every tensor
        raise StartupError(f"{file} has {size - end} bytes after its last tensor, so its header is damaged")
