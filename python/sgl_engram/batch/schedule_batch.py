"""One step, as the scheduler decides it and as its results come back: host integers throughout."""

from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from sgl_engram.batch.req import Req, Run
from sgl_engram.mem_cache.routing_pool import Routing
from sgl_engram.protocol.messages import TokenLogprobs


class ForwardMode(Enum):
    EXTEND = auto()  # tokens that the host knows
    DECODE = auto()  # each request's last drawn token, which may only be on the device yet
    VERIFY = auto()  # guessed tokens, which must leave no trace until they are accepted


@dataclass(frozen=True, slots=True)
class Span:
    """The rows of one request in a step. Past its prefill, these are upper bounds until its results are in."""

    req: Req
    run: Run
    start: int
    end: int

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
    mode: ForwardMode
    spans: list[Span]
    engram_history: Tensor | None = None  # on extend, int32 [spans, ngram - 1]: the ids before each span
    chunked_req: Req | None = None  # the request whose prefill this step leaves unfinished
    drafts: int = 0  # on verify: how many, over all spans

    @property
    def only_seats(self) -> bool:
        """Whether it runs no row, since other servers have prefilled all its requests."""
        return self.mode is ForwardMode.EXTEND and all(span.run.prefilled for span in self.spans)

    def draws(self, span: Span) -> bool:
        """Whether the span's last row gives its request a token."""
        return span.req is not self.chunked_req and span.end < span.req.max_len


@dataclass(frozen=True, slots=True)
class Drafted:
    survival: list[float]  # for each draft, the estimated chance that it and those before it are right
    verified: int  # how many of them were tried


@dataclass(frozen=True, slots=True)
class SpanResult:
    tokens: list[int]  # one if the span draws, and one more for each accepted draft
    logprobs: list[TokenLogprobs]  # of those tokens, if they are reported
    prompt_logprobs: list[TokenLogprobs]  # one for each scored position
    routing: Routing | None  # of the span's last rows that count, at least of those routed
    finite: bool = True  # False if logits were not, which voids the rest
    drafted: Drafted | None = None
