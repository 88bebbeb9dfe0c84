"""A layer's compressor and, in a fine layer, its indexer's. They share one GEMM and one ring."""

from collections.abc import Callable

import torch
from torch import Tensor

from sgl_engram.configs.deepseek import index_pool, kv_pool
from sgl_engram.configs.deepseek_v4 import FINE, DeepseekV4Config, group_ring
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.deepseek.variant import Variant
from sgl_kernel_ext.rows import Recent

_OWN, _INDEXERS = "compressor", "indexer.compressor"


class Compressor:
    def __init__(self, config: DeepseekV4Config, variant: Variant, layer: int, rope: Tensor, weights: Weights) -> None:
        self._ops, self._eps, self._variant = weights.ops, config.rms_norm_eps, variant
        self._layer, self._rope, self._ratio = layer, rope, config.compress_ratios[layer]
        self._ring, self._fine = config.layers_of(self._ratio).index(layer), self._ratio == FINE
        dims = {_OWN: config.head_dim} | ({_INDEXERS: config.index_head_dim} if self._fine else {})
        channels = {name: 2 * dim if self._fine else dim for name, dim in dims.items()}
        outputs = {f"{name}.{part}": width for name, width in channels.items() for part in ("wkv", "wgate")}
        self._projection = weights.stack(outputs, config.hidden_size)
        self._columns = {_OWN: slice(2 * channels[_OWN]), _INDEXERS: slice(2 * channels[_OWN], None)}
        self._norms = {name: weights.norm(f"{name}.norm", dim) for name, dim in dims.items()}
        self._biases = {name: weights.float32(f"{name}.ape", "offset", self._ratio, channels[name]) for name in dims}

    def project(self, x: Tensor, step: Step) -> Tensor:
        return step.division.gather(self._ops.dense(x, self._projection, out_dtype=torch.float32))

    def store(self, projected: Tensor, step: Step) -> Callable[[], None]:
        recent = Recent(projected, step.pools.rings[group_ring(self._ratio)][self._ring])
        keys = step.streams.fork(lambda: self._store_keys(recent, step)) if self._fine else lambda: None

        def store_rest() -> None:
            self._store_entries(recent, step)
            keys()  # which read the ring too
            self._ops.store_recent(recent, step.rows)

        step.streams.fork(store_rest)
        return keys

    def _store_entries(self, recent: Recent, step: Step) -> None:
        latent, pools, form = self._pool(_OWN, recent, step), step.pools, self._variant.entry_format
        entries = pools.paged[kv_pool(self._layer)]
        self._ops.store_compressed(latent, self._rope, step.rows, entries, non_finite=pools.non_finite, form=form)

    def _store_keys(self, recent: Recent, step: Step) -> None:
        latent, pools, hadamard = self._pool(_INDEXERS, recent, step), step.pools, self._variant.hadamard
        keys = pools.paged[index_pool(self._layer)]
        self._ops.store_index_keys(
            latent, None, self._eps, self._rope, step.rows, keys, non_finite=pools.non_finite, hadamard=hadamard
        )

    def _pool(self, name: str, both: Recent, step: Step) -> Tensor:
        recent = Recent(both.fresh[:, self._columns[name]], both.ring[..., self._columns[name]])
        norm, bias = self._norms[name], self._biases[name]
        return self._ops.pool_groups(recent, step.rows, self._ratio, norm, self._eps, bias, self._fine)
