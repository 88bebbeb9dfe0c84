"""The parts of a step around a verify: drafting before it, and accepting after it, with no wait for the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_engram.batch.cursors import Cursors
from sgl_engram.batch.forward_batch import DecodeInputs, padding_rows
from sgl_engram.layers.step import Step, bounded_by
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.models.base import Draft
from sgl_engram.sampling.sampler import Sampler
from sgl_engram.speculative.ragged import allot_rows, count_kept, lay_out
from sgl_kernel_ext.graphs import Buckets, decode_buckets
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import Streams
from sgl_kernel_ext.transfer import download, upload

_ROW_BUCKETS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)

# `NgramEmbeddingManager.update_after_verify`
CommitHistory = Callable[[Tensor, Tensor, Tensor], None]


@dataclass(frozen=True)
class Proposal:
    """Verify blocks. They lie in fixed buffers, and are only good until the next proposal."""

    inputs: DecodeInputs  # each request's anchor and the drafts that it tries, flattened
    slots: Tensor  # int32 [requests]
    drafts: Tensor  # int32 [requests, block], of which only the first are tried
    counts: Tensor  # int32 [requests]: the rows of each in `inputs`

    def whole_blocks(self) -> Tensor:
        """[requests * (block + 1)]: each request's rows in `inputs`, with its last repeated to fill a block."""
        ranks = torch.arange(self.drafts.shape[1] + 1, dtype=torch.int32, device=self.counts.device)
        return ((self.counts.cumsum(0) - self.counts)[:, None] + ranks.minimum(self.counts[:, None] - 1)).flatten()


class Verified(NamedTuple):
    kept: Tensor  # [requests]: how many of each one's rows and tokens count
    tried: Tensor  # [requests]: how many rows it had
    survival: Tensor  # [requests, block]

    def download(self) -> "Verified":
        return Verified(*map(download, self))


class _Buffers:
    """What the phases hand each other, at fixed addresses. Each has room for the largest batch."""

    def __init__(self, requests: int, block: int, padding_slot: int, device: torch.device) -> None:
        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.requests = integers(3, requests)  # each one's slot and most rows; the step's drafts, repeated
        self.requests[0] = padding_slot
        self.ids = integers(requests, block + 1)  # each anchor, then its drafts
        self.survival = torch.zeros(requests, block, device=device)
        self.counts = integers(requests)
        self.rows = padding_rows(padding_slot, requests * (block + 1), device)
        self.input_ids = integers(len(self.rows))
        self.tokens = integers(requests, block + 1)


@dataclass
class Speculator:
    """A draft is accepted when it equals the token that the model draws there, so the reply never depends on drafts."""

    draft: Draft
    block: int
    max_requests: int
    pools: StatePools
    cursors: Cursors
    sampler: Sampler
    ops: Ops
    commit_history: CommitHistory

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Drop the graphs, and the last proposal, which a capture would otherwise accept again."""
        self._buffers = _Buffers(self.max_requests, self.block, self.pools.padding_slot, self.pools.device)
        max_rows = len(self._buffers.rows)
        self.row_buckets = [size for size in _ROW_BUCKETS if size < max_rows] + [max_rows]
        self._run_draft: Callable[[int], None] = functools.partial(self._draft, streams=Streams())
        self._run_accept: Callable[[int], Tensor] = self._accept

    def capture(self, pool: tuple[int, int], streams: Streams) -> None:
        buckets = decode_buckets(self.max_requests)
        self._run_draft = Buckets(functools.partial(self._draft, streams=streams), buckets, pool)
        self._run_accept = Buckets(self._accept, buckets, pool)

    def propose(self, slots: list[int], max_rows: list[int], drafts: int, common_requests: int) -> Proposal:
        """Share `drafts` among the requests in `slots`. Data-parallel groups all draft for `common_requests`."""
        buffers, count, padding = self._buffers, len(slots), self.max_requests - len(slots)
        requests = [slots + [self.pools.padding_slot] * padding, max_rows + [0] * padding, [drafts] * self.max_requests]
        buffers.requests.copy_(upload(requests, torch.int32, self.pools.device))
        self._run_draft(common_requests)
        inputs = DecodeInputs(buffers.rows[: count + drafts], buffers.input_ids[: count + drafts])
        return Proposal(inputs, buffers.requests[0, :count], buffers.ids[:count, 1:], buffers.counts[:count])

    def accept(self, tokens: Tensor) -> Verified:
        """Given the model's tokens [requests, block + 1] for the last proposal, advance past those that count."""
        buffers, count = self._buffers, len(tokens)
        buffers.tokens[:count] = tokens
        return Verified(self._run_accept(count)[:count], buffers.counts[:count], buffers.survival[:count])

    def _draft(self, size: int, streams: Streams) -> None:
        buffers = self._buffers
        slots, max_rows, drafts = buffers.requests[:, :size]
        positions, anchors = self.cursors.read(slots)
        draws = self.sampler.draws(slots, positions, filtered=True)

        def draw(logits: Tensor, index: int) -> Tensor:  # with the noise that the model's own draw will have
            return self.ops.sample(logits, replace(draws, positions=positions + (index + 1))).clamp_min(0)

        guesses, confidence = self.draft(anchors, self._draft_step(slots, positions, streams), draw)
        buffers.ids[:size] = ids = torch.cat([anchors[:, None], guesses], 1)
        buffers.survival[:size] = survival = confidence.sigmoid().nan_to_num(0).cumprod(1)
        buffers.counts[:size] = counts = allot_rows(survival, max_rows, drafts[0])
        rows, input_ids = lay_out(counts, slots, positions, ids, len(buffers.rows), self.pools.padding_slot)
        buffers.rows.table.copy_(rows.table)
        buffers.input_ids.copy_(input_ids)

    def _draft_step(self, slots: Tensor, positions: Tensor, streams: Streams) -> Step:
        count, longest = self.draft.rows, self.pools.sizes.longest_sequence
        before = torch.arange(count, dtype=torch.int32, device=slots.device).expand(len(slots), -1)
        rows = Rows.build(
            # Near the context's end the last rows have no position of their own. Their guesses are never verified.
            positions=(positions[:, None] + before).clamp_max(longest - 1),
            slots=slots[:, None].expand(-1, count),
            before=before,
            after=before.flip(1),
        )
        return Step(rows, len(rows), True, self.pools, streams, bounded_by(longest))

    def _accept(self, size: int) -> Tensor:
        """Windows and pages need nothing: what rejected drafts wrote lies past the new position."""
        buffers = self._buffers
        slots, ids, tokens = buffers.requests[0, :size], buffers.ids[:size], buffers.tokens[:size]
        kept = count_kept(tokens, ids[:, 1:], buffers.counts[:size])
        self.commit_history(ids, slots, kept)
        last = tokens.gather(1, (kept - 1).clamp_min(0)[:, None])[:, 0]
        self.cursors.advance(slots, self.cursors.read(slots)[0] + kept.int(), last.where(kept > 0, 0))
        return kept
