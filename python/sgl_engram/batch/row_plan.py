"""Which rows each stage of a prefill has to run."""

from dataclasses import dataclass
from typing import Self

from sgl_engram.configs.state import Cone


@dataclass(frozen=True)
class RowPlan:
    """A stage runs the rows from its floor on, and their windows stop at that floor.

    So its first `window - 1` outputs are wrong unless the floor is 0, and the next stage's floor is where they end.
    Floors never fall from one stage to the next. A chunk runs its intersection with the plan.
    """

    floors: tuple[int, ...]  # of the entry stage, then of each layer
    cached: int  # rows below this position read their paged records and never write them

    @classmethod
    def covering(cls, cone: Cone, first_result: int, cached: int, decoder_floor: int = 0) -> Self:
        """The fewest rows that give every result from `first_result` on, and every paged record from `cached` on.

        A `decoder_floor` cuts the windows of the layers from the last source on, which changes their results.
        """
        floors = []
        first = max(first_result - (cone.kept_results - 1), 0)
        for layer in reversed(range(cone.layers)):
            first = max(first - (cone.window - 1), decoder_floor if layer >= cone.last_source else 0)
            floors.append(first)
            if layer == cone.last_source:
                first = min(first, max(cached - cone.overlap, 0))
        return cls((first, *reversed(floors)), cached)

    def rows(self, start: int, end: int) -> list[int]:
        """For each stage, how many of the last rows from `start` to `end` it runs."""
        return [max(end - max(start, floor), 0) for floor in self.floors]
