"""Which op has which kernel. Importing this needs Triton."""

from collections.abc import Callable
from typing import Any

from sgl_kernel_ext.hopper import attention as hopper_attention
from sgl_kernel_ext.hopper import dense as hopper_dense
from sgl_kernel_ext.hopper import experts as hopper_experts
from sgl_kernel_ext.hopper import hyper as hopper_hyper
from sgl_kernel_ext.hopper import indexer as hopper_indexer
from sgl_kernel_ext.hopper import linear as hopper_linear
from sgl_kernel_ext.hopper.expert_striping import prepare_experts, store_experts
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Kernels, Shapes
from sgl_kernel_ext.portable import (
    attention,
    cache,
    engram,
    expert_cache,
    experts,
    hyper,
    indexer,
    linear,
    logprobs,
    masks,
    ngram,
    norm,
    paged_attention,
    paged_store,
    patches,
    plain_moe,
    routing,
    sampling,
)
from sgl_kernel_ext.probe import CUDA_PROBE


def _by_name(*kernels: Callable[..., Any]) -> Kernels:
    return {kernel.__name__: kernel for kernel in kernels}


# Triton, for any GPU and any shape. An op without a kernel runs its reference.
PORTABLE = _by_name(
    *(linear.linear, linear.grouped_linear, linear.dense),
    *(norm.rms_norm, norm.add_rms_norm),
    *(hyper.hyper_mix, hyper.hyper_write, hyper.hyper_read, hyper.hyper_step),
    *(hyper.hyper_advance, hyper.hyper_enter),
    *(routing.route, routing.hash_route, routing.swiglu, experts.experts, routing.sum_experts),
    *(expert_cache.admit_experts, expert_cache.copy_experts, expert_cache.store_experts),
    *(routing.softmax_route, plain_moe.sort_routes, plain_moe.plain_experts, plain_moe.zero_experts),
    *(paged_store.rotate_and_store, paged_attention.paged_attend, patches.attend_patches),
    *(cache.window_records, cache.store_recent, cache.pool_groups, cache.store_compressed, cache.store_index_keys),
    *(attention.attend, attention.attend_block),
    *(indexer.index_queries, indexer.index_scores, indexer.pick_entries, indexer.pick_blocks),
    *(engram.engram_hash, engram.engram_advance, engram.engram_gather, engram.engram_gate, ngram.ngram_hash),
    *(masks.mask_tokens, sampling.sample, logprobs.logprobs),
)
# These read weights as they are stored, so they cannot serve beside Hopper's GEMMs.
PORTABLE_CHAINS = _by_name(attention.attend_and_project)

# CUDA, in front of those on Hopper. Each key lists the libraries that its kernels need for a model's shapes, or none
# if they cannot serve those.
_HOPPER: dict[Callable[[Shapes], list[Library]], Kernels] = {
    hopper_linear.libraries: _by_name(hopper_linear.prepare_fp8, hopper_linear.linear, hopper_linear.grouped_linear),
    hopper_dense.libraries: _by_name(hopper_dense.dense),
    hopper_hyper.libraries: _by_name(
        *(hopper_hyper.hyper_mix, hopper_hyper.hyper_step, hopper_hyper.hyper_advance, hopper_hyper.hyper_enter),
        *(hopper_hyper.sum_and_step, hopper_hyper.sum_and_advance),
    ),
    hopper_experts.libraries: _by_name(prepare_experts, store_experts, hopper_experts.experts),
    hopper_attention.libraries: _by_name(
        hopper_attention.attend, hopper_attention.attend_block, hopper_attention.attend_and_project
    ),
    hopper_indexer.score_libraries: _by_name(hopper_indexer.index_scores),
    hopper_indexer.pick_libraries: _by_name(hopper_indexer.pick_entries, hopper_indexer.pick_blocks),
}


def portable_kernels(shapes: Shapes) -> Kernels:
    return PORTABLE if shapes.batch_invariant else {**PORTABLE, "dense": linear.blas_dense}


def hopper_kernels(shapes: Shapes) -> Kernels:
    return {name: op for libraries, ops in _HOPPER.items() if libraries(shapes) for name, op in ops.items()}


def hopper_libraries(shapes: Shapes) -> list[Library]:
    """Every library that `hopper_kernels(shapes)` may launch, after the one that checks the machine."""
    return [CUDA_PROBE, *(library for libraries in _HOPPER for library in libraries(shapes))]
