"""The model families, by their config class."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from sgl_engram.configs.deepseek_v4 import DeepseekV4Config
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.configs.family import FamilyConfig
from sgl_engram.configs.llama import LlamaConfig
from sgl_engram.configs.longcat import LongcatConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import Model, ModelOptions
from sgl_engram.models.deepseek_v4 import sizes as deepseek_v4_sizes
from sgl_engram.models.deepseek_v4.model import DeepseekV4
from sgl_engram.models.deepseek_v41 import sizes as deepseek_v41_sizes
from sgl_engram.models.deepseek_v41.model import DeepseekV41
from sgl_engram.models.llama import sizes as llama_sizes
from sgl_engram.models.llama.model import Llama
from sgl_engram.models.longcat import sizes as longcat_sizes
from sgl_engram.models.longcat.model import Longcat
from sgl_kernel_ext.ops import Shapes


@dataclass(frozen=True)
class Family:
    """Each function takes the family's config first."""

    build: Callable[[Any, ModelOptions, Weights], Model]
    unused_prefixes: Callable[[Any], tuple[str, ...]]  # of the tensors that the model knowingly leaves out
    kernel_shapes: Callable[[Any, int, RankLayout], Shapes]
    rope_bytes: Callable[[Any, int], int]
    scratch_bytes: Callable[[Any, int, int, int], int]

    @classmethod
    def of(cls, build: Callable[[Any, ModelOptions, Weights], Model], sizes: ModuleType) -> Self:
        return cls(build, sizes.unused_prefixes, sizes.kernel_shapes, sizes.rope_bytes, sizes.scratch_bytes)


FAMILIES: dict[type[FamilyConfig], Family] = {
    DeepseekV41Config: Family.of(DeepseekV41, deepseek_v41_sizes),
    DeepseekV4Config: Family.of(DeepseekV4, deepseek_v4_sizes),
    LlamaConfig: Family.of(Llama, llama_sizes),
    LongcatConfig: Family.of(Longcat, longcat_sizes),
}
