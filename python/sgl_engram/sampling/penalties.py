"""Changes to logits that a request asks for: penalties, bias, and holding back its stop tokens."""

import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import Span
from sgl_engram.protocol.messages import SamplingParams
from sgl_engram.sampling.block import Block
from sgl_kernel_ext.rows import NEVER
from sgl_kernel_ext.transfer import upload

# Below any bias, but finite even at the lowest temperature: a grammar that allows nothing else can still end its reply.
_HELD_BACK = -1e31


def _sizes(params: SamplingParams) -> tuple[float, float, float]:
    return params.repetition_penalty, params.frequency_penalty, params.presence_penalty


def _penalised(block: Block) -> list[int]:
    return [row for row, span in enumerate(block.spans) if _sizes(span.req.sampling) != (1, 0, 0)]


class Penalties:
    """Counts each slot's generated tokens on the device, since the newest may not have reached the host."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._counts = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)

    def seat(self, span: Span) -> None:
        if _sizes(span.req.sampling) != (1, 0, 0):
            output = upload(span.req.tokens[span.req.prompt_len :], torch.int32, self._device)
            self._counts[span.run.lease.slot].zero_().index_add_(0, output, torch.ones_like(output))

    def apply(self, logits: Tensor, block: Block) -> Tensor:
        """logits [spans, width, vocabulary] -> the ones to draw from. The input is left as it is."""
        if rows := _penalised(block):
            logits = self._penalise(logits, block, rows)
        reqs = list(enumerate(span.req for span in block.spans))
        bias = [(row, token, NEVER, amount) for row, req in reqs for token, amount in req.sampling.logit_bias.items()]
        held = [
            (row, token, until, _HELD_BACK)
            for row, req in reqs
            if len(req.tokens) < (until := req.prompt_len + req.sampling.min_new_tokens)
            for token in req.sampling.stop_token_ids
        ]
        return self._add(self._add(logits, block, bias), block, held)

    def count(self, tokens: Tensor, kept: Tensor | None, block: Block) -> None:
        """Note the first `kept` [spans] of tokens [spans, width], or else all of them."""
        if rows := _penalised(block):
            index = upload(rows, torch.int64, self._device)
            places = block.slots[index, None].long() * self._counts.shape[1] + tokens[index].clamp_min(0)
            ranks = torch.arange(tokens.shape[1], device=self._device)
            counted = torch.ones_like(places) if kept is None else ranks < kept[index, None]
            self._counts.view(-1).index_add_(0, places.flatten(), counted.flatten().int())

    def _penalise(self, logits: Tensor, block: Block, rows: list[int]) -> Tensor:
        index = upload(rows, torch.int64, self._device)
        own = logits[index]
        added = torch.zeros_like(own)
        added[:, 0] = self._counts[block.slots[index]]
        added[:, 1:].scatter_(2, block.drafts[index, :, None].long(), 1)
        counts = added.cumsum_(1)
        sizes = upload([_sizes(block.spans[row].req.sampling) for row in rows], torch.float32, self._device)
        repetition, frequency, presence = sizes.T[..., None, None]
        repeated = torch.where(own > 0, own / repetition, own * repetition)
        return logits.index_copy(0, index, torch.where(counts > 0, repeated - frequency * counts - presence, own))

    def _add(self, logits: Tensor, block: Block, changes: list[tuple[int, int, int, float]]) -> Tensor:
        """Each change is a row, a token, the position before which it applies, and an amount."""
        if not changes:
            return logits
        *places, amounts = zip(*changes, strict=True)
        rows, tokens, until = upload(places, torch.int64, self._device)
        added = upload(amounts, torch.float32, self._device)[:, None].where(block.positions[rows] < until[:, None], 0)
        logits = logits.clone()
        logits[rows, :, tokens] += added
        return logits
