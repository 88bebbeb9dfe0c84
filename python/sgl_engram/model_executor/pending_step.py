"""A step's results on their way to the host."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import Span, SpanResult
from sgl_engram.sampling.logprobs import Scores


@dataclass(frozen=True)
class PendingStep:
    """Every tensor here is a host copy that is filled by the time `done` has passed."""

    spans: list[Span]
    drawing: list[int]  # indices into `spans`, as are the other keys
    tokens: Tensor | None
    reporting: list[int]  # the drawing spans that report logprobs
    logprobs: Scores | None
    prompt_logprobs: dict[int, list[Scores]]
    routing: dict[int, Tensor]
    done: torch.cuda.Event | None

    def wait(self) -> list[SpanResult]:
        if self.done:
            self.done.synchronize()
        tokens = dict(zip(self.drawing, [] if self.tokens is None else self.tokens.tolist(), strict=True))
        logprobs = dict(zip(self.reporting, self.logprobs.read() if self.logprobs else [], strict=True))
        results = []
        for index in range(len(self.spans)):
            token, routing = tokens.get(index), self.routing.get(index)
            scored = [row for scores in self.prompt_logprobs.get(index, ()) for row in scores.read()]
            finite = (token is None or token >= 0) and all(math.isfinite(row.logprob) for row in scored)
            rows = None if routing is None else routing.numpy()
            results.append(SpanResult(token, logprobs.get(index), scored, rows, finite))
        return results
