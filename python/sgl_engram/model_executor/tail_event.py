"""Telling the host when a forward is nearly done, so that it can pick the next batch as late as possible."""

import itertools
from collections.abc import Sequence

import torch

# Work is counted in rows through one stage, which take about a microsecond each on a Hopper GPU.
_STAGE_OVERHEAD = 384  # reading a stage's weights
_LEAD = 7000  # as long as the host takes to queue a step from graphs
_EAGER_LEAD = 40_000  # and without them. A step's results are only sent once the next has been queued
_MIN_ROWS = 32  # a smaller step is over too soon for the wait to be worth its risk


def first_tail_stage(rows: Sequence[int], eager: bool) -> int | None:
    """The last stage from which the GPU has enough work left to hide the host's latency, given each stage's rows."""
    if rows[0] < _MIN_ROWS:
        return None
    left = itertools.accumulate(count + _STAGE_OVERHEAD for count in reversed(rows))
    lead = _EAGER_LEAD if eager else _LEAD
    return next((len(rows) - stages for stages, work in enumerate(left, 1) if work >= lead), None)


class TailEvent:
    def __init__(self, device: torch.device) -> None:
        # External, so that a graph that captures it records it on every replay.
        self._event = torch.cuda.Event(external=True) if device.type == "cuda" else None

    def record(self) -> None:
        if self._event:
            self._event.record()

    def wait(self) -> None:
        """For the latest forward that has recorded it."""
        if self._event:
            self._event.synchronize()
