"""The kernels around the experts, against their references."""

import functools
import unittest

from testkit.kernels import DEVICE, assert_as_exact_as_reference

import torch

from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.portable import gemm, routing
from sgl_kernel_ext.reference.moe import NO_EXPERT, HashRouter, Router, routing_scores
from testkit.op_cases import (
    ON_GPU,
    assert_batch_invariant,
    assert_rounds_like_reference,
    hard_rows,
    padding,
    randn,
    replayed,
    sizes_around_changes,
    strided,
)
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=5, suite="base-a-test-cpu")
register_cuda_ci(est_time=30, stage="base-b", runner_config="1-gpu-small")

SMALL = [(5, 128, 12, 3), (18, 608, 10, 2), (2, 160, 4, 4)]  # rows, width, experts, top_k
LARGE = [
    (600, 160, 10, 2),
    (320, 5120, 128, 3),
    *[(rows, 5120, experts, 6) for rows in (1, 67, 4200) for experts in (48, 384)],
]


def make_router(width, experts, top_k):
    biases = randn(2, experts, dtype=torch.float32).unbind()
    return Router(randn(experts, width, scale=3 * width**-0.5), *(bias.clone() for bias in biases), top_k, 1.5)


def image_mask(rows):
    return (torch.arange(rows + 1, device=DEVICE) % 3 == 0)[1:]


def route(x, router, in_image):
    return routing.route(x, router, in_image, padding(len(x)))


class TestRoute(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def assert_routes(self, x, router, in_image, chosen, weights):
        scores, biased = routing_scores(x, router, in_image)
        self.assertEqual(chosen.dtype, torch.int32)
        self.assertTrue((chosen.diff() > 0).all())
        cut = biased.topk(router.top_k).values[:, -1:]
        self.assertTrue((biased.gather(1, chosen.long()) >= cut - 1e-4).all())
        scores = scores.gather(1, chosen.long())
        expected = router.scale * scores / scores.sum(1, keepdim=True)
        assert_as_exact_as_reference(weights, expected, expected)

    def test_matches_reference(self):
        for rows, width, experts, top_k in SMALL + LARGE * ON_GPU:
            with self.subTest(rows=rows, width=width, experts=experts):
                inputs = randn(rows, width), make_router(width, experts, top_k), image_mask(rows)
                self.assert_routes(*inputs, *replayed(routing.route, *inputs, padding(rows)))

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_a_row_has_the_same_bits_at_every_row_count(self):
        inputs = hard_rows(8300, 5120), image_mask(8300)
        for experts in (48, 128, 384):
            router = make_router(5120, experts, 6)
            sizes = sizes_around_changes(functools.partial(gemm.plan, outputs=experts, inputs=5120, preload=True), 8300)
            assert_batch_invariant(lambda x, image, router=router: route(x, router, image), inputs, sizes)

    def test_tiny_scores_keep_their_digits(self):
        router = make_router(128, 12, 3)
        router.gate[:, 0] = -1
        x = randn(4, 128, scale=0.2)
        x[:, 0] = torch.tensor([3, 6, 14, 40])
        self.assert_routes(x, router, image_mask(4), *route(x, router, image_mask(4)))

    def test_ties_and_nan_give_distinct_experts(self):
        router, x = make_router(128, 12, 3), randn(4, 128)
        router.bias.zero_()
        x[0], x[1], x[2] = 0, torch.nan, torch.inf
        chosen, weights = route(x, router, image_mask(4))
        self.assertTrue((chosen.diff() > 0).all() and chosen.min() >= 0 and chosen.max() < 12)
        self.assert_routes(x[::3], router, image_mask(4)[::3], chosen[::3], weights[::3])

    def test_padding_rows_choose_nothing(self):
        inputs = randn(5, 128), make_router(128, 12, 3), image_mask(5)
        for op in (Ops.route, routing.route):
            chosen, _ = op(*inputs, padding(5, every=3))
            self.assertEqual(chosen[[1, 4]].unique().tolist(), [NO_EXPERT])
            self.assertTrue(torch.equal(chosen[[0, 2, 3]], route(*inputs)[0][[0, 2, 3]]))


class TestHashRoute(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def make_case(self, rows, width, experts, top_k):
        """Tokens list their experts in any order, and some list one again."""
        table = torch.randint(experts, (50, top_k), dtype=torch.int32, device=DEVICE)
        table[::4, -1] = table[::4, 0]
        ids = torch.randint(50, (rows + 1,), dtype=torch.int32, device=DEVICE)[1:]
        ids[0] = 4
        return randn(rows, width), HashRouter(make_router(width, experts, top_k).gate, table, 1.5), ids

    def test_matches_reference(self):
        for sizes in [*SMALL, *[(1, 4096, 256, 6), (67, 7168, 384, 6), (4200, 4096, 256, 6)] * ON_GPU]:
            with self.subTest(sizes=sizes):
                inputs = *self.make_case(*sizes), padding(sizes[0], every=3)
                (chosen, weights), expected = replayed(routing.hash_route, *inputs), Ops.hash_route(*inputs)
                self.assertTrue(torch.equal(chosen, expected[0]) and NO_EXPERT in chosen[0])
                self.assertEqual((chosen == NO_EXPERT).all(1).tolist(), [row % 3 == 1 for row in range(sizes[0])])
                assert_as_exact_as_reference(weights, expected[1], expected[1])

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_a_row_has_the_same_bits_at_every_row_count(self):
        _, router, ids = self.make_case(8300, 4096, 256, 6)
        sizes = sizes_around_changes(functools.partial(gemm.plan, outputs=256, inputs=4096, preload=True), 8300)
        inputs = hard_rows(8300, 4096), ids
        assert_batch_invariant(lambda x, ids: routing.hash_route(x, router, ids, padding(len(x))), inputs, sizes)


class TestElementwise(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def test_swiglu(self):
        for rows, inner in [(3, 128), (13, 96), *[(1, 2304), (67, 288), (1031, 2304)] * ON_GPU]:
            with self.subTest(rows=rows, inner=inner):
                up = strided(randn(rows, 2 * inner, scale=8))
                actual = replayed(routing.swiglu, up, 10.0)
                assert_rounds_like_reference(actual, Ops.swiglu(up, 10.0), Ops.swiglu(up.float(), 10.0))

    def test_sum_experts(self):
        for rows, top_k, width in [(3, 3, 128), (9, 2, 160), *[(1, 6, 5120), (1031, 6, 5120)] * ON_GPU]:
            with self.subTest(rows=rows, width=width):
                routed, shared = randn(rows, top_k, width), randn(rows, width)
                routes = routed, torch.randint(7, (rows, top_k), dtype=torch.int32, device=DEVICE), range(7)
                expected = Ops.sum_experts(*routes, shared), Ops.sum_experts(*routes, shared.float())
                assert_rounds_like_reference(replayed(routing.sum_experts, *routes, shared), *expected)

    def test_a_row_has_the_same_bits_at_every_row_count(self):
        routed, chosen = hard_rows(60, 160).view(20, 3, 160), torch.randint(7, (20, 3), device=DEVICE).int()
        inputs, sizes = (routed, chosen, randn(20, 160)), (1, 2, 13, 16)
        assert_batch_invariant(lambda *rows: routing.sum_experts(*rows[:2], range(1, 7), rows[2]), inputs, sizes)
        assert_batch_invariant(functools.partial(routing.swiglu, limit=10.0), [hard_rows(20, 192)], sizes)

    def test_sum_experts_leaves_out_the_absent(self):
        chosen = torch.tensor([[NO_EXPERT, 3, 4], [4, 5, 6], [0, 1, 7]], dtype=torch.int32, device=DEVICE)
        outputs = torch.tensor([[torch.nan, torch.inf, 1], [2, 4, torch.nan], [torch.nan, 8, 16]], device=DEVICE)
        routed = outputs.bfloat16()[..., None].repeat(1, 1, 160)
        for op in (Ops.sum_experts, routing.sum_experts):
            total = op(routed, chosen, range(4, 6), torch.full_like(routed[:, 0], 32))
            self.assertEqual(total.tolist(), [[value] * 160 for value in (33, 38, 32)])


if __name__ == "__main__":
    unittest.main()
