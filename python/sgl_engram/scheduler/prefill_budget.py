"""How many more prompt rows a step has room for."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from sgl_engram.batch.req import Req, Run
from sgl_engram.batch.schedule_batch import Span
from sgl_engram.configs.server_args import MIXED_PREFILL_SIZE, ServerArgs

# Top and named logprobs of prompts in one step. Each becomes Python objects in two processes, while all streams wait.
MAX_SCORES = 1 << 18

_ROW_SECONDS = 1e-6  # that a Hopper GPU takes for one row of one layer


@dataclass(frozen=True)
class StepLimits:
    rows: int  # of prompts
    mixed_size: int  # see `mixed_work`
    copies_experts: bool = False  # if so, a step with a prompt may keep the host for seconds

    @classmethod
    def of(cls, args: ServerArgs, chunk: int) -> Self:
        return cls(chunk, args.mixed_prefill_size or MIXED_PREFILL_SIZE)

    @classmethod
    def with_cached_experts(cls, args: ServerArgs, chunk: int, room: int, sweep_seconds: float, layers: int) -> Self:
        """Any step of many rows copies all absent experts, so it is filled until computing takes as long as copying.

        Cutting a prompt sooner would copy them again, and shorten no stream's wait. There is memory for `room` rows.
        """
        balanced = int(sweep_seconds / (layers * _ROW_SECONDS)) // args.attn_dp_size
        asked = args.max_prefill_tokens // args.attn_dp_size if args.max_prefill_tokens else room
        rows = max(min(2 * balanced, room, asked), chunk)
        return cls(rows, args.mixed_prefill_size or max(3 * balanced, MIXED_PREFILL_SIZE), copies_experts=True)


@dataclass
class PrefillBudget:
    rows: int  # which bounds the step's memory
    work: float  # which bounds its time: rows, each counted by the share of the layers that it runs
    scores: int = MAX_SCORES

    @property
    def spent(self) -> bool:
        return self.rows < 1 or self.work < 1 or self.scores < 1

    def rows_for(self, req: Req, run: Run) -> int:
        """Of the rest of its prefill."""
        rows = min(self.rows, _score_limit(req, run, self.scores) - run.launched)
        if rows <= self.work:
            return rows
        return bisect.bisect_right(range(1, rows + 1), self.work, key=lambda count: _work(run, run.launched, count))

    def charge(self, span: Span) -> None:
        self.rows -= span.end - span.start
        self.work -= work_of(span)
        self.scores -= len(span.scored) * span.req.scores_per_row


def mixed_work(limit: int, decode_rows: int, backlog: Iterator[int]) -> int:
    """The prompt work for a step that streams are waiting for. `backlog` is each prompt's rows left, in order.

    Short steps keep the gaps between tokens even, and long ones compute a row more cheaply. So a step normally has a
    third of `limit`, up to half if that lets the first prompt end, and all of it only when prompts are piling up.
    """
    first = next(backlog)
    if any(rows > 2 * limit for rows in itertools.accumulate(backlog, initial=first)):
        size = limit
    else:
        size = min(max(first + decode_rows, limit // 3), limit // 2)
    return max(size - decode_rows, size // 2, 1)


def work_of(span: Span) -> float:
    return _work(span.run, span.start, span.end - span.start)


def _work(run: Run, start: int, rows: int) -> float:
    _entry, *layer_rows = run.plan.rows(start, start + rows)
    return sum(layer_rows) / len(layer_rows)


def _score_limit(req: Req, run: Run, scores: int) -> int:
    """Where the prefill ends or, if sooner, where its next rows will have used up `scores`."""
    if req.score_from is None or not req.scores_per_row:
        return run.prefill_end
    limit = max(req.score_from, run.launched) + math.ceil(scores / req.scores_per_row)
    return limit if limit < req.prompt_len - 1 else run.prefill_end
