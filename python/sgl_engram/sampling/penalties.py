"""Changes to logits that a request asks for: penalties, bias, and holding back its stop tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import Span
from sgl_engram.protocol.messages import SamplingParams
from sgl_kernel_ext.transfer import upload


def _penalised(params: SamplingParams) -> bool:
    return (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) != (1, 0, 0)


class Penalties:
    """Counts each slot's generated tokens on the device, since the newest may not have reached the host."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._counts = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)

    def apply(self, logits: Tensor, spans: Sequence[Span]) -> Tensor:
        """logits [spans, vocabulary] -> the ones to draw from. The input is left as it is."""
        if rows := [row for row, span in enumerate(spans) if _penalised(span.req.sampling)]:
            index = upload(rows, torch.int64, self._device)
            logits = logits.index_copy(0, index, self._penalise(logits[index], [spans[row] for row in rows]))
        if changes := [(row, *change) for row, span in enumerate(spans) for change in _additions(span).items()]:
            *where, amounts = zip(*changes, strict=True)
            index = upload(where, torch.int64, self._device)
            added = logits[index[0], index[1]] + upload(amounts, torch.float32, self._device)
            logits = logits.index_put((index[0], index[1]), added)
        return logits

    def count(self, tokens: Tensor, spans: Sequence[Span]) -> None:
        """Note the token that each span drew."""
        if pairs := [(row, span.run.lease.slot) for row, span in enumerate(spans) if _penalised(span.req.sampling)]:
            rows, slots = upload(pairs, torch.int64, self._device).T
            self._counts[slots, tokens[rows]] += 1

    def _penalise(self, logits: Tensor, spans: Sequence[Span]) -> Tensor:
        for span in spans:
            if span.end == span.run.prefill_end:  # the first draw in this slot
                output = upload(span.req.tokens[span.req.prompt_len : span.end], torch.int32, self._device)
                self._counts[span.run.lease.slot].zero_().index_add_(0, output, torch.ones_like(output))
        counts = self._counts[upload([span.run.lease.slot for span in spans], torch.int64, self._device)]
        each = [span.req.sampling for span in spans]
        sizes = [(params.repetition_penalty, params.frequency_penalty, params.presence_penalty) for params in each]
        repetition, frequency, presence = upload(sizes, torch.float32, self._device).T[..., None]
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        return torch.where(counts > 0, repeated - frequency * counts - presence, logits)


def _additions(span: Span) -> dict[int, float]:
    params = span.req.sampling
    if span.end - span.req.prompt_len < params.min_new_tokens:
        return params.logit_bias | dict.fromkeys(params.stop_token_ids, -torch.inf)
    return params.logit_bias
