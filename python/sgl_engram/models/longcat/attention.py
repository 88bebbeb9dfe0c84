"""Latent attention. Each head's keys and values are projections of one latent, which alone is cached.

They are never formed: the key matrix is applied to the queries instead, and the value matrix to the mixed latents.
"""

import torch
from torch import Tensor

from sgl_engram.configs.longcat import LongcatConfig, latent_pool
from sgl_engram.configs.ranks import WHOLE
from sgl_engram.layers.dense import ColumnParallelLinear, RowParallelLinear
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights

_LATENT_EPS = 1e-6  # whatever the config's rms_norm_eps is


class LatentAttention:
    def __init__(self, config: LongcatConfig, sublayer: int, rope: Tensor, weights: Weights) -> None:
        self._ops, self._config, self._pool, self._rope = weights.ops, config, latent_pool(sublayer), rope
        own, heads, hidden = weights.parallel.layout.attention, config.num_attention_heads, config.hidden_size
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latents = {"q_a_proj": config.q_lora_rank, "kv_a_proj_with_mqa": config.record_width}
        self._latents = ColumnParallelLinear(latents, hidden, WHOLE, config.attention_bias, weights)
        self._q_norm = weights.norm("q_a_layernorm", config.q_lora_rank)
        self._kv_norm = weights.norm("kv_a_layernorm", config.kv_lora_rank)
        self._queries = weights.matrix(["q_b_proj"], heads * (plain + rotary), config.q_lora_rank, own)
        expansion = weights.matrix(["kv_b_proj"], heads * (plain + value), config.kv_lora_rank, own)
        self._keys, self._values = expansion.unflatten(0, (-1, plain + value)).split([plain, value], 1)
        self._out = RowParallelLinear("o_proj", hidden, heads * value, config.attention_bias, weights)

    def store(self, x: Tensor, step: Step) -> Tensor:
        """Write the records of x [rows, hidden], and return its queries against records, [rows, heads, record]."""
        ops, config, plain = self._ops, self._config, self._config.qk_nope_head_dim
        q, latent, key = self._latents(x).split([config.q_lora_rank, config.kv_lora_rank, config.qk_rope_head_dim], 1)
        q = ops.dense(ops.rms_norm(q, self._q_norm, _LATENT_EPS), self._queries)
        q = q.unflatten(1, (len(self._keys), -1))
        q = torch.cat([self._by_head(q[..., :plain], self._keys), q[..., plain:]], 2)
        record = torch.cat([ops.rms_norm(latent, self._kv_norm, _LATENT_EPS), key], 1)
        return ops.rotate_and_store(q, record[:, None], None, self._rope, True, step.rows, step.pools.paged[self._pool])

    def __call__(self, queries: Tensor, step: Step) -> Tensor:
        """-> [rows, hidden]."""
        config, paged, decoding = self._config, step.pools.paged[self._pool], step.decoding
        mixed = self._ops.paged_attend(
            queries, step.rows, paged, 1, config.kv_lora_rank, config.softmax_scale, decoding
        )
        return self._out(self._by_head(mixed, self._values.mT).flatten(1))

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """[rows, heads, inputs] by [heads, inputs, outputs], and by the scale that the cached latents lack."""
        output = x.new_empty(*x.shape[:2], matrices.shape[2])
        output.transpose(0, 1).baddbmm_(x.transpose(0, 1), matrices, beta=0, alpha=self._config.latent_scale)
        return output
