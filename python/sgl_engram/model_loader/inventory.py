"""The tensors that a model is made of, against which a checkpoint or a trainer's list is checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from sgl_engram.layers.weights import Part, Role

PLAIN_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_INTEGER_DTYPES = {"I64": torch.int64, "I32": torch.int32}
UNPACKED_DTYPES = PLAIN_DTYPES | _INTEGER_DTYPES
_PACKED_DTYPES = {
    "fp8 codes": ("F8_E4M3",),
    "fp8 scales": ("F8_E8M0",),
    "fp4 codes": ("I8", "U8"),
    "fp4 scales": ("F8_E8M0",),
    "table codes": ("F8_E4M3",),
    "table scales": ("F8_E8M0",),
}
_SHOWN_PROBLEMS = 8
_SHOWN_CHARACTERS = 300  # of each


class TensorSpec(NamedTuple):
    role: Role
    shape: tuple[int, ...]

    @property
    def quantised(self) -> bool:
        return self.role in _PACKED_DTYPES

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those in which it may be stored, as safetensors names them."""
        return _PACKED_DTYPES.get(self.role, tuple(_INTEGER_DTYPES if self.role == "expert ids" else PLAIN_DTYPES))


@dataclass(frozen=True)
class Inventory:
    """Of the whole model, whichever part a rank holds."""

    specs: dict[str, TensorSpec]
    unused_prefixes: tuple[str, ...]

    @classmethod
    def of(cls, parts: Sequence[Part], unused_prefixes: tuple[str, ...]) -> Self:
        return cls({part.name: TensorSpec(part.role, part.shape) for part in parts}, unused_prefixes)

    def problem(self, name: str, dtype: str, shape: tuple[int, ...]) -> str | None:
        if (spec := self.specs.get(name)) is None:
            return None if name.startswith(self.unused_prefixes) else "is not part of the model"
        if dtype in spec.dtypes and shape == spec.shape:
            return None
        wanted = dtype if dtype in spec.dtypes else " or ".join(spec.dtypes)
        return f"is {dtype} {list(shape)}, not {wanted} {list(spec.shape)}"


def list_problems(by_name: Mapping[str, str | None]) -> str:
    """The first few, each on a new line. Empty if there are none."""
    problems = [f"tensor {name} {problem}"[:_SHOWN_CHARACTERS] for name, problem in by_name.items() if problem]
    more = [f"and {len(problems) - _SHOWN_PROBLEMS} more"] if len(problems) > _SHOWN_PROBLEMS else []
    return "".join(f"\n  {line}" for line in problems[:_SHOWN_PROBLEMS] + more)
