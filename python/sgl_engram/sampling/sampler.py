"""Drawing each request's next token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import Span
from sgl_engram.grammar.guide import next_token_masks
from sgl_engram.protocol.messages import SamplingParams
from sgl_engram.sampling.penalties import Penalties
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.sampling import Draws
from sgl_kernel_ext.transfer import upload

_SAMPLE_STRIDE = 0x2545F4914F6CDD1D  # odd, and so large that the samples of neighbouring seeds share no noise


class Sampler:
    def __init__(self, slots: int, vocab_size: int, ops: Ops, device: torch.device) -> None:
        self._ops, self._device, self._vocab_size = ops, device, vocab_size
        self._penalties = Penalties(slots, vocab_size, device)

    def __call__(self, logits: Tensor, spans: Sequence[Span], positions: Tensor) -> Tensor:
        """logits [spans, vocabulary] -> int32 [spans]: the tokens at `positions`, negative where none can be drawn."""
        each = [span.req.sampling for span in spans]
        shapes = np.array([(params.temperature, params.top_p, params.min_p) for params in each]).T.copy()
        temperatures, top_p, min_p = upload(shapes, torch.float32, self._device)
        draws = Draws(
            temperatures,
            upload([min(params.top_k, self._vocab_size) for params in each], torch.int32, self._device),
            top_p,
            min_p,
            upload([_noise_seed(params) for params in each], torch.int64, self._device),
            positions,
            filtered=any(params.temperature and (params.top_k or params.top_p < 1) for params in each),
        )
        tokens = self._ops.sample(self._masked(self._penalties.apply(logits, spans), spans), draws)
        self._penalties.count(tokens, spans)
        return tokens

    def _masked(self, logits: Tensor, spans: Sequence[Span]) -> Tensor:
        guides = {row: span.req.guide for row, span in enumerate(spans) if span.req.guide and span.req.guided}
        if not guides:
            return logits
        masks = upload(next_token_masks(list(guides.values()), self._vocab_size), torch.int32, self._device)
        bits = masks[..., None] >> torch.arange(32, dtype=torch.int32, device=self._device)
        rows = upload(list(guides), torch.int64, self._device)
        allowed = (bits & 1).flatten(1)[:, : self._vocab_size].bool()
        return logits.index_copy(0, rows, logits[rows].where(allowed, -torch.inf))


def _noise_seed(params: SamplingParams) -> int:
    return (params.seed + params.sample_index * _SAMPLE_STRIDE) % 2**63
