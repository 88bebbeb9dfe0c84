"""Checking a prefill server's results, since the front and the scheduler trust whatever reaches them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.disaggregation.errors import HandoffError
from sgl_engram.protocol.messages import Generate, LogprobParams, Output, SamplingMask, TokenLogprobs


@dataclass
class ExpectedResults:
    """What one request has asked for and has not yet been sent."""

    request: Generate
    vocab_size: int
    scores: int
    routing_bytes: int

    @classmethod
    def of(cls, request: Generate, config: ModelConfig) -> "ExpectedResults":
        def rows(start: int | None, end: int) -> int:
            return 0 if start is None else max(end - start, 0)

        length, first_scored = len(request.input_ids), request.logprobs.prompt_start if request.logprobs else None
        routed = rows(request.routing_start, length - (request.sampling.max_new_tokens == 0))
        row_bytes = 4 * config.num_layers * config.experts_per_token
        return cls(request, config.vocab_size, rows(first_scored, length - 1), routed * row_bytes)

    def take(self, output: Output) -> None:
        self.scores -= len(output.prompt_logprobs)
        self.routing_bytes -= len(output.routing)
        tokens = int(output.finish is not None and self.request.sampling.max_new_tokens > 0)
        if not (
            min(self.scores, self.routing_bytes) >= 0
            and not (output.finish and (self.scores or self.routing_bytes))
            and len(output.token_ids) == tokens
            and len(output.logprobs) == (tokens if self.request.logprobs else 0)
            and self._are_tokens(output.token_ids)
            and all(map(self._fits, output.logprobs + output.prompt_logprobs))
            and all(self._mask_fits(scores.sampling_mask) for scores in output.logprobs)
        ):
            raise HandoffError("the prefill server's results do not fit the request")

    def _fits(self, scores: TokenLogprobs) -> bool:
        asked = self.request.logprobs or LogprobParams()
        return (
            len(scores.top_ids) == len(scores.top_logprobs) <= asked.top
            and len(scores.asked_logprobs) == len(asked.token_ids)
            and self._are_tokens(scores.top_ids)
        )

    def _mask_fits(self, mask: SamplingMask | None) -> bool:
        if not (self.request.logprobs and self.request.logprobs.sampling_mask):
            return mask is None
        return mask is not None and len(mask.token_ids) % 4 == 0 and self._are_tokens(array("i", mask.token_ids))

    def _are_tokens(self, ids: Sequence[int]) -> bool:
        return all(0 <= token < self.vocab_size for token in ids)
