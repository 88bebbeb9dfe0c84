"""What the engine needs of a model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from sgl_engram.layers.engram.hasher import EngramHasher
from sgl_engram.layers.engram.tables.readers import Table
from sgl_engram.layers.step import Step

# A carry is what one stage hands to the next: a NamedTuple whose fields are each None or a tensor [rows, ...], so
# that the engine can drop rows between stages. A field keeps its width and dtype wherever its name appears.
Carry = Any
Stage = Callable[[Carry, Step], Carry]


def map_carry(carry: Carry, change: Callable[[str, Tensor], Tensor]) -> Carry:
    return type(carry)(*(None if value is None else change(name, value) for name, value in carry._asdict().items()))


class Tokens(NamedTuple):
    """The first stage's carry."""

    ids: Tensor  # int32 [rows]
    in_image: Tensor  # bool [rows]
    embedded: Tensor  # [rows, hidden]


class Features(NamedTuple):
    """The last stage's result."""

    hidden: Tensor  # [rows, hidden], normalised
    routing: Tensor | None  # int32 [rows, layers, experts per token], if it is kept


@dataclass(frozen=True)
class ModelOptions:
    slots: int
    context_len: int
    token_map: Sequence[int]  # empty without Engram
    keep_routing: bool
    round_wo_a_input: bool


class Draft(Protocol):
    @property
    def rows(self) -> int:
        """How many rows it runs for each sequence, from the anchor's position on."""

    def __call__(self, anchors: Tensor, step: Step, draw: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, Tensor]:
        """Guess the tokens after `anchors` [sequences], which are drawn but not yet fed. It changes no state.

        `draw(logits, i)` picks each sequence's guess i. Returns the guesses, int32 [sequences, drafts], and for each
        the logit of its being right if those before it are.
        """


class Model(Protocol):
    @property
    def stages(self) -> Sequence[Stage]:
        """An entry stage, then one for each layer."""

    @property
    def divided_fields(self) -> Collection[str]:
        """The fields of its carries that hold only a rank's own rows, where `Step.division` divides them."""

    @property
    def engram_hasher(self) -> EngramHasher | None: ...

    @property
    def engram_tables(self) -> Mapping[int, Table]:
        """In the hasher's order, by the stage that reads each through `Step.prefetched`."""

    @property
    def vision(self) -> Callable[[Tensor], Tensor] | None:
        """A canvas, uint8 [height, width, 3] -> the embeddings of its span, [rows, hidden]."""

    @property
    def draft(self) -> Draft | None: ...

    def embed(self, ids: Tensor) -> Tensor:
        """int32 [rows] -> [rows, hidden]. Rows in images, whose ids are past the vocabulary, hold anything."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> float32 [rows, vocabulary]."""
