"""Checks that any implementation of an op must pass, ours or a library's. Each runs it under a shadow."""

import math

from testkit.kernels import DEVICE

import torch

from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.shadow import Shadow
from testkit.op_cases import ON_GPU, randn, strided
from testkit.paged_cases import attention_case, store_case


def shadowed(name, kernel, *args, captured=True):
    """Compare a kernel with its reference. On a GPU, its result comes from a graph, replayed on restored inputs."""

    def replayed(*args):
        given = [(arg, arg.clone()) for arg in args if isinstance(arg, torch.Tensor)]
        kernel(*args)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = kernel(*args)
        for arg, copy in given:
            arg.copy_(copy)
        graph.replay()
        torch.cuda.synchronize()
        return result

    shadow, graphed = Shadow(), ON_GPU and captured and torch.cuda.memory_reserved()  # needs the caching allocator
    result = getattr(shadow(Ops({name: replayed if graphed else kernel})), name)(*args)
    assert shadow.comparisons
    assert not shadow.failures(), shadow.failures()
    return result


def check_rms_norm(kernel, rows, width):
    shadowed("rms_norm", kernel, strided(randn(rows, width, scale=3)), randn(width), 1e-5)


def check_add_rms_norm(kernel, rows, width):
    shadowed("add_rms_norm", kernel, randn(rows, width), randn(rows, width, scale=3), randn(width), 1e-5)


def check_swiglu(kernel, rows, width):
    for limit in (math.inf, 10.0):
        shadowed("swiglu", kernel, randn(rows, 2 * width, scale=8), limit)


def choices(rows, top_k, ids):
    return torch.rand(rows, len(ids), device=DEVICE).topk(top_k).indices.int() + ids.start


def check_sort_routes(kernel, rows, top_k, experts):
    """With absent experts on both sides, and then with every row choosing alike."""
    chosen = choices(rows, top_k, range(-2, experts + experts // 2))
    shadowed("sort_routes", kernel, chosen, experts)
    shadowed("sort_routes", kernel, chosen[:1].repeat(rows, 1), experts)
    return chosen


def check_mask_tokens(kernel, count, rows, vocabulary):
    masks = torch.randint(-(2**31), 2**31, (len(rows), -(-vocabulary // 32)), dtype=torch.int32, device=DEVICE)
    logits = randn(count, vocabulary, dtype=torch.float32)
    shadowed("mask_tokens", kernel, logits, torch.tensor(rows, dtype=torch.int32, device=DEVICE), masks)


def check_rotate_and_store(kernel, heads, interleaved):
    shadowed("rotate_and_store", kernel, *store_case(heads, interleaved))


def check_paged_attend(kernel, heads, spans, page_size, on_host=False):
    shadowed("paged_attend", kernel, *attention_case(heads, spans, page_size, on_host=on_host), captured=not on_host)
