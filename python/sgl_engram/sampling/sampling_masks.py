"""Which tokens top-k, top-p and min-p left to draw from. Trainers normalise their own logprobs over the same set."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sgl_engram.protocol.messages import SamplingMask, SamplingParams
from sgl_kernel_ext.transfer import download, upload

_ONE = 2.0**40  # the likeliest token's weight; sums of integers do not depend on the batch's shape


class SamplingMasks:
    """Of `logits` [rows, vocabulary], from which `tokens` [rows] were drawn. They reach the host as a bit a token."""

    def __init__(self, logits: Tensor, tokens: Tensor, each: Sequence[SamplingParams]) -> None:
        vocab_size, drawn = logits.shape[1], tokens.clamp_min(0).long()[:, None]
        filters = [(p.temperature, p.top_k or vocab_size, p.top_p, p.min_p) for p in each]
        temperature, top_k, top_p, min_p = upload(filters, torch.float32, logits.device).T[..., None]
        scaled = (logits - logits.amax(-1, keepdim=True)) / temperature.where(temperature > 0, 1)
        ordered = scaled.sort(descending=True).values
        mass = _weights(ordered).cumsum(-1)
        below_top_p = (mass[:, :-1] < top_p.double() * mass[:, -1:]) | (top_p >= 1)
        last = below_top_p.sum(-1, keepdim=True).minimum(top_k.long() - 1)
        kept = (scaled >= ordered.gather(1, last).maximum(min_p.log())) & scaled.isfinite() & (temperature > 0)
        kept.scatter_(1, drawn, True)  # the sampler rounds its sums differently, which can move the edge by a token
        total = (_weights(scaled) * kept).sum(-1)
        bits = F.pad(kept, (0, -vocab_size % 8)).unflatten(1, (-1, 8)).to(torch.uint8)
        packed = (bits << torch.arange(8, dtype=torch.uint8, device=logits.device)).sum(-1, dtype=torch.uint8)
        self._columns = [download(column) for column in (packed, scaled.gather(1, drawn)[:, 0], total)]

    def read(self) -> list[SamplingMask]:
        packed, drawn, total = (column.numpy() for column in self._columns)
        logprobs = drawn - np.log(np.maximum(total, 1) / _ONE)  # a row with no token to draw has no weight
        masks = np.unpackbits(packed, axis=1, bitorder="little").view(bool)
        return [
            SamplingMask(np.flatnonzero(mask).astype("<i4").tobytes(), logprob)
            for mask, logprob in zip(masks, logprobs.tolist(), strict=True)
        ]


def _weights(scaled: Tensor) -> Tensor:
    return (scaled.exp() * _ONE).long()
