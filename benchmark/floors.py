"""The least time that a step of a DeepSeek model can take on one GPU, summed op by op.

Each op takes the longer of its bytes over the memory's rate and its operations over the tensor cores'. It moves its
weights, the cache records of decoding rows, and what is too wide to stay in the L2 cache: queries, attention's result
and the residual streams. Ops that move none of those, such as norms, count as nothing.
"""

from collections.abc import Iterator

import numpy as np
import torch

from benchmark.timing import BF16_FLOP_PER_US, FP8_FLOP_PER_US, READ_BYTES_PER_US
from sgl_engram.configs.deepseek import WINDOWS, DeepseekConfig, index_pool, kv_pool
from sgl_engram.configs.deepseek_v4 import FINE
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config

_H200_READ_BYTES_PER_US = 4.3e6  # measured by a copy. Its tensor cores are the H100's
_FP4_BYTES = 17 / 32

Op = tuple[str, float, float]  # its name, its bytes, and its microseconds on the tensor cores


class _Step:
    """`sequences` sequences, which each add `rows_each` rows and then have `context` tokens."""

    def __init__(self, config: DeepseekConfig, sequences: int, rows_each: int, context: int) -> None:
        self._config, self._sequences, self._rows = config, sequences, sequences * rows_each
        self._lengths = np.arange(context - rows_each, context) + 1
        self._v41 = config if isinstance(config, DeepseekV41Config) else None
        state = config.state(packed=True)
        self._record_bytes = {each.name: each.record.nbytes for each in state.pools}
        self._record_bytes |= {each.name: each.record.nbytes for each in state.rings}

    def ops(self) -> Iterator[Op]:
        config = self._config
        for layer in range(config.num_hidden_layers):
            yield from (*self._attention(layer), *self._compressor(layer), *self._indexer(layer), *self._experts())
            yield from [self._hyper_connection()] * 2
        if v41 := self._v41:
            looked_up = (v41.engram_max_ngram_size - 1) * v41.engram_n_heads * v41.engram_head_dim
            yield from [self._fp8("Engram", (v41.hc_mult + 1) * v41.hidden_size * looked_up)] * v41.tables
        head = config.vocab_size * config.hidden_size
        yield "output head", 2 * head, 2 * self._sequences * head / BF16_FLOP_PER_US

    def _fp8(self, name: str, weights: int, rate: float = FP8_FLOP_PER_US) -> Op:
        return name, weights, 2 * self._rows * weights / rate

    def _bf16(self, name: str, weights: int) -> Op:
        return name, 2 * weights, 2 * self._rows * weights / BF16_FLOP_PER_US

    def _seen(self, ratio: int, most: int | None, pool: str) -> tuple[int, int]:
        """The entries that all rows see, and the bytes of those that the last row of each sequence does."""
        seen = (self._lengths // ratio).clip(0, most)
        return self._sequences * int(seen.sum()), self._sequences * int(seen[-1]) * self._record_bytes[pool]

    def _attention(self, layer: int) -> Iterator[Op]:
        c = self._config
        width, low_rank = c.num_attention_heads * c.head_dim, c.o_groups * c.o_lora_rank
        seen = [self._seen(1, c.sliding_window, WINDOWS)]
        if ratio := c.compress_ratios[layer]:
            most = c.index_topk if self._v41 or ratio == FINE else None
            seen.append(self._seen(ratio, most, kv_pool(c.kv_source(layer))))
        entries, nbytes = map(sum, zip(*seen, strict=True))
        yield "attention", nbytes + 4 * self._rows * width, 4 * entries * width / BF16_FLOP_PER_US
        for weights in (c.hidden_size * (c.q_lora_rank + c.head_dim), c.q_lora_rank * width, low_rank * c.hidden_size):
            yield self._fp8("dense GEMMs", weights)
        yield self._fp8("dense GEMMs", width * c.o_lora_rank, FP8_FLOP_PER_US if self._v41 else BF16_FLOP_PER_US)

    def _compressor(self, layer: int) -> Iterator[Op]:
        c, ratio = self._config, self._config.compress_ratios[layer]
        if ratio and c.kv_source(layer) == layer:
            overlaps = ratio == FINE and not self._v41
            outputs = 4 * (c.head_dim + c.index_head_dim) if overlaps else min(ratio, 2) * c.head_dim
            yield self._bf16("compressors", outputs * c.hidden_size)

    def _indexer(self, layer: int) -> Iterator[Op]:
        c, v41, ratio = self._config, self._v41, self._config.compress_ratios[layer]
        if layer in v41.index_source_layer_ids if v41 else ratio == FINE:
            narrowed = v41 and 0 <= v41.candidate_source_layer_id < layer
            most = v41.candidate_topk_blocks * v41.candidate_block_size if v41 and narrowed else None
            keys, nbytes = self._seen(ratio, most, index_pool(c.kv_source(layer)))
            width = c.index_n_heads * c.index_head_dim
            yield self._fp8("indexer", width * c.q_lora_rank)
            if self._lengths[-1] // ratio > c.index_topk:
                yield "indexer", nbytes, 2 * keys * width / FP8_FLOP_PER_US

    def _experts(self) -> Iterator[Op]:
        c = self._config
        weights, count, chosen = 3 * c.hidden_size * c.moe_intermediate_size, c.n_routed_experts, c.num_experts_per_tok
        touched = count * (1 - (1 - chosen / count) ** self._rows)  # under uniform routing
        yield self._bf16("router", count * c.hidden_size)
        yield "routed experts", touched * weights * _FP4_BYTES, 2 * self._rows * chosen * weights / FP8_FLOP_PER_US
        yield self._fp8("dense GEMMs", weights)

    def _hyper_connection(self) -> Op:
        copies, hidden = self._config.hc_mult, self._config.hidden_size
        streams = 2 * self._rows * (2 * copies + 2) * hidden  # read and written, with a sublayer's output and input
        return "hyper-connections", 4 * (copies + 2) * copies * copies * hidden + streams, 0


def by_op_ms(config: DeepseekConfig, sequences: int, rows_each: int, context: int) -> dict[str, float]:
    """For this machine's GPU if it is an H200, and otherwise for an H100."""
    on_h200 = torch.cuda.is_available() and "H200" in torch.cuda.get_device_name()
    rate, times = _H200_READ_BYTES_PER_US if on_h200 else READ_BYTES_PER_US, dict[str, float]()
    for name, nbytes, tensor_us in _Step(config, sequences, rows_each, context).ops():
        times[name] = times.get(name, 0) + max(nbytes / rate, tensor_us) / 1e3
    return times


def step_ms(config: DeepseekConfig, sequences: int, rows_each: int, context: int) -> float:
    return sum(by_op_ms(config, sequences, rows_each, context).values())
