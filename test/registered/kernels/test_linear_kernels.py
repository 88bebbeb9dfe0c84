"""The kernels of the linear layers, against their references."""

import functools
import itertools
import unittest
from dataclasses import replace
from unittest import mock

from testkit.kernels import assert_as_exact_as_reference, relative_error

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from sgl_kernel_ext.gpu import Gpu
from sgl_kernel_ext.hopper import dense as hopper_dense
from sgl_kernel_ext.hopper import linear as hopper
from sgl_kernel_ext.hopper.device import multiprocessors
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.portable import gemm, linear
from sgl_kernel_ext.shadow import Comparison
from sgl_kernel_ext.table import PORTABLE
from sgl_kernel_ext.weights import Fp8Weight
from testkit.op_cases import (
    ON_GPU,
    ON_HOPPER,
    assert_batch_invariant,
    assert_rounds_like_reference,
    fp8_weight,
    hard_rows,
    randn,
    replayed,
    sizes_around_changes,
    spread_scales,
    strided,
)
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=30, suite="base-a-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

# outputs, inputs
SMALL = [(96, 128), (160, 288)]
PUBLISHED = [(1792, 5120), (32768, 1280), (5120, 8192), (4608, 5120), (5120, 2304), (4096, 1280), (25600, 6144)]
PER_RANK = [(576, 5120), (5120, 288), (5120, 1024)]
V4 = [(1536, 4096), (8192, 1536), (7168, 2048), (768, 7168), (7168, 384), (1024, 16384)]


def make_input(rows, inputs):
    """Blocks of unlike sizes, so that a scale applied to the wrong one shows."""
    return strided((randn(rows, inputs // 32, 32) * randn(rows, inputs // 32, 1).exp()).flatten(1))


def hard_weight(outputs, inputs):
    """Scales as spread as those of `engram.wkv`, and every other output's weights all positive."""
    weight = fp8_weight(outputs, inputs)
    weight.codes[::2] &= 0x7F
    return Fp8Weight(weight.codes, spread_scales(torch.full_like(weight.scales, 119), 10))


def portable_sizes(outputs, inputs, most, **options):
    return sizes_around_changes(lambda rows: gemm.plan(rows, outputs, inputs, **options), most)


class TestChoiceOfTma(unittest.TestCase):
    """Results cannot show a wrong choice in the interpreter, where each group overwrites what the one before spilt."""

    def uses_tma(self, major, group_outputs):
        weight = fp8_weight(2 * group_outputs, 128)
        with (
            mock.patch.object(linear, "chip", return_value=Gpu(major=major)),
            mock.patch.object(linear, "_fp8_gemm", mock.MagicMock()) as kernel,
        ):
            linear.multiply_staged(randn(270, 2, 128), weight, linear._LARGE)
        return any(isinstance(each, TensorDescriptor) for each in kernel.__getitem__.return_value.call_args.args)

    def test_only_if_no_tile_crosses_into_the_next_group(self):
        self.assertEqual([outputs for outputs in (48, 128, 192, 256) if self.uses_tma(9, outputs)], [128, 256])

    def test_only_on_chips_that_have_it(self):
        self.assertEqual([major for major in (8, 9, 10, 12) if self.uses_tma(major, 128)], [9, 10, 12])


class TestPortable(unittest.TestCase):
    ops = Ops(PORTABLE)
    shapes = SMALL + PUBLISHED[:1] * ON_GPU
    grouped_shapes = [(2, 48, 96), *[(8, 1024, 4096)] * ON_GPU]  # groups, and the outputs and inputs of each
    row_counts = (1, 35, 130) if ON_GPU else (3, 130)

    def setUp(self):
        torch.manual_seed(0)

    def assert_linear_matches(self, x, weight, prepared):
        actual = replayed(self.ops.linear, x, prepared)
        assert_rounds_like_reference(actual, Ops.linear(x, weight), Ops.linear(x.float(), weight))
        # Only the last bits of results may differ, which is far less than the rounding of the input.
        self.assertLess(relative_error(actual, Ops.linear(x, weight)), 2e-3)

    def test_linear(self):
        for outputs, inputs in self.shapes:
            weight = fp8_weight(outputs, inputs)
            prepared = self.ops.prepare_fp8(weight)
            for rows in self.row_counts:
                with self.subTest(outputs=outputs, inputs=inputs, rows=rows):
                    self.assert_linear_matches(make_input(rows, inputs), weight, prepared)

    def test_grouped_linear(self):
        for groups, outputs, inputs in self.grouped_shapes:
            weight = fp8_weight(groups * outputs, inputs)
            prepared = self.ops.prepare_fp8(weight)
            for rows in self.row_counts:
                x = make_input(rows, groups * inputs).unflatten(1, (groups, inputs))
                exact = Ops.grouped_linear(x.float(), weight, False)
                for round_input in (True, False):
                    with self.subTest(groups=groups, outputs=outputs, rows=rows, round_input=round_input):
                        actual = replayed(self.ops.grouped_linear, x, prepared, round_input)
                        reference = Ops.grouped_linear(x, weight, round_input)
                        check = assert_rounds_like_reference if round_input else assert_as_exact_as_reference
                        check(actual, reference, exact)

    def sizes(self, groups, outputs, inputs, most):
        return sizes_around_changes(lambda rows: linear.plan(rows, groups * outputs), most)

    def test_inputs_like_the_real_models(self):
        for outputs, inputs in self.shapes:
            weight, x = hard_weight(outputs, inputs), hard_rows(12, inputs)
            prepared = self.ops.prepare_fp8(weight)
            self.assertEqual(isinstance(prepared, hopper.TiledWeight), self.ops.prepare_fp8 is hopper.prepare_fp8)
            results = self.ops.linear(x, prepared), Ops.linear(x, weight), Ops.linear(x.float(), weight)
            for row, kernel_reference_exact in enumerate(zip(*results, strict=True)):
                comparison = Comparison()
                comparison.add(*kernel_reference_exact)
                error, rounding, _ = comparison.relative
                # Where all terms agree in sign, truncation within a chunk shows. It stays below bfloat16's half step.
                self.assertLess(
                    error, 1.25 * rounding + 2**-9 * (row % 3 == 0), (outputs, inputs, row, str(comparison))
                )
                self.assertLess(abs(comparison.bias), 2**-9, (outputs, inputs, row, str(comparison)))
            with self.subTest("those rows together need no allowance", outputs=outputs, inputs=inputs):
                assert_as_exact_as_reference(
                    *(each[::3] / results[2][::3].norm(dim=1, keepdim=True) for each in results)
                )

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_a_row_has_the_same_bits_at_every_row_count(self):
        most = 2400
        for groups, outputs, inputs in [*((1, *shape) for shape in self.shapes), *self.grouped_shapes]:
            weight = self.ops.prepare_fp8(hard_weight(groups * outputs, inputs))
            x = hard_rows(most, groups * inputs).unflatten(1, (groups, inputs))
            for round_input in (True, False)[:groups]:
                with self.subTest(groups=groups, outputs=outputs, inputs=inputs, round_input=round_input):
                    op = functools.partial(self.ops.grouped_linear, weight=weight, round_input=round_input)
                    assert_batch_invariant(op, [x], self.sizes(groups, outputs, inputs, most))

    def test_large_tiles_whose_last_rows_are_absent(self):
        """The first shape can be moved by TMA, and in the second a tile is wider than a group."""
        for (groups, outputs), tiling in itertools.product([(2, 128), (2, 48)], (linear._SMALL, linear._LARGE)):
            weight, x = fp8_weight(groups * outputs, 160), make_input(270, groups * 160).unflatten(1, (groups, -1))
            with mock.patch.object(linear, "plan", return_value=tiling.fitted(8)):
                actual = replayed(self.ops.grouped_linear, x, self.ops.prepare_fp8(weight), True)
            assert_rounds_like_reference(actual, *(Ops.grouped_linear(each, weight, True) for each in (x, x.float())))

    def test_extreme_inputs(self):
        weight = fp8_weight(96, 256)
        for scale in (1e-8, 1e-4, 1e30):
            with self.subTest(scale=scale):
                self.assert_linear_matches(randn(2, 256, scale=scale), weight, self.ops.prepare_fp8(weight))

    def test_unaligned_input(self):
        weight = fp8_weight(96, 128)
        self.assert_linear_matches(randn(3, 131)[:, 3:], weight, self.ops.prepare_fp8(weight))

    def test_no_rows(self):
        self.assertEqual(self.ops.linear(randn(0, 128), self.ops.prepare_fp8(fp8_weight(96, 128))).shape, (0, 96))

    def test_bad_row_harms_no_other(self):
        weight = self.ops.prepare_fp8(fp8_weight(96, 288))
        for rows in {max(3, count) for count in self.row_counts}:
            with self.subTest(rows=rows):
                x = randn(rows, 288)
                clean = self.ops.linear(x, weight)
                x[1] = torch.nan
                poisoned = self.ops.linear(x, weight)
                self.assertTrue(torch.equal(poisoned[0], clean[0]) and torch.equal(poisoned[2:], clean[2:]))


class TestDense(unittest.TestCase):
    small = [(13, 168), (7, 100), (70, 1100)]
    published = [(128, 512), (32, 5120), (1024, 5120), (40, 15360), (32320, 256), (32320, 5120), (8192, 5120)]

    def setUp(self):
        torch.manual_seed(0)

    def check(self, dense, shapes, row_counts):
        for (outputs, inputs), rows in itertools.product(shapes, row_counts):
            weight, x = randn(outputs, inputs), strided(randn(rows, inputs))
            for dtype in (torch.float32, torch.bfloat16):
                with self.subTest(outputs=outputs, inputs=inputs, rows=rows, dtype=dtype):
                    actual = replayed(functools.partial(dense, out_dtype=dtype), x, weight)
                    reference = Ops.dense(x, weight, out_dtype=dtype)
                    self.assertEqual((actual.shape, actual.dtype), (reference.shape, reference.dtype))
                    assert_as_exact_as_reference(actual, reference, x.double() @ weight.double().T)

    def test_matches_reference(self):
        self.check(PORTABLE["dense"], self.small + self.published * ON_GPU, (1, 19, 300) if ON_GPU else (19,))

    @unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
    def test_hoppers_matches_reference(self):
        self.check(hopper_dense.dense, self.small + self.published, (1, 8, 19, 300))

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_a_row_has_the_same_bits_at_every_row_count(self):
        for outputs, inputs in self.published:
            with self.subTest(outputs=outputs, inputs=inputs):
                op = functools.partial(PORTABLE["dense"], weight=randn(outputs, inputs), out_dtype=torch.float32)
                assert_batch_invariant(
                    op, [hard_rows(2400, inputs)], portable_sizes(outputs, inputs, 2400, preload=True)
                )

    def test_one_program_adds_segments_as_split_k_does(self):
        x, weight = hard_rows(40, 1700), randn(70, 1700)
        with mock.patch.object(gemm, "plan", side_effect=[(gemm._SOME, 1), (gemm._SOME, 4)]):
            self.assertTrue(torch.equal(*(PORTABLE["dense"](x, weight, out_dtype=torch.float32) for _ in range(2))))


@unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
class TestHopper(TestPortable):
    ops = Ops({name: getattr(hopper, name) for name in ("prepare_fp8", "linear", "grouped_linear")})
    shapes = SMALL + PUBLISHED + PER_RANK
    grouped_shapes = [(3, 64, 96), (3, 128, 160), (8, 1024, 4096), (2, 1024, 4096), (1, 1024, 4096)]
    row_counts = (1, 3, 8, 9, 17, 64, 65, 200, 700, 2400)

    def sizes(self, groups, outputs, inputs, most):
        tiles, chunks, processors = (
            -(-groups * outputs // 128),
            -(-inputs // 128),
            multiprocessors(torch.device("cuda", 0)),
        )
        changes = sizes_around_changes(lambda rows: hopper._plan(rows, tiles, chunks, processors), most)
        return sorted({*range(1, 9), *changes})  # up to 8, the count also picks how a block quantises

    def test_every_plan_gives_the_same_bits(self):
        """On so small a weight, this is also quick under racecheck."""
        wide = itertools.product((128, 256), (4, 6, 22), (False, True))
        plans = [hopper._Plan(rows, 0, workers, stream_k) for rows, workers, stream_k in wide]
        for groups, tiles, round_input in [(1, 4, True), (3, 3, False)]:
            weight = self.ops.prepare_fp8(hard_weight(128 * tiles, 1664))
            x = hard_rows(700, groups * 1664).unflatten(1, (groups, -1))
            expected = self.ops.grouped_linear(x, weight, round_input)
            for rows in (1, 3, 4, 5, 8, 16, 30):
                self.assertTrue(torch.equal(self.ops.grouped_linear(x[:rows], weight, round_input), expected[:rows]))
            for plan, rows in itertools.product([*plans, (64, 3, tiles), (128, 2, tiles)], (300, 700)):
                with mock.patch.object(hopper, "_plan", return_value=hopper._Plan(*plan)):
                    actual = self.ops.grouped_linear(x[:rows], weight, round_input)
                self.assertTrue(torch.equal(actual, expected[:rows]), (groups, plan, rows))

    def test_inputs_rounded_in_blocks_of_128(self):
        for outputs, inputs in V4:
            weight = replace(fp8_weight(outputs, inputs), input_block=128)
            prepared = self.ops.prepare_fp8(weight)
            self.assertEqual(prepared.input_block, 128)
            for rows in (1, 8, 64, 200, 1100):
                with self.subTest(outputs=outputs, inputs=inputs, rows=rows):
                    self.assert_linear_matches(make_input(rows, inputs), weight, prepared)

    def test_weight_that_cannot_be_tiled_is_still_served(self):
        weight, x = fp8_weight(128, 256), randn(2, 256)
        weight.scales[:, 0] += 20
        x[:, :32] = 0
        self.assert_linear_matches(x, weight, self.ops.prepare_fp8(weight))


class TestTiling(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def test_keeps_all_but_the_faintest_values(self):
        for outputs, inputs in [*SMALL, (2080, 160)]:
            with self.subTest(outputs=outputs, inputs=inputs):
                weight = fp8_weight(outputs, inputs)
                tiled, values = hopper.prepare_fp8(weight), weight.values()
                self.assertIsInstance(tiled, hopper.TiledWeight)
                change, peak = (tiled.values() - values).abs(), values.abs().max()
                self.assertFalse(change[values.abs() >= peak * 2**-13].any())
                self.assertLess(change.max(), peak * 2**-17)

    def test_the_published_spread_of_scales_is_tiled(self):
        weight = hard_weight(256, 1024)
        weight.codes[1::2] &= 0xAF  # values far below their block's peak, as in heavy-tailed weights
        self.assertIsInstance(hopper.prepare_fp8(weight), hopper.TiledWeight)

    def test_bounds_hold_the_largest_sum_of_a_chunk(self):
        tiled = hopper.prepare_fp8(hard_weight(256, 384))
        largest = 225 * (1 + 2**-4) * tiled.values().abs().view(8, 32, 3, 128).sum(-1).amax((1, 2))
        self.assertTrue(((largest < tiled.bounds.flatten()) & (tiled.bounds.flatten() < 1.01 * largest)).all())

    def test_scale_of_a_zero_block_does_not_matter(self):
        weight = fp8_weight(64, 128)
        weight.codes[:32, :32], weight.scales[0, 0] = 0, 200
        self.assertIsInstance(hopper.prepare_fp8(weight), hopper.TiledWeight)

    def test_weight_with_a_faint_block_is_left_alone(self):
        weight = fp8_weight(64, 128)
        weight.scales[1, 2] -= 14
        with self.assertLogs(hopper.logger, "WARNING"):
            self.assertIs(hopper.prepare_fp8(weight), weight)


if __name__ == "__main__":
    unittest.main()
