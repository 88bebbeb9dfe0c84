"""Log-probabilities, computed on the device and read once they have reached the host."""

from collections.abc import Sequence

import numpy as np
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
        token_ids = np.zeros((len(asked), max(len(params.token_ids) for params in asked)), np.int64)
        for row, params in zip(token_ids, asked, strict=True):
            row[: len(params.token_ids)] = params.token_ids
        named = upload(token_ids, torch.int64, logits.device)
        own = logprobs.gather(1, tokens.clamp_min(0).long()[:, None])[:, 0]
        self._columns = [download(column) for column in (own, top.indices, top.values, logprobs.gather(1, named))]

    def read(self) -> list[TokenLogprobs]:
        """Rows are cut before they become lists, so that each costs only what it asked for."""
        rows = zip(self._asked, *(column.numpy() for column in self._columns), strict=True)
        return [
            TokenLogprobs(
                float(own),
                top_ids[: params.top].tolist(),
                top[: params.top].tolist(),
                named[: len(params.token_ids)].tolist(),
            )
            for params, own, top_ids, top, named in rows
        ]
