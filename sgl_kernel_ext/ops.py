"""The ops that models are written in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sgl_kernel_ext.formats import Q4C, Q8, RecordFormat
from sgl_kernel_ext.mailboxes import Mailboxes
from sgl_kernel_ext.reference import (
    attention,
    cache,
    engram,
    expert_cache,
    hyper,
    indexer,
    linear,
    moe,
    ngram,
    norm,
    paged,
    patches,
    plain_moe,
    sampling,
)
from sgl_kernel_ext.rows import Recent, Rows

Kernels = Mapping[str, Callable[..., Any]]  # op name -> a function with that op's signature


@dataclass(frozen=True)
class Shapes:
    """The sizes, on one rank, by which a specialised kernel decides whether it can serve a model.

    Those of a part that the model lacks stay 0.
    """

    hidden: int
    heads: int
    head_dim: int
    page_size: int
    kv_heads: int = 0  # of `paged_attend`
    value_dim: int = 0  # likewise
    streams: int = 0
    rope_dim: int = 0
    window: int = 0
    index_heads: int = 0
    index_dim: int = 0
    index_topk: int = 0
    candidate_block_size: int = 0
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    fp8_matrices: tuple[tuple[int, int], ...] = ()  # (outputs, inputs) of every FP8 GEMM, per group if grouped
    input_block: int = Q8.block  # of the packed weights
    window_format: RecordFormat = Q8
    entry_format: RecordFormat = Q4C  # of compressed KV
    query_norm: bool = False  # whether attention is given `q_eps`
    unpicked_ratio: int = 0  # of the entries that rows attend to without picks
    own_reads: bool = False  # whether the hyper-connections use `hyper_enter`, and not `hyper_step` or `hyper_advance`

    @property
    def quantised(self) -> bool:
        return bool(self.fp8_matrices)

    @property
    def batch_invariant(self) -> bool:
        """Whether a row must get the same bits in every batch. The other models' ops do not all give that."""
        return self.quantised


class Ops:
    """Every op, by name. The class holds the references; an instance puts kernels in front of them."""

    prepare_fp8 = staticmethod(linear.prepare_fp8)
    grouped_linear = staticmethod(linear.grouped_linear)
    dense = staticmethod(linear.dense)
    linear = staticmethod(linear.linear)

    rms_norm = staticmethod(norm.rms_norm)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    hyper_mix = staticmethod(hyper.hyper_mix)
    hyper_write = staticmethod(hyper.hyper_write)
    hyper_read = staticmethod(hyper.hyper_read)
    hyper_step = staticmethod(hyper.hyper_step)
    hyper_advance = staticmethod(hyper.hyper_advance)
    hyper_enter = staticmethod(hyper.hyper_enter)

    prepare_experts = staticmethod(moe.prepare_experts)
    route = staticmethod(moe.route)
    hash_route = staticmethod(moe.hash_route)
    experts = staticmethod(moe.experts)
    swiglu = staticmethod(moe.swiglu)
    sum_experts = staticmethod(moe.sum_experts)

    admit_experts = staticmethod(expert_cache.admit_experts)
    copy_experts = staticmethod(expert_cache.copy_experts)
    store_experts = staticmethod(expert_cache.store_experts)

    softmax_route = staticmethod(plain_moe.softmax_route)
    sort_routes = staticmethod(plain_moe.sort_routes)
    zero_experts = staticmethod(plain_moe.zero_experts)
    plain_experts = staticmethod(plain_moe.plain_experts)

    rotate_and_store = staticmethod(paged.rotate_and_store)
    paged_attend = staticmethod(paged.paged_attend)
    attend_patches = staticmethod(patches.attend_patches)

    window_records = staticmethod(cache.window_records)
    store_recent = staticmethod(cache.store_recent)
    pool_groups = staticmethod(cache.pool_groups)
    store_compressed = staticmethod(cache.store_compressed)
    store_index_keys = staticmethod(cache.store_index_keys)
    attend = staticmethod(attention.attend)
    attend_block = staticmethod(attention.attend_block)

    index_queries = staticmethod(indexer.index_queries)
    index_scores = staticmethod(indexer.index_scores)
    pick_entries = staticmethod(indexer.pick_entries)
    pick_blocks = staticmethod(indexer.pick_blocks)

    engram_hash = staticmethod(engram.engram_hash)
    engram_advance = staticmethod(engram.engram_advance)
    engram_gather = staticmethod(engram.engram_gather)
    engram_gate = staticmethod(engram.engram_gate)
    ngram_hash = staticmethod(ngram.ngram_hash)

    mask_tokens = staticmethod(sampling.mask_tokens)
    sample = staticmethod(sampling.sample)
    logprobs = staticmethod(sampling.logprobs)

    def __init__(self, kernels: Kernels | None = None, providers: Mapping[str, str] | None = None) -> None:
        vars(self).update(kernels or {})
        # op name -> "reference", "portable", "hopper", or the library that takes some or all of its calls
        self.providers = {name: (providers or {}).get(name, "reference") for name in OP_NAMES}

    def project_heads(self, attended: Tensor, projection: attention.HeadProjection) -> Tensor:
        """[rows, heads, head_dim] -> [rows, hidden]."""
        grouped = attended.view(len(attended), projection.groups, -1)
        return self.linear(self.grouped_linear(grouped, projection.down, projection.round_input), projection.up)

    def attend_and_project(
        self,
        q: Tensor,
        sink: Tensor,
        rope: Tensor,
        rows: Rows,
        recent: Recent,
        window: int,
        picked: attention.Picked | None,
        projection: attention.HeadProjection,
        form: RecordFormat = Q8,
        q_eps: float | None = None,
    ) -> Tensor:
        return self.project_heads(self.attend(q, sink, rope, rows, recent, window, picked, form, q_eps), projection)

    def summed(self, output: Tensor | moe.ExpertOutputs) -> Tensor:
        return output if isinstance(output, Tensor) else self.sum_experts(*output)

    def sum_and_step(
        self,
        streams: Tensor,
        output: Tensor | moe.ExpertOutputs,
        mailboxes: Mailboxes | None,
        mix: Tensor,
        norm: Tensor,
        eps: float,
        reader: hyper.HyperWeights | None,
    ) -> tuple[Tensor, Tensor]:
        """`hyper_step`, or with a `reader` `hyper_enter`, of an output's sum over its experts and then over ranks."""
        own = self.summed(output)
        step = (streams, mailboxes.all_reduce(own) if mailboxes else own, mix, norm, eps)
        return self.hyper_enter(*step, reader) if reader else self.hyper_step(*step)

    def sum_and_advance(
        self,
        streams: Tensor,
        output: Tensor | moe.ExpertOutputs,
        mix: Tensor,
        norm: Tensor,
        eps: float,
        following: hyper.HyperWeights,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.hyper_advance(streams, self.summed(output), mix, norm, eps, following)


OP_NAMES = tuple(name for name, member in vars(Ops).items() if isinstance(member, staticmethod))
# A chain is defined by other ops. A kernel may stand in for one only if it gives the same bits as their kernels.
CHAIN_NAMES = ("attend_and_project", "sum_and_step", "sum_and_advance")
