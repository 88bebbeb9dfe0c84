"""One step, as the scheduler decides it and as its results come back: host integers throughout."""

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sgl_engram.batch.req import Req, Run
from sgl_engram.mem_cache.routing_pool import Routing
from sgl_engram.protocol.messages import TokenLogprobs


# Not frozen, nor is `SpanResult`: there is one for each request in each step, and it would take four times as long.
@dataclass(slots=True)
class Span:
    """The rows of one request in a step. Past its prefill, these are upper bounds until its results are in."""

    req: Req
    run: Run
    start: int
    end: int

    @property
    def is_prefill(self) -> bool:
        """Whether the host knows its tokens. A decode's token may only be on the device yet."""
        return self.start < self.run.prefill_end

    @property
    def draws(self) -> bool:
        """Whether its last row gives the request a token."""
        return self.run.prefill_end <= self.end < self.req.max_len

    @property
    def scored(self) -> range:
        """The positions whose logits score the next token of the prompt."""
        first = self.req.score_from
        return range(0) if first is None else range(max(first, self.start), min(self.end, self.req.prompt_len - 1))

    @property
    def routed(self) -> range:
        """The positions whose routing is captured."""
        first = self.run.routed_from
        return range(0) if first is None else range(max(first, self.start), self.end)


@dataclass(frozen=True)
class ScheduleBatch:
    """The decodes' rows come first and run every stage. Each prefill chunk then runs the rows of its row plan."""

    decodes: list[Span] = field(default_factory=list)
    prefills: list[Span] = field(default_factory=list)
    drafts: int = 0  # over all decodes, which are verify blocks if there are any
    engram_history: Tensor | None = None  # int32 [prefills, ngram - 1]: the ids before each chunk

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills)

    @property
    def spans(self) -> list[Span]:
        return self.decodes + self.prefills

    @property
    def decode_rows(self) -> int:
        return len(self.decodes) + self.drafts

    @property
    def needs_masks(self) -> bool:
        """Whether a grammar must see the tokens of the step in flight before this one can sample."""
        return any(span.req.guided for span in self.decodes)

    @functools.cached_property
    def prefill_rows(self) -> NDArray[np.int64]:
        """[stages, prefills]: how many of each chunk's last rows a stage runs."""
        return np.array([span.run.plan.rows(span.start, span.end) for span in self.prefills]).T


def max_mixed_rows(chunk: int, mixed_size: int) -> int:
    """The most prompt rows beside decodes, however few layers they run. Memory is planned for that many."""
    return min(chunk, 2 * mixed_size)


@dataclass(frozen=True)
class StepShape:
    """What all data-parallel groups must know of each other's batches, so that their collectives match."""

    rows: list[int]  # the most that any group has in each stage, up to the last stage that has any
    prefilling: bool  # whether any group has a prefill chunk
    drafting: int  # the most requests that any group drafts for
    decoding: bool = False  # whether any group has a decode

    @classmethod
    def of(cls, batch: ScheduleBatch, stages: int) -> "StepShape":
        prefill_rows = batch.prefill_rows.sum(1).tolist() if batch.prefills else [0] * stages
        rows = [total for count in prefill_rows if (total := batch.decode_rows + count)]
        return cls(rows, bool(batch.prefills), len(batch.decodes) if batch.drafts else 0, bool(batch.decodes))


@dataclass(frozen=True, slots=True)
class Drafted:
    survival: list[float]  # for each draft, the estimated chance that it and those before it are right
    verified: int  # how many of them were tried


@dataclass(slots=True)
class SpanResult:
    tokens: list[int]  # one if the span draws, and one more for each accepted draft
    logprobs: list[TokenLogprobs]  # of those tokens, if they are reported
    prompt_logprobs: list[TokenLogprobs]  # one for each scored position
    routing: Routing | None  # of the span's last rows that count, at least of those routed
    finite: bool = True  # False if logits or KV were not, which voids the rest
    drafted: Drafted | None = None
