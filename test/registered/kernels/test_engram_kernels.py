"""Engram's kernels, against their references."""

import unittest

from testkit.kernels import DEVICE

import torch

from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.portable import engram
from sgl_kernel_ext.reference.engram import HashConstants
from testkit.op_cases import EPS, ON_GPU, assert_rounds_like_reference, make_rows, randn, replayed, strided
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=5, suite="base-a-test-cpu")
register_cuda_ci(est_time=30, stage="base-b", runner_config="1-gpu-small")

VOCABULARY, SLOTS = 1000, 8
SEQUENCES = [(2, 0, 5, 0), (4, 41, 1, 0), (1, 1, 2, 0), (6, 2, 1, 0), (3, 9, 3, 0), (5, 77, 1200 if ON_GPU else 40, 0)]


def integers(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, dtype=dtype, device=DEVICE)


def token_ids(*shape):
    """One in six stands for a position in an image."""
    return integers(VOCABULARY * 6 // 5, *shape, dtype=torch.int32)


def make_table(rows, dim):
    codes = integers(256, rows, dim, dtype=torch.uint8)
    return codes.where(codes & 0x7F != 0x7F, 0), 100 + integers(50, rows, dim // 32, dtype=torch.uint8)


class TestEngramKernels(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.rows = make_rows(SEQUENCES)
        self.ids = token_ids(len(self.rows) + 1)[1:]

    def test_hash(self):
        for layers, ngram, heads in [(2, 4, 8), (3, 3, 5), (1, 2, 1)]:
            with self.subTest(ngram=ngram):
                columns = (ngram - 1) * heads
                constants = HashConstants(
                    token_map=integers(99092, VOCABULARY, dtype=torch.int32),
                    pad=2,
                    multipliers=integers(2**63 // 99092, layers, ngram),
                    primes=16_000_000 + integers(1000, layers, columns),
                    offsets=integers(2**33, layers, columns),
                )
                args = self.ids, self.rows, token_ids(SLOTS, ngram - 1), constants
                self.assertTrue(replayed(engram.engram_hash, *args).equal(Ops.engram_hash(*args)))

    def test_advance(self):
        for length in (1, 2, 3):
            with self.subTest(length=length):
                actual = token_ids(SLOTS, length)
                expected = actual.clone()
                engram.engram_advance(self.ids, self.rows, actual)
                Ops.engram_advance(self.ids, self.rows, expected)
                self.assertTrue(actual.equal(expected))

    def test_gather(self):
        for rows, columns, dim in [(3, 12, 64), (1, 5, 96), (700 if ON_GPU else 2, 24, 256)]:
            with self.subTest(dim=dim):
                args = *make_table(500, dim), integers(500, rows, 2, columns)[:, 1], torch.bfloat16
                self.assertTrue(replayed(engram.engram_gather, *args).equal(Ops.engram_gather(*args)))

    def test_gather_from_host_rows_that_hold_their_scales(self):
        codes, scales = make_table(500, 256)
        table, wanted = torch.cat([codes, scales], 1).cpu(), integers(500, 2, 24)
        table = table.pin_memory() if ON_GPU else table
        actual = engram.engram_gather(table[:, :256], table[:, 256:], wanted, torch.bfloat16)
        self.assertTrue(actual.equal(Ops.engram_gather(codes, scales, wanted, torch.bfloat16)))

    @unittest.skipUnless(ON_GPU, "needs 4 GiB")
    def test_gather_past_four_gibibytes(self):
        count = 2**24 + 48
        codes, scales = (torch.empty(count, width, dtype=torch.uint8, device=DEVICE) for width in (256, 8))
        codes[-48:], scales[-48:] = make_table(48, 256)
        args = codes, scales, torch.arange(count - 48, count, device=DEVICE).view(2, 24), torch.bfloat16
        self.assertTrue(engram.engram_gather(*args).equal(Ops.engram_gather(*args)))

    def test_gate(self):
        for rows, width in [(4, 128), (3, 160), (1, 1056), *[(1, 5120), (300, 5120)] * ON_GPU]:
            with self.subTest(rows=rows, width=width):
                streams, in_image = randn(rows, 4, width, scale=3), (torch.arange(rows + 1, device=DEVICE) % 3 == 0)[1:]
                args = strided(randn(rows, 5 * width)), randn(4, width), randn(4, width), in_image, EPS
                actual = replayed(engram.engram_gate, streams, *args)
                expected = Ops.engram_gate(streams, *args), Ops.engram_gate(streams.float(), *args)
                assert_rounds_like_reference(actual, *expected)
                self.assertTrue(actual[in_image].equal(streams[in_image]))

    def test_the_gate_gives_a_row_the_same_bits_alone(self):
        """Hashes and gathers equal their references exactly, so they need no such test."""
        rows, width = (300, 5120) if ON_GPU else (3, 160)
        streams, projected, weights = randn(rows, 4, width), randn(rows, 5 * width).abs(), randn(2, 4, width).abs()
        streams[0] = streams[0].abs() * 1e5  # as in the row of BOS
        in_image = torch.zeros(rows, dtype=torch.bool, device=DEVICE)
        together = engram.engram_gate(streams, projected, *weights, in_image, EPS)
        exact = Ops.engram_gate(streams.float(), projected, *weights, in_image, EPS)
        self.assertLess(((together - exact).norm(dim=2) / exact.norm(dim=2)).max(), 2**-8)
        for own in (slice(row, row + 1) for row in range(0, rows, 1 + 16 * ON_GPU)):
            alone = engram.engram_gate(streams[own], projected[own], *weights, in_image[own], EPS)
            self.assertTrue(alone.equal(together[own]))


if __name__ == "__main__":
    unittest.main()
