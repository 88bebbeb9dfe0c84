"""What the ranks settle between them before each forward."""

import itertools

from sgl_engram.batch.schedule_batch import ScheduleBatch, StepShape
from sgl_engram.distributed.groups import Parallel


class Ranks:
    def __init__(self, parallel: Parallel, stages: int) -> None:
        self._parallel, self._stages = parallel, stages

    def agree(self, batch: ScheduleBatch) -> StepShape:
        """All ranks call this in every round, with an empty batch if they are idle."""
        own = StepShape.of(batch, self._stages)
        if self._parallel.layout.dp_size == 1:
            return own
        values = [own.prefilling, own.drafting, own.decoding, *own.rows, *[0] * (self._stages - len(own.rows))]
        prefilling, drafting, decoding, *rows = map(max, zip(*self._parallel.host.all_gather_integers(values)))
        return StepShape(list(itertools.takewhile(bool, rows)), bool(prefilling), drafting, bool(decoding))
