"""Log-probabilities, computed on the device and read once they have reached the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_engram.protocol.messages import LogprobParams, TokenLogprobs
from sgl_kernel_ext.transfer import download, upload


class Scores:
    """The scores of `tokens` [rows] under `logits` [rows, vocabulary], with the extras that each row asks for."""

    def __init__(self, logits: Tensor, tokens: Tensor, asked: Sequence[LogprobParams]) -> None:
        self._asked = asked
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(max(params.top for params in asked))
        most = max(len(params.token_ids) for params in asked)
        named = upload(
            [params.token_ids + (0,) * (most - len(params.token_ids)) for params in asked], torch.int64, logits.device
        )
        own = logprobs.gather(1, tokens.clamp_min(0).long()[:, None])[:, 0]
        self._columns = [download(column) for column in (own, top.indices, top.values, logprobs.gather(1, named))]

    def read(self) -> list[TokenLogprobs]:
        rows = zip(self._asked, *(column.tolist() for column in self._columns), strict=True)
        return [
            TokenLogprobs(own, top_ids[: params.top], top[: params.top], named[: len(params.token_ids)])
            for params, own, top_ids, top, named in rows
        ]
