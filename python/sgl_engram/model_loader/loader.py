"""Building a model from its weights, once it is known that they are all there."""

import functools
import hashlib
import logging
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Never

import msgspec
import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sgl_engram.configs.expert_placement import ExpertPlacement, ExpertSizes
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.table_placement import Placement
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.expert_cache.cache import ExpertCache
from sgl_engram.layers.weights import LoadedWeights, PackedWeight, Part, Weights, WeightSource
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.identity import Checksummed, WeightIdentity
from sgl_engram.model_loader.inventory import Inventory
from sgl_engram.model_loader.random_weights import RandomWeights
from sgl_engram.models.base import Model, ModelOptions
from sgl_engram.models.registry import FAMILIES
from sgl_kernel_ext.footprint import Layout, prepared_bytes
from sgl_kernel_ext.ops import Ops

logger = logging.getLogger(__name__)

_ACTIVATIONS = torch.float16  # stands for their dtype in a dry run, since no model asks for it by name


@dataclass(frozen=True)
class WeightBytes:
    resident: int  # on a rank's device once they are loaded, without the tables
    tables: int  # whole
    experts: ExpertSizes = ExpertSizes()  # which `resident` includes


@dataclass
class _DryRun:
    """A `WeightSource` that only records what is asked of it."""

    parts: list[Part] = field(default_factory=list)
    loaded: LoadedWeights = field(default_factory=LoadedWeights)

    def fill(self, parts: Sequence[Part]) -> None:
        self.parts += parts


@dataclass
class _WithProgress:
    source: WeightSource
    bar: "tqdm[Never]"
    value_bytes: Callable[[Part], int]
    check: Callable[[], None]

    def fill(self, parts: Sequence[Part]) -> None:
        self.check()
        self.source.fill(parts)
        self.bar.update(sum(part.destination.numel() * self.value_bytes(part) for part in parts))


class ModelLoader:
    """The constructor checks every tensor's name, dtype and shape, and allocates nothing."""

    def __init__(self, config: ModelConfig, dummy: bool, layout: RankLayout, for_gpu: bool = False) -> None:
        self._config, self._family = config, FAMILIES[type(config.family)]
        self._layout, self._own = layout, self._dry_run(layout)
        self.checkpoint = None if dummy else Checkpoint(config.path, pinned=for_gpu)
        if self.checkpoint:
            self.checkpoint.check(self.inventory)
        self.loaded, self.identity = LoadedWeights(), WeightIdentity(config.family.optional_prefixes, layout.world)
        self.expert_cache: ExpertCache | None = None  # once it is loaded

    @functools.cached_property
    def inventory(self) -> Inventory:
        everything = self._own if self._layout.ep_size == 1 else self._dry_run(RankLayout())
        return Inventory.of(everything.parts, self._family.unused_prefixes(self._config.family))

    @property
    def parts(self) -> list[Part]:
        """What this rank reads, if its tables are on the device."""
        return self._own.parts

    def fingerprint(self) -> bytes:
        """Of the config and a sample of the weights: a quick check, before loading, that machines have one model."""
        weights = self.checkpoint.sample(self.inventory.specs) if self.checkpoint else b""
        return hashlib.sha256(msgspec.json.encode(self._config.family) + weights).digest()

    def weight_bytes(self, dtype: torch.dtype, packing: Layout) -> WeightBytes:
        """With activations of `dtype`, and packed weights in the kernels' layout."""

        def size(tensor: torch.Tensor) -> int:
            return dtype.itemsize if tensor.dtype == _ACTIVATIONS else tensor.element_size()

        tables = [part for part in self.parts if part.role.startswith("table")]
        plain = [part.destination for part in self._own.loaded.direct if not part.role.startswith("table")]
        resident = sum(tensor.numel() * size(tensor) for tensor in plain)
        resident += sum(prepared_bytes(packed.weight, packing) for packed in self._own.loaded.packed)
        table_bytes = sum(math.prod(part.shape) * size(part.destination) for part in tables)
        return WeightBytes(resident, table_bytes, self._expert_sizes(packing))

    @property
    def _expert_stacks(self) -> list[PackedWeight]:
        """Each layer's up, and then its down."""
        return [packed for packed in self._own.loaded.packed if packed.spec.kind == "fp4"]

    def _expert_sizes(self, packing: Layout) -> ExpertSizes:
        if not (stacks := self._expert_stacks):
            return ExpertSizes()
        counts = [len(packed.spec.stacks) for packed in stacks[::2]]
        slot, stored = (sum(prepared_bytes(each.weight, form) for each in stacks) for form in (packing, Layout()))
        lent = stacks[0].weight.codes[0].nbytes
        return ExpertSizes(sum(counts), max(counts), slot // sum(counts), stored // sum(counts), lent)

    def load(
        self,
        options: ModelOptions,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        parallel: Parallel,
        check: Callable[[], None] = lambda: None,
        tables: Placement = "gpu",
        experts: ExpertPlacement | None = None,
    ) -> Model:
        """`check` is called between tensors, and ends the load by raising."""
        total = sum(self._values_read(part, tables) * self._value_bytes(part) for part in self.parts)
        total -= experts.on_disk * experts.sizes.stored_bytes if experts else 0
        quiet = not (logger.isEnabledFor(logging.INFO) and sys.stderr.isatty())
        package = logging.getLogger("sgl_engram")
        with (
            tqdm(desc="Weights", total=total, unit="B", unit_scale=True, mininterval=0.5, disable=quiet) as bar,
            logging_redirect_tqdm([package] if package.handlers else []),  # or lines would start at the bar's end
        ):
            values = Checksummed(self.checkpoint, self.identity) if self.checkpoint else RandomWeights(device)
            source = _WithProgress(values, bar, self._value_bytes, check)
            weights = Weights(source, ops, device, dtype, parallel, tables, self.checkpoint, loaded=self.loaded)
            if experts:
                specs = [packed.spec for packed in self._expert_stacks]
                self.expert_cache = ExpertCache(experts, list(zip(specs[::2], specs[1::2], strict=True)), weights)
                self.loaded.expert_cache = self.expert_cache
            return self._family.build(self._config.family, options, weights)

    def _dry_run(self, layout: RankLayout) -> _DryRun:
        run = _DryRun()
        options = ModelOptions(1, 0, range(self._config.vocab_size), keep_routing=False, round_wo_a_input=True)
        weights = Weights(run, Ops(), torch.device("meta"), _ACTIVATIONS, Parallel(layout), loaded=run.loaded)
        self._family.build(self._config.family, options, weights)
        return run

    def _values_read(self, part: Part, tables: Placement) -> int:
        if not part.role.startswith("table") or tables in ("gpu", "per_rank"):
            return part.destination.numel()
        return len(self._layout.machine.of(part.shape[0])) * part.shape[1] if tables == "shared" else 0

    def _value_bytes(self, part: Part) -> int:
        """As it is stored. Random weights count as bfloat16."""
        if self.checkpoint:
            return self.checkpoint.dtype(part.name).itemsize
        return part.destination.element_size() if part.precise else min(part.destination.element_size(), 2)
