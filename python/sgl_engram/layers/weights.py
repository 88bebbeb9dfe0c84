"""How a layer asks for its weights, by their names in the checkpoint."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import WHOLE, Share
from sgl_engram.configs.table_placement import Placement
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.mapped_files import MappedMatrix
from sgl_kernel_ext.formats import Q4I, Q8
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.expert_cache import Arrivals
from sgl_kernel_ext.weights import Fp4Experts, Fp8Weight, lasting_empty

Packing = Literal["fp8 codes", "fp8 scales", "fp4 codes", "fp4 scales", "table codes", "table scales"]
Role = Literal["matrix", "embedding", "gain", "offset", "table rows", "expert ids"] | Packing
Shares = Share | Mapping[str, Share]  # one for all the matrices of a stack, or one for each
_Weight = TypeVar("_Weight", Fp8Weight, Fp4Experts)


@dataclass(frozen=True)
class Part:
    """A rectangle of a checkpoint's tensor, and the memory that it goes to, whose rows may be strided."""

    name: str
    role: Role
    destination: Tensor  # uint8 for codes and scales; other values are converted to its dtype
    shape: tuple[int, ...]  # of the whole tensor
    origin: tuple[int, ...]  # the rectangle's first index on each axis
    precise: bool = False  # float32 whatever the activations are
    block: int = Q8.block  # of scales: how many inputs each serves
    experts: int = 0  # of expert ids: how many there are to choose from

    @classmethod
    def share(cls, name: str, role: Role, destination: Tensor, *shares: Share) -> Self:
        """`shares` divide the first axes evenly."""
        axes = list(zip(destination.shape, itertools.chain(shares, itertools.repeat(WHOLE)), strict=False))
        shape = tuple(size * share.count for size, share in axes)
        return cls(name, role, destination, shape, tuple(size * share.index for size, share in axes))

    @property
    def rows(self) -> range:
        return range(self.origin[0], self.origin[0] + self.destination.shape[0])

    def check_values(self) -> None:
        """Once it is filled. Kernels use expert ids as addresses."""
        if self.role == "expert ids" and not ((self.destination >= 0) & (self.destination < self.experts)).all():
            raise StartupError(f"tensor {self.name} names an expert outside 0 to {self.experts - 1}")


class WeightSource(Protocol):
    def fill(self, parts: Sequence[Part]) -> None: ...


class CheckpointFiles(Protocol):
    def map(self, name: str) -> MappedMatrix:
        """A matrix where it is stored, as rows of bytes. Nothing is read yet."""

    def dtype(self, name: str) -> torch.dtype:
        """A plain tensor's stored dtype; uint8 for codes and scales."""

    def drop_cache(self) -> None: ...


@dataclass(frozen=True)
class PackedSpec:
    """Which quantised matrices make up a weight: one stack of FP8 matrices, or a stack of FP4 ones for each expert."""

    kind: Literal["fp8", "fp4"]
    stacks: Sequence[Sequence[str]]  # the matrices' names
    outputs: Sequence[int]  # of each matrix in a stack, on this rank
    inputs: int  # on this rank
    shares: tuple[Share, Share]
    block: int = Q8.block  # as in `Weights`

    def empty(self, stacks: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Uninitialised codes and scales, each [stacks, rows, columns]."""
        outputs, width = sum(self.outputs), self.inputs if self.kind == "fp8" else self.inputs // 2
        codes = torch.empty(stacks, outputs, width, dtype=torch.uint8, device=device)
        return codes, codes.new_empty(stacks, outputs // self._rows_per_scale, self.inputs // self._inputs_per_scale)

    def parts(self, chosen: Sequence[int], codes: Tensor, scales: Tensor) -> list[Part]:
        roles: tuple[Role, Role] = ("fp8 codes", "fp8 scales") if self.kind == "fp8" else ("fp4 codes", "fp4 scales")
        parts, scale_rows = [], [size // self._rows_per_scale for size in self.outputs]
        for stack, own_codes, own_scales in zip(chosen, codes, scales, strict=True):
            pieces = zip(self.stacks[stack], own_codes.split(self.outputs), own_scales.split(scale_rows), strict=True)
            for name, piece, piece_scales in pieces:
                parts.append(Part.share(f"{name}.weight", roles[0], piece, *self.shares))
                part = Part.share(f"{name}.scale", roles[1], piece_scales, *self.shares)
                parts.append(replace(part, block=self._inputs_per_scale))
        return parts

    def tensor_names(self, stack: int) -> list[str]:
        """In the order of its `parts`."""
        return [f"{name}.{kind}" for name in self.stacks[stack] for kind in ("weight", "scale")]

    def weight(self, codes: Tensor, scales: Tensor) -> Fp8Weight | Fp4Experts:
        if self.kind == "fp4":
            return Fp4Experts(codes, scales, input_block=self.block)
        repeats = self.block // Q8.block
        scales = scales[0].repeat_interleave(repeats, 0).repeat_interleave(repeats, 1)
        return Fp8Weight(codes[0], scales, input_block=self.block)

    @property
    def _rows_per_scale(self) -> int:
        return self.block if self.kind == "fp8" else 1

    @property
    def _inputs_per_scale(self) -> int:
        return self.block if self.kind == "fp8" else Q4I.block


class PackedWeight(NamedTuple):
    spec: PackedSpec
    weight: Fp8Weight | Fp4Experts
    prepare: Callable[[Any], Any]  # from the stored layout to its kernel's


class Fetched(NamedTuple):
    """A layer's experts in a cache, as the `experts` op takes them."""

    up: Fp4Experts
    down: Fp4Experts
    places: Tensor
    arrivals: Arrivals | None  # the op must be called, or these never reach their places


Fetch = Callable[[Tensor], Fetched]  # has the experts brought that rows have chosen


class ExpertStore(Protocol):
    """Keeps the FP4 experts that are not resident."""

    def fetcher(self, up: PackedSpec, own: range) -> Fetch:
        """For the layer that has these experts."""

    def load(self, source: WeightSource) -> None: ...


class MappedTable(NamedTuple):
    dtypes: dict[str, torch.dtype]  # by name
    repoint: Callable[..., None]  # takes each name's `MappedMatrix` in a new checkpoint
    check: Callable[[], None]  # raises if any row so far came from a file that has changed


@dataclass
class LoadedWeights:
    """Where the loaded weights went, so that an update can overwrite them."""

    direct: list[Part] = field(default_factory=list)  # whose destinations the model reads as they are
    packed: list[PackedWeight] = field(default_factory=list)
    mapped: list[MappedTable] = field(default_factory=list)
    expert_cache: ExpertStore | None = None


@dataclass(frozen=True)
class Weights:
    """The weights under one prefix, loaded on request into the form that `ops` wants.

    Sizes are those of whole tensors. `rows` and `columns` say which share of them this rank takes. Updates
    write to the tensors returned, so a model keeps those or views of them, and never a copy.
    """

    source: WeightSource
    ops: Ops
    device: torch.device
    dtype: torch.dtype  # of activations
    parallel: Parallel
    placement: Placement = "gpu"  # of Engram tables
    files: CheckpointFiles | None = None
    prefix: str = ""
    block: int = Q8.block  # FP8 matrices have a scale for each such square, and packed GEMMs' inputs for each such run
    loaded: LoadedWeights = field(default_factory=LoadedWeights)

    def __truediv__(self, name: object) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_blocks(self, block: int) -> Self:
        return replace(self, block=block)

    def plain(self, name: str, role: Role, *shape: int, rows: Share = WHOLE) -> Tensor:
        """A tensor stored as bfloat16, float16 or float32, in the activations' dtype."""
        tensor = self._values(shape[0] // rows.count, *shape[1:])
        self._fill([Part.share(self.prefix + name, role, tensor, rows)])
        return tensor

    def norm(self, name: str, width: int) -> Tensor:
        return self.plain(f"{name}.weight", "gain", width)

    def float32(self, name: str, role: Role, *shape: int, rows: Share = WHOLE) -> Tensor:
        tensor = lasting_empty((shape[0] // rows.count, *shape[1:]), torch.float32, self.device)
        self._fill([replace(Part.share(self.prefix + name, role, tensor, rows), precise=True)])
        return tensor

    def expert_ids(self, name: str, experts: int, *shape: int) -> Tensor:
        """int32, each below `experts`."""
        tensor = lasting_empty(shape, torch.int32, self.device)
        self._fill([replace(Part.share(self.prefix + name, "expert ids", tensor), experts=experts)])
        return tensor

    def matrix(
        self, names: Sequence[str], outputs: int, inputs: int, rows: Share = WHOLE, columns: Share = WHOLE
    ) -> Tensor:
        """Plain matrices of one shape, stacked."""
        return self.stack(dict.fromkeys(names, outputs), inputs, rows, columns)

    def stack(self, outputs: Mapping[str, int], inputs: int, rows: Shares = WHOLE, columns: Share = WHOLE) -> Tensor:
        """Plain matrices that share an input, stacked in the order given."""
        return self._stack("weight", "matrix", outputs, rows, (inputs // columns.count,), columns)

    def biases(self, outputs: Mapping[str, int], rows: Shares = WHOLE) -> Tensor:
        """The biases of a `stack`."""
        return self._stack("bias", "offset", outputs, rows, (), WHOLE)

    def side_by_side(self, names: Sequence[str], outputs: int, inputs: int) -> Tensor:
        """Plain matrices whose outputs are summed, as one GEMM: [outputs, matrices * inputs]."""
        joined = self._values(outputs, len(names) * inputs)
        pieces = zip(names, joined.split(inputs, 1), strict=True)
        self._fill([Part.share(f"{self.prefix}{name}.weight", "matrix", piece) for name, piece in pieces])
        return joined

    def plain_experts(
        self, names: Sequence[str], own: range, outputs: int, inputs: int, rows: Share = WHOLE, columns: Share = WHOLE
    ) -> Tensor:
        """For each expert in `own`, the plain matrices of `names`, stacked: [experts, matrices * outputs, inputs]."""
        stack = self.matrix([f"{e}.{name}" for e in own for name in names], outputs, inputs, rows, columns)
        return stack.view(len(own), -1, stack.shape[1])

    def fp8(self, outputs: Mapping[str, int], inputs: int, rows: Share = WHOLE, columns: Share = WHOLE) -> Fp8Weight:
        """Matrices that share an input, stacked in the order given."""
        names, sizes = [self.prefix + name for name in outputs], [size // rows.count for size in outputs.values()]
        spec = PackedSpec("fp8", [names], sizes, inputs // columns.count, (rows, columns), self.block)
        return self.load_packed(spec, self.ops.prepare_fp8)

    def expert_spec(
        self, names: Sequence[str], own: range, outputs: int, inputs: int, rows: Share = WHOLE, columns: Share = WHOLE
    ) -> PackedSpec:
        """For each expert in `own`, the FP4 matrices of `names`, stacked. Nothing is allocated or read."""
        stacks = [[f"{self.prefix}{expert}.{name}" for name in names] for expert in own]
        sizes = [outputs // rows.count] * len(names)
        return PackedSpec("fp4", stacks, sizes, inputs // columns.count, (rows, columns), self.block)

    def load_packed(self, spec: PackedSpec, prepare: Callable[[Any], _Weight]) -> _Weight:
        """Read all of `spec` into device memory, and convert it to its kernel's layout with `prepare`."""
        codes, scales = spec.empty(len(spec.stacks), self.device)
        self.source.fill(spec.parts(range(len(codes)), codes, scales))
        weight = prepare(spec.weight(codes, scales))
        self.loaded.packed.append(PackedWeight(spec, weight, prepare))
        return weight

    def fill_table(self, name: str, rows: int, own: range, codes: Tensor, scales: Tensor) -> None:
        """Load the `own` rows of a table that has `rows`."""
        name, origin = self.prefix + name, (own.start, 0)
        self._fill(
            [
                Part(f"{name}.weight", "table codes", codes, (rows, codes.shape[1]), origin),
                Part(f"{name}.scale", "table scales", scales, (rows, scales.shape[1]), origin),
            ]
        )

    def fill_plain_table(self, name: str, rows: int, own: range, values: Tensor) -> None:
        """The same for a table of plain rows, which are converted to the dtype of `values`."""
        self._fill([Part(f"{self.prefix}{name}.weight", "table rows", values, (rows, values.shape[1]), (own.start, 0))])

    def follow_files(self, names: Sequence[str], repoint: Callable[..., None], check: Callable[[], None]) -> None:
        """For tensors that are read through `files.map`."""
        assert self.files is not None
        dtypes = {self.prefix + name: self.files.dtype(self.prefix + name) for name in names}
        self.loaded.mapped.append(MappedTable(dtypes, repoint, check))

    def _fill(self, parts: Sequence[Part]) -> None:
        self.source.fill(parts)
        self.loaded.direct += parts

    def _values(self, *shape: int) -> Tensor:
        return lasting_empty(shape, self.dtype, self.device)

    def _stack(
        self, suffix: str, role: Role, outputs: Mapping[str, int], rows: Shares, rest: Sequence[int], columns: Share
    ) -> Tensor:
        shares = dict.fromkeys(outputs, rows) if isinstance(rows, Share) else rows
        sizes = [size // shares[name].count for name, size in outputs.items()]
        stack = self._values(sum(sizes), *rest)
        pieces = zip(outputs, stack.split(sizes), strict=True)
        self._fill([Part.share(f"{self.prefix}{n}.{suffix}", role, piece, shares[n], columns) for n, piece in pieces])
        return stack
