"""Building a model from its weights, once it is known that they are all there."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Never

import torch
from tqdm import tqdm

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.weights import Part, Weights, WeightSource
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.random_weights import RandomWeights
from sgl_engram.models.base import Model, ModelOptions
from sgl_engram.models.registry import FAMILIES
from sgl_kernel_ext.ops import Ops

logger = logging.getLogger(__name__)


@dataclass
class _Survey:
    """A source that only notes what is asked of it."""

    parts: list[Part] = field(default_factory=list)

    def fill(self, parts: Sequence[Part]) -> None:
        self.parts += parts


@dataclass
class _Counted:
    source: WeightSource
    bar: "tqdm[Never]"

    def fill(self, parts: Sequence[Part]) -> None:
        self.source.fill(parts)
        self.bar.update(sum(part.destination.nbytes for part in parts))


class ModelLoader:
    """Making one checks every tensor's name, dtype and shape, and allocates nothing."""

    def __init__(self, config: ModelConfig, dummy: bool, layout: RankLayout) -> None:
        self._config, self._family = config, FAMILIES[type(config.family)]
        self.parts = self._survey(layout)
        self._checkpoint = None if dummy else Checkpoint(config.path)
        if self._checkpoint:
            everything = self.parts if layout.ep_size == 1 else self._survey(RankLayout())
            self._checkpoint.check(everything, self._family.unused_prefixes(config.family))

    def _survey(self, layout: RankLayout) -> list[Part]:
        survey = _Survey()
        options = ModelOptions(1, 0, range(self._config.vocab_size), keep_routing=False, round_wo_a_input=True)
        weights = Weights(survey, Ops(), torch.device("meta"), torch.bfloat16, Parallel(layout))
        self._family.build(self._config.family, options, weights)
        return survey.parts

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Once loaded. Unpacked weights take the activations' dtype."""
        tensors = [part.destination for part in self.parts]
        return sum(t.numel() * (dtype.itemsize if t.dtype == torch.bfloat16 else t.element_size()) for t in tensors)

    def load(
        self, options: ModelOptions, ops: Ops, device: torch.device, dtype: torch.dtype, parallel: Parallel
    ) -> Model:
        total, quiet = self.weight_bytes(torch.bfloat16), not logger.isEnabledFor(logging.INFO)
        with tqdm(desc="Weights", total=total, unit="B", unit_scale=True, mininterval=0.5, disable=quiet) as bar:
            source = _Counted(self._checkpoint or RandomWeights(device), bar)
            return self._family.build(self._config.family, options, Weights(source, ops, device, dtype, parallel))
