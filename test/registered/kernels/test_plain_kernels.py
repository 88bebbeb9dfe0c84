"""Our kernels for unquantised layers and token masks, against their references."""

import unittest

from testkit.kernels import DEVICE

import torch

from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.portable import masks, norm, plain_moe, routing
from testkit.op_cases import ON_GPU, padding, randn, strided
from testkit.op_checks import check_add_rms_norm, check_mask_tokens, check_sort_routes, check_swiglu, shadowed
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")


class TestPlainKernels(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def test_norm_and_activation(self):
        for rows, width in [(3, 72), *[(1, 576), (67, 4096)] * ON_GPU]:
            with self.subTest(rows=rows, width=width):
                check_add_rms_norm(norm.add_rms_norm, rows, width)
                check_swiglu(routing.swiglu, rows, width)

    def test_token_masks(self):
        for count, rows, vocabulary in [(4, [1, 3], 2100), (1, [0], 33), *[(9, [0, 8], 129_280)] * ON_GPU]:
            with self.subTest(vocabulary=vocabulary):
                check_mask_tokens(masks.mask_tokens, count, rows, vocabulary)

    def test_routing(self):
        for rows, width, experts, top_k in [(5, 72, 12, 3), *[(300, 3072, 384, 12)] * ON_GPU]:
            for dtype in (torch.float32, *[torch.bfloat16] * ON_GPU):
                with self.subTest(experts=experts, dtype=dtype):
                    x, gate = randn(rows, width), randn(experts, width, scale=width**-0.5, dtype=dtype)
                    bias = randn(experts, scale=1 / experts, dtype=torch.float32)
                    router = gate, bias, top_k, 6.0
                    routes = shadowed("softmax_route", routing.softmax_route, x, *router, padding(rows, every=3))
                    shadowed("zero_experts", plain_moe.zero_experts, strided(x), *routes, 2 * experts // 3)
                    chosen, _ = routing.softmax_route(x * torch.nan, *router, padding(rows))
                    self.assertTrue((chosen.diff() > 0).all() and chosen.min() >= 0 and chosen.max() < experts)

    def test_experts(self):
        published = [(rows, 12, 64, 3072, 1024) for rows in (1, 200, 1500)]
        for rows, top_k, experts, width, inner in [(5, 2, 4, 136, 40), (200, 2, 3, 24, 8), *published * ON_GPU]:
            with self.subTest(rows=rows, experts=experts):
                routes = plain_moe.sort_routes(check_sort_routes(plain_moe.sort_routes, rows, top_k, experts), experts)
                x, weights = strided(randn(rows, width)), torch.rand(rows, top_k, device=DEVICE)
                up, down = randn(experts, 2 * inner, width, scale=width**-0.5), randn(experts, width, inner)
                shadowed("plain_experts", plain_moe.plain_experts, x, routes, weights, up, down)

    def test_faulty_experts_are_noticed(self):
        routes = Ops.sort_routes(torch.tensor([[1, 2]], dtype=torch.int32, device=DEVICE), 2)
        inputs = randn(1, 16), routes, torch.ones(1, 2, device=DEVICE), randn(2, 16, 16), randn(2, 16, 8)
        with self.assertRaisesRegex(AssertionError, "plain_experts"):
            shadowed("plain_experts", lambda *args: 1.1 * Ops.plain_experts(*args), *inputs, captured=False)


if __name__ == "__main__":
    unittest.main()
