"""The kernels of RMS normalisation and hyper-connections, against their references."""

import dataclasses
import functools
import unittest

from testkit.kernels import assert_as_exact_as_reference

import torch

from sgl_kernel_ext.hopper import hyper as hopper
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.portable.norm import rms_norm
from sgl_kernel_ext.reference.hyper import HyperWeights
from sgl_kernel_ext.reference.moe import ExpertOutputs
from sgl_kernel_ext.table import PORTABLE
from testkit.op_cases import (
    EPS,
    ON_GPU,
    ON_HOPPER,
    assert_batch_invariant,
    assert_rounds_like_reference,
    hard_rows,
    randn,
    replayed,
    strided,
)
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=8, suite="base-a-test-cpu")
register_cuda_ci(est_time=30, stage="base-b", runner_config="1-gpu-small")

SMALL = [(3, 128), (5, 160)]  # rows, width
REAL = [(1, 5120), (8, 5120), (67, 5120), (1031, 5120)]
PORTED = ("hyper_mix", "hyper_step", "hyper_advance", "hyper_enter")


def make_weights(width, iterations=20, eps=1e-6):
    fn = randn(24, 4 * width, scale=(4 * width) ** -0.5, dtype=torch.float32)
    scale = torch.tensor([0.7, 1.3, 3.0], device=fn.device)
    return HyperWeights(fn, randn(24, scale=2, dtype=torch.float32), scale, iterations, eps, EPS)


def make_streams(rows, width):
    return hard_rows(rows, 4 * width).view(rows, 4, width) * randn(rows, 4, 1).exp()


class TestRmsNorm(unittest.TestCase):
    def test_matches_reference(self):
        torch.manual_seed(0)
        for rows, width in [(3, 64), (5, 160), *[(1, 1280), (300, 1280), (9, 5120)] * ON_GPU]:
            with self.subTest(rows=rows, width=width):
                x, weight = strided(randn(rows, width, scale=1e-6)), randn(width)
                actual = replayed(rms_norm, x, weight, EPS)
                expected = Ops.rms_norm(x, weight, EPS), Ops.rms_norm(x.float(), weight, EPS)
                assert_rounds_like_reference(actual, *expected)

    def test_zero_row_stays_zero(self):
        self.assertFalse(rms_norm(randn(1, 64, scale=0), randn(64), EPS).any())


class TestPortable(unittest.TestCase):
    ops = Ops(PORTABLE)
    shapes = SMALL + [(600, 192), *REAL] * ON_GPU

    def cases(self):
        for rows, width in self.shapes:
            torch.manual_seed(rows)
            yield make_streams(rows, width), randn(rows, width), make_weights(width), randn(width)

    def test_mix(self):
        for streams, _, weights, _ in self.cases():
            with self.subTest(shape=streams.shape):
                expected = Ops.hyper_mix(streams, weights)
                assert_as_exact_as_reference(replayed(self.ops.hyper_mix, streams, weights), expected, expected)

    def test_mix_honours_iterations_and_eps(self):
        streams, _, _, _ = next(self.cases())
        weights = make_weights(streams.shape[2], iterations=2, eps=0.05)
        expected = Ops.hyper_mix(streams, weights)
        assert_as_exact_as_reference(self.ops.hyper_mix(streams, weights), expected, expected)

    def test_write_read_and_step(self):
        for streams, output, weights, norm in self.cases():
            with self.subTest(shape=streams.shape):
                mix = Ops.hyper_mix(streams, weights)
                written, read = replayed(self.ops.hyper_step, streams, output, mix, norm, EPS)
                expected = Ops.hyper_write(streams, output, mix), Ops.hyper_write(streams.float(), output, mix)
                assert_rounds_like_reference(written, *expected)
                assert_rounds_like_reference(replayed(self.ops.hyper_write, streams, output, mix), *expected)
                expected = Ops.hyper_read(written, mix, norm, EPS), Ops.hyper_read(written.float(), mix, norm, EPS)
                assert_rounds_like_reference(read, *expected)
                assert_rounds_like_reference(replayed(self.ops.hyper_read, written, mix, norm, EPS), *expected)

    def test_advance(self):
        for streams, output, weights, norm in self.cases():
            with self.subTest(shape=streams.shape):
                mix = Ops.hyper_mix(streams, make_weights(streams.shape[2]))
                written, read, following = replayed(self.ops.hyper_advance, streams, output, mix, norm, EPS, weights)
                self.assertTrue(written.equal(self.ops.hyper_step(streams, output, mix, norm, EPS)[0]))
                expected = Ops.hyper_read(written, mix, norm, EPS), Ops.hyper_read(written.float(), mix, norm, EPS)
                assert_rounds_like_reference(read, *expected)
                assert_as_exact_as_reference(following, *[Ops.hyper_mix(written, weights)] * 2)

    def test_enter(self):
        for streams, output, weights, norm in self.cases():
            head = dataclasses.replace(weights, fn=weights.fn[:4], base=weights.base[:4], scale=weights.scale[:1])
            with self.subTest(shape=streams.shape):
                mix = Ops.hyper_mix(streams, make_weights(streams.shape[2]))
                written, read = replayed(self.ops.hyper_enter, streams, output, mix, norm, EPS, head)
                self.assertTrue(written.equal(self.ops.hyper_step(streams, output, mix, norm, EPS)[0]))
                own = Ops.hyper_mix(written, weights)
                expected = Ops.hyper_read(written, own, norm, EPS), Ops.hyper_read(written.float(), own, norm, EPS)
                assert_rounds_like_reference(read, *expected)

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_a_row_has_the_same_bits_at_every_row_count_fused_or_not(self):
        sizes = [7, 8, 9, 17, 48, 49, 64, 65, 97, 145, 577, 1025]
        for width in {width for _, width in self.shapes}:
            weights, norm, streams = make_weights(width), randn(width), make_streams(1700, width)
            inputs = streams, hard_rows(1700, width), Ops.hyper_mix(streams, make_weights(width))

            def unfused(*inputs, weights=weights, norm=norm):
                written, read = self.ops.hyper_step(*inputs, norm, EPS)
                return written, read, self.ops.hyper_mix(written, weights)

            fused = functools.partial(self.ops.hyper_advance, norm=norm, eps=EPS, following=weights)
            with self.subTest(width=width):
                self.assertTrue(all(map(torch.equal, fused(*inputs), unfused(*inputs))))
                assert_batch_invariant(fused, inputs, sizes)
                assert_batch_invariant(unfused, inputs, sizes)
                enter = functools.partial(self.ops.hyper_enter, norm=norm, eps=EPS, reader=weights)
                assert_batch_invariant(enter, inputs, sizes)

    def test_a_row_ignores_its_neighbours(self):
        _, width = self.shapes[-1]
        streams, output, weights, norm = make_streams(3, width), randn(3, width), make_weights(width), randn(width)
        streams[::2] = torch.nan

        def run(part):
            mix = self.ops.hyper_mix(streams[part], weights)
            step = streams[part], output[part], mix, norm, EPS
            return mix, *self.ops.hyper_step(*step), *self.ops.hyper_enter(*step, weights)

        for together, alone in zip(run(slice(None)), run(slice(1, 2))):
            self.assertTrue(together[1:2].equal(alone))


@unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
class TestHopper(TestPortable):
    ops = Ops({**PORTABLE, **{name: getattr(hopper, name) for name in PORTED}})
    shapes = [(3, 2048), (1600, 2048), (5, 8192), (1, 4096), (300, 4096), (3, 7168), (300, 7168), *REAL]

    def test_a_step_that_sums_the_experts_has_the_bits_of_the_two_ops(self):
        for rows, width, top_k in [(1, 5120, 6), (70, 4096, 1), (300, 7168, 8), (3, 2048, 9), (1001, 5120, 6)]:
            streams, weights, norm = make_streams(rows, width), make_weights(width), randn(width)
            chosen = torch.randint(-1, 8, (rows, top_k), dtype=torch.int32, device=streams.device)
            routed = hard_rows(rows * top_k, width).view(rows, top_k, width)
            routed[(chosen < 2) | (chosen >= 7)] = torch.nan
            outputs = ExpertOutputs(routed, chosen, range(2, 7), randn(rows, width))
            for reader in (None, weights):
                step = streams, outputs, None, Ops.hyper_mix(streams, weights), norm, EPS, reader
                with self.subTest(rows=rows, top_k=top_k, own_reads=bool(reader)):
                    self.assertTrue(all(map(torch.equal, hopper.sum_and_step(*step), self.ops.sum_and_step(*step))))
            step = streams, outputs, Ops.hyper_mix(streams, weights), norm, EPS, weights
            with self.subTest(rows=rows, top_k=top_k, advances=True):
                self.assertTrue(all(map(torch.equal, hopper.sum_and_advance(*step), self.ops.sum_and_advance(*step))))


if __name__ == "__main__":
    unittest.main()
