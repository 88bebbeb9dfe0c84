"""Writing new values into a loaded model's own memory, which its CUDA graphs point to."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch

from sgl_engram.layers.weights import LoadedWeights, PackedWeight, Part, WeightSource
from sgl_kernel_ext.weights import Fp4Experts, Fp8Weight, overwrite

BATCH_BYTES = 128 << 20  # of new tensors that are held at once, unless one alone is larger
_CONVERSION_BYTES = 20  # for each value that is on its way to a kernel's layout or back: a few float32 copies
_MAX_CONVERSION_BYTES = 1 << 30  # larger weights are converted in slabs


class WeightWriter:
    def __init__(self, loaded: LoadedWeights, device: torch.device) -> None:
        self._loaded, self._device = loaded, device
        self._layout_changed = False

    @property
    def scratch_bytes(self) -> int:
        """A bound on the memory that `write` needs beside its source's."""
        specs = [packed.spec for packed in self._loaded.packed]
        largest = max((sum(spec.outputs) * spec.inputs for spec in specs), default=0)
        return 2 * BATCH_BYTES + min(_CONVERSION_BYTES * largest, _MAX_CONVERSION_BYTES)

    def write(self, source: WeightSource, names: Collection[str]) -> None:
        """This rank's share of these tensors. A quantised matrix's codes and scales must both be among them."""
        source.fill([part for name in names for part in self._direct.get(name, ())])
        for packed, chosen in self._batches(names):
            new = self._repack(packed, chosen, source, names)
            if packed.spec.kind == "fp4":
                overwrite(packed.weight, new, chosen)
            elif type(new) is type(packed.weight):
                overwrite(packed.weight, new, None)
            else:  # an FP8 matrix's scales choose its layout, and with that its kernel
                _become(packed.weight, new)
                self._layout_changed = True

    def take_layout_change(self) -> bool:
        """Whether a weight has moved to other memory since the last call."""
        changed, self._layout_changed = self._layout_changed, False
        return changed

    @functools.cached_property
    def _direct(self) -> dict[str, list[Part]]:
        parts = defaultdict(list)
        for part in self._loaded.direct:
            parts[part.name].append(part)
        return parts

    @functools.cached_property
    def _stacks(self) -> dict[str, list[tuple[int, int]]]:
        """By the name of a matrix's codes: the packed weights that hold it, and in which of their stacks."""
        places = defaultdict(list)
        for index, packed in enumerate(self._loaded.packed):
            for stack, names in enumerate(packed.spec.stacks):
                for name in names:
                    places[f"{name}.weight"].append((index, stack))
        return places

    def _batches(self, names: Collection[str]) -> Iterator[tuple[PackedWeight, list[int]]]:
        touched = defaultdict(set)
        for name in names:
            for index, stack in self._stacks.get(name, ()):
                touched[index].add(stack)
        for index, stacks in touched.items():
            packed, chosen = self._loaded.packed[index], sorted(stacks)
            count = max(1, BATCH_BYTES // (sum(packed.spec.outputs) * packed.spec.inputs))
            yield from ((packed, chosen[first : first + count]) for first in range(0, len(chosen), count))

    def _repack(
        self, packed: PackedWeight, chosen: Sequence[int], source: WeightSource, names: Collection[str]
    ) -> Fp8Weight | Fp4Experts:
        """The `chosen` stacks in the weight's layout. Layouts interleave a stack's matrices, so it is made whole."""
        spec, weight = packed.spec, packed.weight
        codes, scales = spec.empty(len(chosen), self._device)
        for place, stack in enumerate(chosen):
            if any(f"{name}.weight" not in names for name in spec.stacks[stack]):
                codes[place], scales[place] = weight.stored(spec.block if isinstance(weight, Fp8Weight) else stack)
        source.fill([part for part in spec.parts(chosen, codes, scales) if part.name in names])
        made: Fp8Weight | Fp4Experts = packed.prepare(spec.weight(codes, scales))
        return made


def _become(weight: object, new: object) -> None:
    """Layers hold the weight object itself, so it takes on the class and the fields of `new`."""
    object.__setattr__(weight, "__class__", type(new))
    vars(weight).clear()
    vars(weight).update(vars(new))
