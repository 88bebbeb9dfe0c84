"""Log-probabilities, computed on the device and read once they have reached the host."""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from sgl_engram.batch.req import Req
from sgl_engram.protocol.messages import LogprobParams, TokenLogprobs
from sgl_engram.sampling.sampling_masks import SamplingMasks
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.transfer import download, upload

IMPOSSIBLE = torch.finfo(torch.float32).min  # for a token that a grammar bars: JSON has no infinity
MASKED_ROWS_AT_ONCE = 32  # sorting a row takes ten times its size


class Scores:
    """The scores of `tokens` [rows] under `logits` [rows, vocabulary], with the extras that each row asks for."""

    def __init__(self, ops: Ops, logits: Tensor, tokens: Tensor, asked: Sequence[LogprobParams]) -> None:
        self._asked = asked
        token_ids = np.zeros((len(asked), 1 + max(len(params.token_ids) for params in asked)), np.int64)
        for row, params in zip(token_ids[:, 1:], asked, strict=True):
            if params.token_ids:
                row[: len(params.token_ids)] = params.token_ids
        wanted = upload(token_ids, torch.int64, logits.device)
        wanted[:, 0] = tokens.clamp_min(0)
        named, top, top_ids = ops.logprobs(logits, wanted, max(params.top for params in asked))
        others = top.clamp_min(IMPOSSIBLE), named[:, 1:].clamp_min(IMPOSSIBLE)
        self._columns = [download(column) for column in (named[:, 0].contiguous(), top_ids, *others)]

    def read(self) -> list[TokenLogprobs]:
        """Rows are cut before they become lists, so that each costs only what it asked for."""
        own, top_ids, _, named = self._columns
        if not (top_ids.shape[1] or named.shape[1]):
            return list(map(TokenLogprobs, own.tolist()))
        rows = zip(self._asked, *(column.numpy() for column in self._columns), strict=True)
        return [
            TokenLogprobs(
                float(own),
                tuple(top_ids[: params.top].tolist()),
                tuple(top[: params.top].tolist()),
                tuple(named[: len(params.token_ids)].tolist()),
            )
            for params, own, top_ids, top, named in rows
        ]


class OutputScores:
    """The scores of drawn tokens, one for each of `reqs`: at their temperature, and before top-k and top-p.

    `logits` is overwritten.
    """

    def __init__(self, ops: Ops, logits: Tensor, tokens: Tensor, reqs: Sequence[Req]) -> None:
        asked = [req.logprobs or LogprobParams() for req in reqs]
        self._masked_rows = [row for row, params in enumerate(asked) if params.sampling_mask]
        self._masks = []
        for start in range(0, len(self._masked_rows), MASKED_ROWS_AT_ONCE):
            rows = self._masked_rows[start : start + MASKED_ROWS_AT_ONCE]
            index = upload(rows, torch.int64, logits.device)
            self._masks.append(SamplingMasks(logits[index], tokens[index], [reqs[row].sampling for row in rows]))
        temperatures = [(req.sampling.temperature or 1) if p.with_temperature else 1 for req, p in zip(reqs, asked)]
        if any(temperature != 1 for temperature in temperatures):
            logits /= upload(temperatures, torch.float32, logits.device)[:, None]
        self._scores = Scores(ops, logits, tokens, asked)

    def read(self) -> list[TokenLogprobs]:
        scores = self._scores.read()
        for row, mask in zip(self._masked_rows, (mask for tile in self._masks for mask in tile.read()), strict=True):
            scores[row] = replace(scores[row], sampling_mask=mask)
        return scores
