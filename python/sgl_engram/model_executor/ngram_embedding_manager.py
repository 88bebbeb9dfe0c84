"""Keeping each slot's n-gram state in step with its tokens."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import ScheduleBatch, Span
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.layers.engram.hasher import EngramHasher
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.models.base import Model
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.transfer import upload


@dataclass(frozen=True)
class NgramEmbeddingManager:
    """Seeds Engram's history, and advances it over the tokens that count.

    A model with an n-gram input embedding instead has a `table` of each slot's tokens by position.
    """

    engram_hasher: EngramHasher | None
    table: Tensor | None  # int32 [slots + 1, positions], which the model reads as `StatePools.tokens`
    n: int

    @classmethod
    def from_model(cls, model: Model, config: ModelConfig, pools: StatePools) -> Self:
        table = pools.tokens if config.use_ngram_embedding and not config.use_engram else None
        return cls(model.engram_hasher, table, config.ngram_embedding_n)

    @property
    def enabled(self) -> bool:
        """Whether there is a token table."""
        return self.table is not None

    def prepare_for_forward(self, batch: ScheduleBatch) -> ScheduleBatch:
        """Give prefill chunks the tokens before their rows, so that nothing depends on what their slots held."""
        self._write_tokens(batch.prefills)
        if not (self.engram_hasher and batch.prefills):
            return batch
        return replace(batch, engram_history=_ids_before(batch.prefills, self.engram_hasher.history))

    def load_history(self, engram_history: Tensor | None, spans: list[Span]) -> None:
        """Put a `ForwardBatch`'s history in its prefill chunks' slots, where the hash reads it."""
        if self.engram_hasher and engram_history is not None:
            slots = upload([span.run.allocation.slot for span in spans], torch.int32, engram_history.device)
            self.engram_hasher.history[slots] = engram_history

    def seed(self, spans: list[Span]) -> None:
        """For requests that another server prefilled: the state that running up to each span's end would leave."""
        following = [replace(span, start=span.end) for span in spans]
        self._write_tokens(following)
        if self.engram_hasher:
            self.load_history(_ids_before(following, self.engram_hasher.history), following)

    def update_after_forward(self, ids: Tensor, rows: Rows) -> None:
        """Shift decode and prefill rows into their history. Verify blocks wait for `update_after_verify`."""
        if self.engram_hasher and len(rows):
            self.engram_hasher.advance(ids, rows)

    def update_after_decode(self, next_token_ids: Tensor, slots: Tensor, positions: Tensor) -> None:
        """Store the drawn tokens in the table. Engram takes a token only once it is fed back."""
        if self.table is not None:
            self.table[slots, positions] = next_token_ids.clamp_min(0)  # the step after a failed draw still runs

    def update_after_verify(self, verify_ids_2d: Tensor, req_pool_indices: Tensor, accept_lens: Tensor) -> None:
        """Shift in the first `accept_lens` of each slot's verified ids: the anchor and the accepted drafts."""
        if self.engram_hasher:
            history = self.engram_hasher.history
            tokens = torch.cat([history[req_pool_indices], verify_ids_2d.int()], 1)
            kept = accept_lens[:, None].long() + torch.arange(history.shape[1], device=history.device)
            history[req_pool_indices] = tokens.gather(1, kept)

    def _write_tokens(self, spans: list[Span]) -> None:
        """Each span's own, and the n - 1 before them."""
        if self.table is None:
            return
        for span in spans:
            first = max(span.start - (self.n - 1), 0)
            tokens = upload(span.req.tokens[first : span.end], torch.int32, self.table.device)
            self.table[span.run.allocation.slot, first : span.end] = tokens


def _ids_before(spans: list[Span], history: Tensor) -> Tensor:
    """As rows of `history`, padded on the left."""
    count = history.shape[1]
    before = [span.req.tokens[max(span.start - count, 0) : span.start] for span in spans]
    return upload([[*[0] * (count - len(each)), *each] for each in before], torch.int32, history.device)
