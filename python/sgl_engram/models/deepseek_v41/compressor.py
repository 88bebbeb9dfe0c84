"""A KV source's compressor, which writes the global KV that later layers share."""

from collections.abc import Callable

import torch
from torch import Tensor

from sgl_engram.configs.deepseek import index_pool, kv_pool
from sgl_engram.configs.deepseek_v41 import GROUPS, DeepseekV41Config
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.rows import Recent


class Compressor:
    def __init__(self, config: DeepseekV41Config, layer: int, rope: Tensor, weights: Weights) -> None:
        self._ops, self._eps, self._layer, self._rope = weights.ops, config.rms_norm_eps, layer, rope
        self._ratio = config.compress_ratios[layer]
        self._ring = config.pooling_layers.index(layer) if self._ratio > 1 else None
        own, indexer, dim = weights / "compressor", weights / "indexer", config.head_dim
        names = ["wkv"] if self._ring is None else ["wkv", "wgate"]
        self._projection = own.matrix(names, dim, config.hidden_size)
        self._norm = own.norm("norm", dim)
        self._wk = indexer.matrix(["wk"], config.index_head_dim, dim)
        self._k_norm = indexer.norm("k_norm", config.index_head_dim)

    def project(self, x: Tensor, step: Step) -> Tensor:
        dtype = None if self._ring is None else torch.float32
        return step.division.gather(self._ops.dense(x, self._projection, out_dtype=dtype))

    def store(self, projected: Tensor, step: Step) -> Callable[[], None]:
        return step.streams.fork(lambda: self._store(projected, step))

    def _store(self, projected: Tensor, step: Step) -> None:
        ops, rows, paged, non_finite = self._ops, step.rows, step.pools.paged, step.pools.non_finite
        latent = self._latent(projected, step)
        ops.store_compressed(latent, self._rope, rows, paged[kv_pool(self._layer)], non_finite=non_finite)
        keys = ops.dense(latent, self._wk)
        ops.store_index_keys(
            keys, self._k_norm, self._eps, self._rope, rows, paged[index_pool(self._layer)], non_finite=non_finite
        )

    def _latent(self, projected: Tensor, step: Step) -> Tensor:
        ops = self._ops
        if self._ring is None:
            return ops.rms_norm(projected, self._norm, self._eps)
        recent = Recent(projected, step.pools.rings[GROUPS][self._ring])
        latent = ops.pool_groups(recent, step.rows, self._ratio, self._norm, self._eps)
        ops.store_recent(recent, step.rows)
        return latent
