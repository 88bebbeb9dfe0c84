"""The routed experts' kernels and Hopper's weight layout, against the reference."""

import unittest
from dataclasses import replace
from unittest import mock

from testkit.kernels import DEVICE

import torch

from sgl_engram.layers.expert_cache.host_records import HostRecords
from sgl_kernel_ext.formats import Q4I, decode_e8m0
from sgl_kernel_ext.hopper import expert_layout
from sgl_kernel_ext.hopper import experts as hopper
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.portable import experts as portable
from sgl_kernel_ext.reference.expert_cache import NOWHERE, Arrivals
from sgl_kernel_ext.reference.moe import NO_EXPERT
from sgl_kernel_ext.shadow import Comparison
from sgl_kernel_ext.table import PORTABLE
from sgl_kernel_ext.weights import Fp4Experts
from testkit.op_cases import (
    ON_GPU,
    ON_HOPPER,
    assert_batch_invariant,
    assert_rounds_like_reference,
    hard_rows,
    randn,
    replayed,
    sizes_around_changes,
    strided,
)
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=15, suite="base-a-test-cpu")
register_cuda_ci(est_time=150, stage="base-b", runner_config="1-gpu-small")

LIMIT = 3.0  # low enough that both clamps bite


def uneven(*shape, binades):
    """Normal values of about unit size, whose blocks of 32 differ by up to this many binades."""
    sizes = torch.randint(-binades, 1, (*shape[:-1], shape[-1] // 32), device=DEVICE).exp2()
    return randn(*shape, dtype=torch.float32) * (sizes / sizes.square().mean().sqrt()).repeat_interleave(32, -1)


def make_matrices(experts, outputs, inputs, binades=4):
    parts = [Q4I.quantize(uneven(outputs, inputs, binades=binades) * 2 * inputs**-0.5) for _ in range(experts)]
    return Fp4Experts(*map(torch.stack, zip(*parts, strict=True)))


def make_routes(rows, hidden, experts, top_k):
    """Inputs, choices and weights. Later experts are chosen more often, so tiles come in many sizes."""
    scores = torch.rand(rows, experts, device=DEVICE) + torch.linspace(0, 0.6, experts, device=DEVICE)
    chosen = scores.topk(top_k).indices.sort().values.int()
    return strided(uneven(rows, hidden, binades=6).bfloat16()), chosen, torch.rand(rows, top_k, device=DEVICE)


class Layer:
    def __init__(self, ops, hidden, inner, experts, stored=None):
        self.ops, self.count = ops, experts
        self.stored = stored or (make_matrices(experts, 2 * inner, hidden), make_matrices(experts, hidden, inner))
        self.prepared = [ops.prepare_experts(weight) for weight in self.stored]

    def __call__(self, x, chosen, weights, first=0):
        return replayed(self.ops.experts, x, chosen, weights, *self.prepared, LIMIT, first, first + self.count)

    def eager(self, x, chosen, weights):
        return self.ops.experts(x, chosen, weights, *self.prepared, LIMIT, 0, self.count)

    def results(self, x, chosen, weights):
        """The kernel's, the reference's and that of float32."""
        expected = (
            Ops.experts(inputs, chosen, weights, *self.stored, LIMIT, 0, self.count) for inputs in (x, x.float())
        )
        return self(x, chosen, weights), *expected


class ExpertCases:
    ops: Ops
    odd: tuple[int, int]  # hidden and inner widths that fill no tile
    cases: list[tuple[int, int, int, int, tuple[int, ...]]]  # hidden, inner, experts, top_k, row counts

    def setUp(self):
        torch.manual_seed(0)

    def test_matches_reference(self):
        for hidden, inner, experts, top_k, row_counts in self.cases:
            layer = Layer(self.ops, hidden, inner, experts)
            for rows in row_counts:
                with self.subTest(hidden=hidden, inner=inner, experts=experts, rows=rows):
                    self.assert_close(*layer.results(*make_routes(rows, hidden, experts, top_k)))

    def test_absent_experts_change_no_other_route(self):
        layer = Layer(self.ops, *self.odd, 3)
        for rows, share in [(5, 0.5), (5, 1), *[(30, 0.5), (4203, 0.8)] * ON_GPU]:
            x, chosen, weights = make_routes(rows, self.odd[0], 3, 2)
            absent = torch.rand(chosen.shape, device=DEVICE) < share
            expected = layer(x, chosen, weights)[~absent]
            for first, elsewhere in [(0, NO_EXPERT), (6, 5), (6, 9)]:
                shifted = (chosen + first).masked_fill(absent, elsewhere)
                self.assertTrue(torch.equal(layer(x, shifted, weights, first)[~absent], expected))

    def test_experts_found_through_their_places_give_the_same_bits(self):
        layer, places = Layer(self.ops, *self.odd, 5), torch.tensor([4, 0, -1, 2], dtype=torch.int32, device=DEVICE)
        for rows in (3, *[40, 300] * ON_GPU):
            x, ranks, weights = make_routes(rows, self.odd[0], 3, 2)
            chosen = ranks + (ranks == 2)  # none takes the expert that has no place
            found = replayed(self.ops.experts, x, chosen + 8, weights, *layer.prepared, LIMIT, 8, 12, places)
            self.assertTrue(torch.equal(found, layer(x, places[chosen], weights)))

    def test_arrivals_give_the_same_bits_and_end_up_in_their_places(self):
        """Experts 1 and 3 arrive from records in host memory, 0 is in its place, and 2 is chosen by nobody."""
        layer, places = Layer(self.ops, *self.odd, 4), torch.tensor([2, 3, 1, 0], dtype=torch.int32, device=DEVICE)
        tensors = [tensor for weight in layer.prepared for tensor in (weight.codes, weight.scales)]
        records = HostRecords(4, tensors, places.device).for_kernels
        for record, tensor in zip(records, tensors, strict=True):
            record.copy_(tensor.roll(1, 0))
        copies = places.new_tensor([[3, 0, NOWHERE], [NOWHERE] * 3, [2, 0, NOWHERE]])
        # On Hopper, these rows give the arrivals one tile or several, of each width.
        for rows, total in [(1, 4), *[(6, 4), (10, 40), (11, 4), (32, 4), (40, 40), (40, 4), (300, 4)] * ON_GPU]:
            x, ranks, weights = make_routes(rows, self.odd[0], 3, 3)
            chosen, pool = ranks + (ranks == 2), [weight.resized(4) for weight in layer.prepared]
            slots = [tensor for weight in pool for tensor in (weight.codes, weight.scales)]
            for slot, tensor in zip(slots, tensors, strict=True):
                slot.fill_(7)[2] = tensor[0]
            found = self.ops.experts(x, chosen, weights, *pool, LIMIT, 0, total, places, Arrivals(records, copies))
            self.assertTrue(torch.equal(found, layer(x, chosen, weights)), rows)
            for slot, tensor in zip(slots, tensors, strict=True):
                self.assertTrue(torch.equal(slot[[2, 3, 0]], tensor[[0, 1, 3]]) and (slot[1] == 7).all(), rows)

    def test_terms_that_agree_in_sign(self):
        """Tensor cores truncate, which takes several percent off a long sum of such terms."""
        hidden, inner = (5120, 2304) if ON_GPU else self.odd
        for shift in (None, 0.43):  # all agree, or two thirds do

            def draw(*shape, shift=shift):
                values = randn(*shape, dtype=torch.float32)
                return values.abs() if shift is None else values + shift

            matrices = draw(1, 2 * inner, hidden) * 3 / hidden, draw(1, hidden, inner) * 0.02
            layer = Layer(self.ops, hidden, inner, 1, [Fp4Experts(*Q4I.quantize(each)) for each in matrices])
            for rows in (1, 20, 300) if ON_GPU else (4,):
                _, chosen, weights = make_routes(rows, hidden, 1, 1)
                comparison = Comparison()
                comparison.add(*layer.results(draw(rows, hidden).bfloat16(), chosen, weights))
                self.assertLess(abs(comparison.bias), 0.002, (shift, rows))

    def test_massive_values_and_the_published_spread_of_scales(self):
        hidden, inner = (5120, 2304) if ON_GPU else self.odd
        matrices = make_matrices(2, 2 * inner, hidden, binades=10), make_matrices(2, hidden, inner, binades=10)
        _, *routes = make_routes(24, hidden, 2, 1)
        self.assert_close(*Layer(self.ops, hidden, inner, 2, matrices).results(hard_rows(24, hidden), *routes))

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_a_row_has_the_same_bits_at_every_row_count(self):
        layer = Layer(self.ops, *self.odd, 8)
        # Tilings change by 86 rows, and the width of an expert's last tile with every few rows.
        sizes = [*range(1, 100), *range(100, 900, 23), 2730, 2731]
        assert_batch_invariant(layer.eager, make_routes(2800, self.odd[0], 8, 3), sizes)

    def test_bad_rows_harm_no_other(self):
        layer = Layer(self.ops, *self.odd, 2)
        x, chosen, weights = make_routes(6, self.odd[0], 2, 2)
        clean = layer(x, chosen, weights)
        x[0], x[2], weights[4] = torch.nan, torch.inf, torch.nan
        self.assertTrue(torch.equal(layer(x, chosen, weights)[1::2], clean[1::2]))


class TestPortable(ExpertCases, unittest.TestCase):
    ops = Ops(PORTABLE)
    assert_close = staticmethod(assert_rounds_like_reference)
    odd = 96, 32
    cases = [
        (160, 96, 3, 2, (1, 20)),
        (32, 32, 2, 1, (200,)),
        *[(128, 128, 12, 3, (1, 700)), (5120, 2304, 8, 6, (1, 67, 1031))] * ON_GPU,
    ]

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_every_tiling_gives_the_same_bits_at_the_published_widths(self):
        sizes = sizes_around_changes(lambda rows: portable.plan(rows * 6 / 8), 1100)
        assert_batch_invariant(Layer(self.ops, 5120, 2304, 8).eager, make_routes(1100, 5120, 8, 6), sizes)


@unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
class TestHopper(ExpertCases, unittest.TestCase):
    ops = Ops({"prepare_experts": expert_layout.prepare_experts, "experts": hopper.experts})
    odd = 1056, 288
    cases = [
        (*odd, 384, 6, (1, 5, 8, 300, 4000)),
        (*odd, 5, 3, (2, 30, 3000)),
        (*odd, 2, 2, (13, 16, 17)),  # the most routes that one warp plans, in several tiles and in one
        (5120, 2304, 12, 6, (1, 8, 33, 200, 1031)),
    ]

    def test_every_tiling_gives_the_same_bits(self):
        """On so few rows, this is also quick under racecheck."""
        layer, routes = Layer(self.ops, *self.odd, 6), make_routes(170, self.odd[0], 6, 3)
        expected = layer.eager(*routes)
        for tiling in (hopper._SPREAD, hopper._NARROW, hopper._WIDE):
            with mock.patch.multiple(hopper, _tiling=lambda *_, tiling=tiling: tiling, multiprocessors=lambda _: 5):
                for rows in (4, 170):
                    self.assertTrue(torch.equal(layer.eager(*(each[:rows] for each in routes)), expected[:rows]))

    def test_inputs_rounded_in_blocks_of_128(self):
        for hidden, inner in [(4096, 2048), (7168, 384)]:
            stored = make_matrices(8, 2 * inner, hidden), make_matrices(8, hidden, inner)
            layer = Layer(self.ops, hidden, inner, 8, [replace(each, input_block=128) for each in stored])
            for rows in (1, 20, 300):
                with self.subTest(hidden=hidden, rows=rows):
                    self.assert_close(*layer.results(*make_routes(rows, hidden, 8, 6)))

    def assert_close(self, actual, reference, exact):
        """The shadow run's rule, which allows for the short sums of FP8 tensor cores, and no route far off."""
        comparison = Comparison()
        comparison.add(actual, reference, exact)
        self.assertTrue(comparison.passes, comparison)
        self.assertLess(((actual - reference).float().norm(dim=-1) / exact.norm(dim=-1)).max(), 0.06)


class TestHopperLayout(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def test_keeps_every_value(self):
        for outputs, inputs in [(32, 32), (96, 288), (64, 256)]:
            codes = torch.randint(256, (2, outputs, inputs // 2), dtype=torch.uint8, device=DEVICE)
            scales = torch.randint(110, 122, (2, outputs, inputs // 32), dtype=torch.uint8, device=DEVICE)
            codes[1, :, :16], scales[1, :, 0] = 0, 200  # a block of zeros must not set the row's scale
            weight = Fp4Experts(codes, scales)
            prepared = expert_layout.prepare_experts(weight)
            for expert in range(2):
                self.assertTrue(torch.equal(prepared.values(expert), weight.values(expert)))

    def test_faint_blocks_stay_within_the_stated_bound(self):
        weight = make_matrices(1, 32, 512, binades=20)
        stored = weight.codes.clone()
        error = (expert_layout.prepare_experts(weight).values(0) - weight.values(0)).abs().amax(1)
        self.assertTrue(error.any() and (error <= 2**-12 * decode_e8m0(weight.scales[0].amax(1))).all())
        self.assertTrue(torch.equal(weight.codes, stored))


if __name__ == "__main__":
    unittest.main()
