"""Changes to logits that a request asks for: penalties, bias, and holding back its stop tokens."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class _Change:
    """Amounts to add to some tokens' logits. There may be many, so they go to the device once, not in every step."""

    tokens: Tensor
    amounts: Tensor
    until: int  # the first position that it leaves alone


class Penalties:
    """Counts each slot's generated tokens on the device, since the newest may not have reached the host."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._counts = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)
        self._biases: list[_Change | None] = [None] * slots
        self._holds: list[_Change | None] = [None] * slots

    def load_params(self, span: Span) -> None:
        req, params, slot = span.req, span.req.sampling, span.run.allocation.slot
        if _sizes(params) != (1, 0, 0):
            output = upload(req.tokens[req.prompt_len :], torch.int32, self._device)
            self._counts[slot].zero_().index_add_(0, output, torch.ones_like(output))
        held = dict.fromkeys(params.stop_token_ids if params.min_new_tokens else (), _HELD_BACK)
        self._biases[slot] = self._change(params.logit_bias, NEVER)
        self._holds[slot] = self._change(held, req.prompt_len + params.min_new_tokens)

    def apply(self, logits: Tensor, block: Block) -> Tensor:
        """In place, to logits [spans, width, vocabulary]."""
        if rows := _penalised(block):
            logits = self._penalise(logits, block, rows)
        return self._add(self._add(logits, block, self._biases), block, self._holds)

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
        return logits.index_copy_(0, index, torch.where(counts > 0, repeated - frequency * counts - presence, own))

    def _change(self, amounts: dict[int, float], until: int) -> _Change | None:
        if not amounts:
            return None
        tokens = upload(list(amounts), torch.int32, self._device)
        return _Change(tokens, upload(list(amounts.values()), torch.float32, self._device), until)

    def _add(self, logits: Tensor, block: Block, by_slot: list[_Change | None]) -> Tensor:
        changes = {
            row: change
            for row, span in enumerate(block.spans)
            if (change := by_slot[span.run.allocation.slot]) and len(span.req.tokens) < change.until
        }
        if not changes:
            return logits
        tokens = torch.cat([change.tokens for change in changes.values()])
        amounts = torch.cat([change.amounts for change in changes.values()])
        each = upload([(row, c.until, len(c.tokens)) for row, c in changes.items()], torch.int64, self._device)
        rows, until = each[:, :2].repeat_interleave(each[:, 2], 0, output_size=len(tokens)).T
        added = amounts[:, None].where(block.positions[rows] < until[:, None], 0)
        logits[rows, :, tokens] += added
        return logits
