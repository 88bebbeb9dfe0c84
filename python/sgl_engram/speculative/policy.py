"""How many drafts a step verifies: the number that is expected to give the most tokens a second, which may be none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sgl_engram.batch.req import Req
from sgl_engram.batch.schedule_batch import Drafted, Span, SpanResult

_MIN_BACKOFF, _MAX_BACKOFF = 16, 128  # plain steps before drafts are tried again
_DECAY = 0.9  # of the moving sums, in each step
_MIN_GAIN = 1.02  # laying out and sampling a block are not in the costs


@dataclass(frozen=True)
class Costs:
    """Microseconds, by ascending bucket."""

    draft: dict[int, int]  # by requests
    step: dict[int, int]  # by rows, with every expert on the device
    copies: Sequence[int] = ()  # by the exact number of rows: of the cached experts that they are expected to miss


class VerifyPolicy:
    """Without costs it verifies every draft.

    The drafts of this step do not exist yet, so each request's last ones stand in for them. Their confidences are
    scaled by the recent ratio of accepted to predicted drafts. The expected copies of experts are scaled likewise, if
    there is a `copy_clock` to tell the microseconds that the collected steps have spent on them.
    """

    def __init__(
        self, block: int, max_requests: int, costs: Costs | None, copy_clock: Callable[[], int] | None = None
    ) -> None:
        self.block, self._max_requests, self._costs = block, max_requests, costs
        self._accepted = self._predicted = 0.0
        self._copy_clock, self._last_reading = copy_clock, 0
        self._copied = self._expected_copies = 0.0
        self._backoff, self._plain_steps = _MIN_BACKOFF, 0

    def drafts(self, reqs: Sequence[Req]) -> int:
        if not 0 < len(reqs) <= self._max_requests:
            return 0
        if self._costs is None:
            return len(reqs) * self.block
        calibration = (self._accepted + 0.1) / (self._predicted + 0.1)
        survival = np.array([req.survival or [1.0] * self.block for req in reqs])
        copy_scale = self._copied / self._expected_copies if self._expected_copies else 1
        if drafts := _best_count(np.minimum(calibration * survival, 1), self._costs, copy_scale):
            self._backoff, self._plain_steps = _MIN_BACKOFF, 0
            return drafts
        self._plain_steps += 1
        if self._plain_steps < self._backoff or not _best_count(np.ones_like(survival), self._costs, copy_scale):
            return 0
        self._backoff, self._plain_steps = min(2 * self._backoff, _MAX_BACKOFF), 0
        return len(reqs)

    def observe(self, outcomes: Sequence[tuple[Req, Drafted, int]]) -> None:
        """One step's drafts, each with how many were accepted."""
        self._accepted = _DECAY * self._accepted + sum(accepted for *_, accepted in outcomes)
        self._predicted = _DECAY * self._predicted + sum(sum(each.survival[: each.verified]) for _, each, _ in outcomes)
        for req, drafted, _ in outcomes:
            req.survival = np.mean([req.survival or drafted.survival, drafted.survival], 0).tolist()

    def observe_copies(self, spans: Sequence[Span], results: Sequence[SpanResult]) -> None:
        """After every step. One with a prompt in it says nothing of what a decode row misses."""
        if not (self._copy_clock and self._costs):
            return
        before, self._last_reading = self._last_reading, self._copy_clock()
        rows = sum(1 + (result.drafted.verified if result.drafted else 0) for result in results)
        if rows < len(self._costs.copies) and not any(span.is_prefill for span in spans):
            self._copied = _DECAY * self._copied + self._last_reading - before
            self._expected_copies = _DECAY * self._expected_copies + self._costs.copies[rows]


def _best_count(survival: NDArray[np.float64], costs: Costs, copy_scale: float) -> int:
    requests = len(survival)
    tokens = requests + np.concatenate([[0], np.sort(survival, None)[::-1].cumsum()])  # by the number of drafts
    rows = requests + np.arange(len(tokens))
    times = np.array([*costs.step.values(), np.inf])[np.searchsorted(list(costs.step), rows)]
    if costs.copies:
        times += copy_scale * np.array(costs.copies[requests : requests + len(tokens)])
    times[0] /= _MIN_GAIN
    times[1:] += next(cost for size, cost in costs.draft.items() if size >= requests)
    return int(np.argmax(tokens / times))
