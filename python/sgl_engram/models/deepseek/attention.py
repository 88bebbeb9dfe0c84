"""Attention over a layer's own window and the compressed entries of its KV source."""

import functools
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from sgl_engram.configs.deepseek import DRAFT_CONTEXT, WINDOWS, DeepseekConfig, kv_pool
from sgl_engram.layers.partial_sum import PartialSum
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.deepseek.indexer import Indexer, Selection
from sgl_engram.models.deepseek.variant import Variant
from sgl_kernel_ext.reference.attention import HeadProjection, Picked
from sgl_kernel_ext.rows import Recent


class Compressor(Protocol):
    def project(self, x: Tensor, step: Step) -> Tensor:
        """This rank's rows of x -> what `store` needs of every row."""

    def store(self, projected: Tensor, step: Step) -> Callable[[], None]:
        """Fork the storing of an entry, and of any index key, for each group that the rows complete.

        The result may wait for the keys alone. To read the entries, wait for a later fork.
        """


class Attention:
    def __init__(
        self,
        config: DeepseekConfig,
        variant: Variant,
        layer: int,
        rope: Tensor,
        round_output: bool,
        weights: Weights,
        compressor: Compressor | None = None,
        indexer: Indexer | None = None,
    ) -> None:
        self._ops, self._config, self._variant, self._layer, self._rope = weights.ops, config, variant, layer, rope
        self._compressor, self._indexer = compressor, indexer
        self._q_eps = config.rms_norm_eps if variant.query_norm else None
        heads, dim, groups = config.num_attention_heads, config.head_dim, config.o_groups
        self._wq_a_wkv = weights.fp8({"wq_a": config.q_lora_rank, "wkv": dim}, config.hidden_size)
        self._q_norm, self._kv_norm = weights.norm("q_norm", config.q_lora_rank), weights.norm("kv_norm", dim)
        self._group, own = weights.parallel.attention, weights.parallel.layout.attention
        self._wq_b = weights.fp8({"wq_b": heads * dim}, config.q_lora_rank, rows=own)
        self._sink = weights.float32("attn_sink", "gain", heads, rows=own)
        wo_a = weights.fp8({"wo_a": groups * config.o_lora_rank}, heads * dim // groups, rows=own)
        wo_b = weights.fp8({"wo_b": config.hidden_size}, groups * config.o_lora_rank, columns=own)
        self._wo = HeadProjection(groups // own.count, wo_a, wo_b, round_output)

    def enter(self, x: Tensor, step: Step) -> None:
        """A prompt's rows may go no further. All others do, and are compressed beside the queries' GEMMs."""
        if not step.decoding:
            self._start_compressing(x, step)  # joined at the end of the stage

    def __call__(self, x: Tensor, inherited: Selection, step: Step) -> tuple[PartialSum, Selection]:
        """This rank's rows of x -> those of the output, and the selection that the next layer inherits."""
        ops, config, indexer = self._ops, self._config, self._indexer
        pick = functools.partial(indexer, indexer.weigh_heads(x, step), inherited.blocks) if indexer else None
        compressed = self._start_compressing(x, step) if step.decoding else lambda: None
        projected = step.division.gather(ops.linear(x, self._wq_a_wkv))
        low_rank_q, kv = projected.split([config.q_lora_rank, config.head_dim], 1)
        fresh = step.streams.fork(lambda: self._window_records(kv, step))
        low_rank_q = ops.rms_norm(low_rank_q, self._q_norm, config.rms_norm_eps)
        picking = pick(low_rank_q, compressed, step) if pick else lambda: inherited
        q = ops.linear(low_rank_q, self._wq_b).unflatten(1, (-1, config.head_dim))
        selection = picking()
        part = self._attend(q, fresh(), selection.picks, step)  # `fresh` also joins the compressor's forks
        group, division = self._group, step.division
        output = PartialSum(division.reduce_scatter(part, group)) if division.share else PartialSum(part, group)
        return output, selection if self._variant.shares_picks else inherited

    def _start_compressing(self, x: Tensor, step: Step) -> Callable[[], None]:
        """GEMMs of few rows only slow each other, so they go in turn. What follows one runs beside the next."""
        compressor = self._compressor
        return compressor.store(compressor.project(x, step), step) if compressor else lambda: None

    def _window_records(self, kv: Tensor, step: Step) -> Tensor:
        config, form = self._config, self._variant.window_format
        non_finite = step.pools.non_finite if self._layer < config.num_hidden_layers else None  # a draft only guesses
        return self._ops.window_records(
            kv, self._kv_norm, config.rms_norm_eps, self._rope, step.rows, non_finite=non_finite, form=form
        )

    def _attend(self, q: Tensor, fresh: Tensor, picks: Tensor | None, step: Step) -> Tensor:
        config, variant, picked = self._config, self._variant, None
        if config.compress_ratios[self._layer]:
            picked = Picked(step.pools.paged[kv_pool(config.kv_source(self._layer))], picks, variant.entry_format)
        recent = Recent(fresh, step.pools.rings[WINDOWS][self._layer])
        seen = (step.rows, recent, config.sliding_window, picked)
        output = self._ops.attend_and_project(
            q, self._sink, self._rope, *seen, self._wo, variant.window_format, self._q_eps
        )
        step.streams.fork(lambda: self._ops.store_recent(recent, step.rows))  # joined with the experts' forks
        return output


class DraftAttention(Attention):
    """Draft stages are numbered after the layers. Their windows come from the backbone; their own rows are not kept."""

    def _attend(self, q: Tensor, fresh: Tensor, _picks: Tensor | None, step: Step) -> Tensor:
        config = self._config
        recent = Recent(fresh, step.pools.rings[DRAFT_CONTEXT][self._layer - config.num_hidden_layers])
        seen = (step.rows, recent, config.sliding_window, config.dspark_block_size)
        attended = self._ops.attend_block(q, self._sink, self._rope, *seen, self._variant.window_format, self._q_eps)
        return self._ops.project_heads(attended, self._wo)
