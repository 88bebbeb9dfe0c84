"""The n-gram embedding: a token's embedding, averaged with those of the n-grams that end in it."""

import torch
from torch import Tensor

from sgl_engram.configs.longcat import LongcatConfig, NgramConfig
from sgl_engram.layers.engram.tables.placement import place
from sgl_engram.layers.engram.tables.storage import PlainRows, StoredTable
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.reference.ngram import NgramConstants


def hash_constants(config: LongcatConfig, ngram: NgramConfig, device: torch.device) -> NgramConstants:
    base, sizes = config.vocab_size, ngram.sizes(config.vocab_size)
    powers = [
        [pow(base, back, size) if back < order else 0 for back in range(ngram.emb_neighbor_num)]
        for size, order in zip(sizes, ngram.orders, strict=True)
    ]
    ends = torch.isin(torch.arange(base), torch.tensor(config.eos_token_id))
    return NgramConstants(torch.tensor(sizes, device=device), torch.tensor(powers, device=device), ends.to(device))


class NgramEmbedding:
    def __init__(self, config: LongcatConfig, ngram: NgramConfig, weights: Weights) -> None:
        self._ops, self._constants = weights.ops, hash_constants(config, ngram, weights.device)
        sizes = ngram.sizes(config.vocab_size)
        self._terms, width = len(sizes) + 1, config.hidden_size // len(sizes)
        members = {f"embedders.{index}": size for index, size in enumerate(sizes)}
        title = f"N-gram tables {weights.prefix}embedders"
        self._table = place(StoredTable(title, members, PlainRows(width, weights.dtype, weights.dtype)), weights)
        projections = [f"post_projs.{index}" for index in range(len(sizes))]
        self._projection = weights.side_by_side(projections, config.hidden_size, width)

    def __call__(self, embedded: Tensor, step: Step) -> Tensor:
        """The rows' token embeddings, [rows, hidden] -> the model's input."""
        assert step.pools.tokens is not None
        fetched = self._table.fetch(self._ops.ngram_hash(step.rows, step.pools.tokens, self._constants), step)
        projected = self._ops.dense(fetched(), self._projection, out_dtype=torch.float32)
        return projected.add_(embedded).div_(self._terms).to(embedded.dtype)
