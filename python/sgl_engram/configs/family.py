"""What the engine asks of every model family's config."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import StateSpec
from sgl_engram.configs.vision import VisionConfig

Count = Annotated[int, Meta(gt=0)]
Index = Annotated[int, Meta(ge=0)]
Dtype = Literal["bfloat16", "float32"]


class FamilyConfig(Struct, frozen=True, kw_only=True):
    """A subclass adds its published fields. The defaults here describe a dense model of text."""

    quantised: ClassVar[bool] = False  # whether its weights and cache are in FP8 and FP4
    quantization: ClassVar[dict[str, Any]] = {}  # its published `quantization_config`
    batch_invariant: ClassVar[bool] = False  # whether our kernels give its rows the same bits in any step
    cpu_dtype: ClassVar[Dtype] = "float32"  # what `--dtype auto` means there, where bfloat16 is the slower
    has_generation_config: ClassVar[bool] = True  # whether `generation_config.json` applies, if it is there
    optional_prefixes: ClassVar[tuple[str, ...]] = ()  # of the tensors that flags can leave out
    rounds_wo_a_input: ClassVar[bool] = True  # unless a flag says otherwise, and if it has that GEMM

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    max_position_embeddings: Count

    # Which optional parts are served. These come from the flags as well as the checkpoint.
    vision: VisionConfig | None = None
    drafts: Index = 0  # the most in a step; 0 leaves the draft stages out
    draft_context: bool = False  # whether what drafts read is kept, for this server or the one that it hands over to

    @classmethod
    def fields(cls, raw: dict[str, Any], _args: ServerArgs) -> dict[str, Any]:
        """This struct's fields, not yet checked, from the object in `config.json`."""
        text = msgspec.convert(raw.get("text_config") or raw, dict[str, Any])
        return without_nulls(text) | {"vision": None, "drafts": 0, "draft_context": False}

    def state(self, packed: bool) -> StateSpec:
        """`packed` is true unless the activations are float32."""
        raise NotImplementedError

    def divides(self, layout: RankLayout) -> bool:
        raise NotImplementedError

    @property
    def experts_per_token(self) -> int:
        return 0

    @property
    def routed_layers(self) -> int:
        """How many rows of experts a token's routing has."""
        return self.num_hidden_layers

    @property
    def tables(self) -> int:
        """How many n-gram tables `--engram-config` places."""
        return 0

    @property
    def use_engram(self) -> bool:
        return False

    @property
    def ngram_embedding_n(self) -> int:
        """The longest n-gram of an n-gram input embedding, which Engram is not."""
        return 0


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def require(holds: bool, message: str) -> None:
    """For `__post_init__`, whose errors msgspec reports as its own."""
    if not holds:
        raise ValueError(message)
