"""How many drafts a step verifies: the number that is expected to give the most tokens a second, which may be none."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sgl_engram.batch.req import Req
from sgl_engram.batch.schedule_batch import Drafted

_FIRST_PAUSE, _LONGEST_PAUSE = 16, 128  # plain steps before drafts are tried again
_MEMORY = 0.9  # what a step leaves of the earlier ones' weight
_LEAST_GAIN = 1.02  # sampling a block and sharing it out are not in the costs


@dataclass(frozen=True)
class Costs:
    """Microseconds, by ascending bucket."""

    draft: dict[int, int]  # by requests
    step: dict[int, int]  # by rows


class VerifyPolicy:
    """Without costs it verifies every draft.

    The drafts of this step do not exist yet, so each request's last ones stand in for them. Their confidences are
    trusted as far as they have lately come true.
    """

    def __init__(self, block: int, max_requests: int, costs: Costs | None) -> None:
        self.block, self._max_requests, self._costs = block, max_requests, costs
        self._accepted = self._promised = 0.0
        self._pause, self._plain_steps = _FIRST_PAUSE, 0

    def drafts(self, reqs: Sequence[Req]) -> int:
        if not 0 < len(reqs) <= self._max_requests:
            return 0
        if self._costs is None:
            return len(reqs) * self.block
        trust = (self._accepted + 0.1) / (self._promised + 0.1)
        hopes = np.array([req.survival or [1.0] * self.block for req in reqs])
        if drafts := _best_count(np.minimum(trust * hopes, 1), self._costs):
            self._pause, self._plain_steps = _FIRST_PAUSE, 0
            return drafts
        self._plain_steps += 1
        if self._plain_steps < self._pause or not _best_count(np.ones_like(hopes), self._costs):
            return 0
        self._pause, self._plain_steps = min(2 * self._pause, _LONGEST_PAUSE), 0
        return len(reqs)

    def observe(self, outcomes: Sequence[tuple[Req, Drafted, int]]) -> None:
        """One step's drafts, each with how many were accepted."""
        self._accepted = _MEMORY * self._accepted + sum(accepted for *_, accepted in outcomes)
        self._promised = _MEMORY * self._promised + sum(sum(each.survival[: each.verified]) for _, each, _ in outcomes)
        for req, drafted, _ in outcomes:
            req.survival = np.mean([req.survival or drafted.survival, drafted.survival], 0).tolist()


def _best_count(survival: NDArray[np.float64], costs: Costs) -> int:
    requests = len(survival)
    gains = [0.0, *itertools.accumulate(sorted(survival.flat, reverse=True))]
    drafting = next(cost for size, cost in costs.draft.items() if size >= requests)
    rates = {0: _LEAST_GAIN * requests / next(cost for size, cost in costs.step.items() if size >= requests)}
    for rows, cost in costs.step.items():
        if (drafts := min(rows - requests, survival.size)) > 0:
            rates.setdefault(drafts, (requests + gains[drafts]) / (drafting + cost))
    return max(rates, key=rates.__getitem__)
