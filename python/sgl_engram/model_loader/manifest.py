"""A trainer's manifest, the list of tensors that it is about to broadcast: checking it, and batching it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.units import show_bytes
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader.checksums import blocks
from sgl_engram.model_loader.identity import WeightIdentity
from sgl_engram.model_loader.inventory import PLAIN_DTYPES, UNPACKED_DTYPES, Inventory, TensorSpec, list_problems
from sgl_engram.model_loader.trainer_names import checkpoint_label
from sgl_engram.model_loader.writer import BATCH_BYTES

MAX_HELD_BYTES = 4 << 30

_STORED_DTYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "U8",
    "int64": "I64",
    "int32": "I32",
    "int8": "I8",
    "uint8": "U8",
}
_ROWS = re.compile(r"(.*)\[([0-9]{1,18}):([0-9]{1,18})\]", re.DOTALL)


@dataclass(frozen=True)
class ManifestEntry:
    """A tensor of the checkpoint, or some of its rows."""

    label: str  # `name`, and the range of rows if the trainer gave one
    name: str
    first_row: int
    dtype: torch.dtype  # uint8 for codes and scales
    shape: tuple[int, ...]
    partner: str | None  # the label of the scales of codes, and the other way round
    invalid_last_byte: int | None
    checksum: int | None = field(default=None, compare=False)  # a tensor that is sent again replaces one that waits

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_manifest(
    names: Sequence[str],
    dtypes: Sequence[str],
    shapes: Sequence[Sequence[int]],
    checksums: Sequence[int] | None,
    inventory: Inventory,
    only_from_disk: Mapping[str, str],
) -> list[ManifestEntry]:
    if not len(names) == len(dtypes) == len(shapes):
        raise StartupError(f"There are {len(names)} names, {len(dtypes)} dtypes and {len(shapes)} shapes.")
    if checksums is not None and len(checksums) != len(names):
        raise StartupError(f"There are {len(names)} names and {len(checksums)} checksums.")
    names = [checkpoint_label(name, inventory) for name in names]
    entries, problems = [], {name: "is listed twice" for name, count in Counter(names).items() if count > 1}
    for label, dtype, shape in zip(names, dtypes, shapes, strict=True):
        try:
            entries.append(_parse_entry(label, dtype.removeprefix("torch."), tuple(shape), inventory, only_from_disk))
        except ValueError as error:
            problems[label] = str(error)
    if problems:
        raise StartupError(f"The list does not match the model, so nothing was received:{list_problems(problems)}")
    return [replace(entry, checksum=each) for entry, each in zip(entries, checksums)] if checksums else entries


def _parse_entry(
    label: str, dtype: str, shape: tuple[int, ...], inventory: Inventory, only_from_disk: Mapping[str, str]
) -> ManifestEntry:
    ranged = _ROWS.fullmatch(label)
    name, first, whole = ranged[1] if ranged else label, int(ranged[2]) if ranged else 0, shape
    spec, stored = inventory.specs.get(name), _STORED_DTYPES.get(dtype)
    if stored is None:
        raise ValueError(f"has a dtype other than {', '.join(_STORED_DTYPES)}")
    if len(shape) > 8 or not all(0 < size < 2**40 for size in shape):
        raise ValueError("has an impossible shape")
    if name in only_from_disk:
        raise ValueError(f"is {only_from_disk[name]}, so only an update from disk can change it")
    if spec and spec.quantised and stored in PLAIN_DTYPES:
        raise ValueError(f"is {dtype}, but the model holds it as {spec.role}: quantise it as the checkpoint does")
    if spec and ranged:
        whole = _whole_shape(spec, range(first, int(ranged[3])), shape)
    as_bytes = spec and spec.quantised and dtype == "uint8"  # gloo sends no 8-bit floats
    if problem := inventory.problem(name, spec.dtypes[0] if spec and as_bytes else stored, whole):
        raise ValueError(problem)
    partner = None
    if spec and spec.quantised:
        stem, _, kind = name.rpartition(".")
        partner = f"{stem}.{'scale' if kind == 'weight' else 'weight'}{label.removeprefix(name)}"
    return ManifestEntry(
        label, name, first, UNPACKED_DTYPES.get(stored, torch.uint8), shape, partner, _invalid_last_byte(stored, spec)
    )


def _invalid_last_byte(dtype: str, spec: TensorSpec | None) -> int | None:
    """As a tensor's last byte it makes a NaN, or a value of 2^127 or more. Every FP4 byte is valid."""
    dtype = spec.dtypes[0] if spec and spec.quantised else dtype
    return {"F8_E8M0": 0xFF, "I8": None, "U8": None}.get(dtype, 0x7F)


def _whole_shape(spec: TensorSpec, rows: range, shape: tuple[int, ...]) -> tuple[int, ...]:
    if spec.quantised and not spec.role.startswith("table"):
        raise ValueError("is a quantised matrix, which must be sent whole")
    if rows.stop > spec.shape[0] or shape[:1] != (len(rows),):
        raise ValueError(f"is {list(shape)}, which is not those rows of {list(spec.shape)}")
    return spec.shape[0], *shape[1:]


def batches(entries: Sequence[ManifestEntry]) -> Iterator[list[ManifestEntry]]:
    batch, size = list[ManifestEntry](), 0
    for entry in entries:
        if batch and size + entry.nbytes > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += entry.nbytes
    if batch:
        yield batch


def unpaired(entries: Collection[ManifestEntry]) -> list[ManifestEntry]:
    """Codes without their scales and scales without their codes, which cannot be written yet."""
    labels = {entry.label for entry in entries}
    return [entry for entry in entries if entry.partner and entry.partner not in labels]


def peak_bytes(entries: Sequence[ManifestEntry], waiting: Iterable[ManifestEntry]) -> int:
    """The most that is held at once while `entries` arrive. More than the limit is refused."""
    peak = 0
    for batch in batches(entries):
        held = [*waiting, *batch]
        peak, waiting = max(peak, sum(entry.nbytes for entry in held)), unpaired(held)
        if peak > MAX_HELD_BYTES:
            raise StartupError(
                f"With {batch[-1].label}, {show_bytes(peak)} would be held at once, and the limit is "
                f"{show_bytes(MAX_HELD_BYTES)}. Send scales next to their codes, and large tensors as name[first:end]."
            )
    return peak


class ReceivedTensors:
    """A `WeightSource` that fills only the rows that were received, and records their blocks in `identity`."""

    def __init__(self, tensors: Mapping[ManifestEntry, Tensor], identity: WeightIdentity) -> None:
        self._identity, self.by_name = identity, defaultdict[str, list[tuple[int, Tensor]]](list)
        for entry, tensor in tensors.items():
            self.by_name[entry.name].append((entry.first_row, tensor))

    def fill(self, parts: Sequence[Part]) -> None:
        self._identity.record([block for part in parts for block in blocks(part) if self._fill(block)])
        for part in parts:
            part.check_values()

    def _fill(self, part: Part) -> bool:
        (top, *others), destination, written = part.origin, part.destination, False
        columns = [slice(at, at + size) for at, size in zip(others, destination.shape[1:], strict=True)]
        for first, tensor in self.by_name[part.name]:
            start, end = max(top, first), min(part.rows.stop, first + tensor.shape[0])
            if start < end:
                destination[start - top : end - top].copy_(tensor[start - first : end - first, *columns])
                written = True
        return written
