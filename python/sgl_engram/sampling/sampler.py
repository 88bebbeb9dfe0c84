"""Drawing each request's next tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import Span
from sgl_engram.grammar.guide import next_token_masks
from sgl_engram.protocol.messages import SamplingParams
from sgl_engram.sampling.block import Block
from sgl_engram.sampling.penalties import Penalties
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.sampling import Draws
from sgl_kernel_ext.transfer import upload

_SAMPLE_STRIDE = 0x2545F4914F6CDD1D  # odd, and so large that the samples of neighbouring seeds share no noise


class Sampler:
    """Keeps each slot's settings on the device, where a graph can read them too."""

    def __init__(self, slots: int, vocab_size: int, ops: Ops, device: torch.device) -> None:
        self._ops, self._device, self._vocab_size = ops, device, vocab_size
        self.penalties = Penalties(slots, vocab_size, device)
        self._shapes = torch.zeros(3, slots + 1, device=device)  # temperature, top_p, min_p
        self._top_k = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        self._seeds = torch.zeros(slots + 1, dtype=torch.int64, device=device)

    def load_params(self, spans: Sequence[Span]) -> None:
        """Before the first draw in these spans' slots."""
        each = [span.req.sampling for span in spans]
        whole = [[span.run.allocation.slot for span in spans], [p.top_k for p in each], list(map(_noise_seed, each))]
        slots, top_k, seeds = upload(whole, torch.int64, self._device)
        self._top_k[slots], self._seeds[slots] = top_k.clamp_max(self._vocab_size).int(), seeds
        self._shapes[:, slots] = upload(
            [(p.temperature, p.top_p, p.min_p) for p in each], torch.float32, self._device
        ).T
        for span in spans:
            self.penalties.load_params(span)

    def draws(self, slots: Tensor, positions: Tensor, filtered: bool) -> Draws:
        temperatures, top_p, min_p = self._shapes.index_select(1, slots)
        top_k, seeds = self._top_k.index_select(0, slots), self._seeds.index_select(0, slots)
        return Draws(temperatures, top_k, top_p, min_p, seeds, positions, filtered)

    def __call__(self, logits: Tensor, block: Block, drafts: Sequence[Sequence[int]] = ()) -> tuple[Tensor, Tensor]:
        """The tokens, int32 [spans, width] and negative where none can be drawn, and the logits that they came from.

        Those are `logits` [spans, width, vocabulary], to which penalties, bias and masks are applied in place.
        Grammars must have seen every earlier token, and need the block's `drafts` on the host if it has any.
        """
        each, width = [span.req.sampling for span in block.spans], logits.shape[1]
        filtered = any(params.temperature and (params.top_k or params.top_p < 1) for params in each)
        draws = self.draws(block.slots[:, None].expand(-1, width).flatten(), block.positions.flatten(), filtered)
        logits = self.penalties.apply(logits.contiguous(), block)
        if guides := {row: span.req.guide for row, span in enumerate(block.spans) if span.req.guided}:
            ahead = [
                step for row, guide in guides.items() if guide for step in guide.along(drafts[row] if drafts else ())
            ]
            rows = upload([row * width + step for row in guides for step in range(width)], torch.int32, self._device)
            masks = upload(next_token_masks(ahead, self._vocab_size), torch.int32, self._device)
            self._ops.mask_tokens(logits.flatten(0, 1), rows, masks)
        return self._ops.sample(logits.flatten(0, 1), draws).view(-1, width), logits


def _noise_seed(params: SamplingParams) -> int:
    return (params.seed + params.sample_index * _SAMPLE_STRIDE) % 2**63
