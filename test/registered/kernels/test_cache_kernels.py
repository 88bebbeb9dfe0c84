"""The kernels that make and store cache records, against their references."""

import unittest

from testkit.kernels import DEVICE

import torch

from sgl_kernel_ext.formats import Q4C, Q4I, Q8, MixedFormat
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.portable import cache
from sgl_kernel_ext.portable.norm import rms_norm
from sgl_kernel_ext.rows import NEVER, Paged, Recent, Rows
from testkit.op_cases import EPS, ON_GPU, assert_rounds_like_reference, make_rows, randn, replayed, strided
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")
register_cuda_ci(est_time=30, stage="base-b", runner_config="1-gpu-small")

SLOTS, POSITIONS = 6, 1024
# A start, a decode step, a chunk that begins over cached pages, a padding row and, on a GPU, a long chunk.
SEQUENCES = [(2, 0, 2, 0), (4, 41, 1, 0), (1, 13, 7, 16), (0, 0, 1, NEVER), *[(5, 77, 700, 0)] * ON_GPU]
WIDTHS = [(128, 32), (96, 16), *[(512, 64)] * ON_GPU]  # with the features that rotate
MIXED, MIXED_WIDTHS = MixedFormat(kept=64), [128, 192, *[512] * ON_GPU]


def make_rope(features):
    angles = 7 * torch.rand(POSITIONS, features // 2, device=DEVICE)
    return torch.stack([angles.cos(), angles.sin()], -1)


def spread(rows, width):
    """Values of many magnitudes, within a block and between blocks."""
    return strided(randn(rows, width) * randn(rows, width).exp() * randn(rows, 1, scale=3).exp())


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)


def make_paged(per_page, record, ratio):
    pages = POSITIONS // (per_page * ratio) + 1
    table = torch.randperm(SLOTS * pages, dtype=torch.int32, device=DEVICE).view(SLOTS, pages)
    return Paged(noise(SLOTS * pages, per_page, record), table, ratio)


class TestCacheKernels(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.rows = make_rows(SEQUENCES)

    def assert_stores_alike(self, name, args, paged, flips, **options):
        actual, expected = (Paged(paged.pool.clone(), paged.page_table, paged.ratio) for _ in range(2))
        getattr(cache, name)(*args, actual, **options)
        getattr(Ops, name)(*args, expected, **options)
        written = expected.pool != paged.pool
        self.assertTrue(written.any())
        self.assertLessEqual((actual.pool != expected.pool).sum(), flips * written.sum())

    def test_window_records(self):
        for width, features in WIDTHS:
            with self.subTest(width=width):
                args = spread(len(self.rows), width), randn(width), EPS, make_rope(features), self.rows
                differ = replayed(cache.window_records, *args) != Ops.window_records(*args)
                self.assertLess(differ.float().mean(), 1e-4)  # a last-bit difference in a norm can flip a code

    def test_mixed_records(self):
        for width in MIXED_WIDTHS:
            with self.subTest(width=width):
                values, rope = spread(len(self.rows), width), make_rope(64).round()  # which turns them exactly
                args = values, randn(width), EPS, rope, self.rows, None, MIXED
                self.assertLess((cache.window_records(*args) != Ops.window_records(*args)).float().mean(), 1e-4)
                paged = make_paged(2, MIXED.record_bytes(width), 2)
                self.assert_stores_alike("store_compressed", (values, rope, self.rows), paged, flips=0, form=MIXED)

    def test_values_that_are_not_finite_are_reported(self):
        """Rows 0 and 1 are slot 2's. Slot 1 has rows 3 to 9, and stores no entries for the first three."""
        rope, norm, values = make_rope(16), randn(96), spread(len(self.rows), 96)
        values[1, 0] = values[4, 95] = values[9, 5] = torch.nan
        values[7, 40] = -torch.inf
        compressed, index = (make_paged(2, form.record_bytes(96), 1) for form in (Q4C, Q4I))
        calls = [
            ("window_records", (values, norm, EPS, rope, self.rows), 1),
            ("store_compressed", (values, rope, self.rows, compressed), 4),
            ("store_index_keys", (values, norm, EPS, rope, self.rows, index), 4),
        ]
        for name, args, first in calls:
            for ops in (cache, Ops):
                non_finite = torch.full((SLOTS,), NEVER, dtype=torch.int32, device=DEVICE)
                getattr(ops, name)(*args, non_finite)
                self.assertEqual(non_finite.tolist(), [NEVER, first, 1, NEVER, NEVER, NEVER], (name, ops))

    def test_q8_is_exact(self):
        """With inputs of 1 and no rotation, the norm's weight reaches the quantiser unchanged."""
        rope = torch.tensor([1.0, 0.0], device=DEVICE).repeat(1, 8, 1)
        for scale in (0, 1e-6, 1, 1e20):
            values = spread(1, 2048) * scale + 0.0  # a rotation may lose the sign of a zero
            ones, rows = torch.ones_like(values), make_rows([(0, 0, 1, 0)])
            self.assertTrue(cache.window_records(ones, values[0], EPS, rope, rows).equal(Q8.pack(values)))

    def test_store_recent(self):
        for record, size, dtype in [(99, 3, torch.uint8), (528, 140, torch.uint8), (10240, 5, torch.float32)]:
            with self.subTest(record=record):
                fresh = noise(len(self.rows) + 1, record).view(dtype)[1:]
                actual = noise(SLOTS, size, record)
                expected = actual.clone()
                cache.store_recent(Recent(fresh, actual.view(dtype)), self.rows)
                Ops.store_recent(Recent(fresh, expected.view(dtype)), self.rows)
                self.assertTrue(actual.equal(expected))

    def test_pool_groups(self):
        for (width, _), ratio in zip(WIDTHS, (2, 4, 2)):
            with self.subTest(width=width, ratio=ratio):
                fresh = randn(len(self.rows), 2 * width, scale=3, dtype=torch.float32)
                ring = randn(SLOTS, 7, 2 * width, scale=3, dtype=torch.float32)
                fresh[self.rows.slots == 0] = ring[0] = ring[2] = torch.nan
                args, norm = (Recent(fresh, ring), self.rows, ratio), randn(width)
                expected = Ops.pool_groups(*args, norm, EPS), Ops.pool_groups(*args, norm.float(), EPS)
                assert_rounds_like_reference(replayed(cache.pool_groups, *args, norm, EPS), *expected)

    def test_pool_groups_with_a_bias(self):
        """Groups that begin in the ring, and the first one. The records are columns of wider ones."""
        rows = make_rows([(2, 0, 9, 0), (4, 127, 1, 0), (1, 250, 7, 0), (0, 0, 1, NEVER), *[(5, 77, 700, 0)] * ON_GPU])
        for width, ratio, overlap in [
            (96, 4, True),
            (32, 128, False),
            (32, 3, True),
            (512, 4, True),
            (512, 128, False),
        ]:
            if width == 512 and not ON_GPU:
                continue
            with self.subTest(width=width, ratio=ratio):
                channels = width * (1 + overlap)
                fresh = randn(len(rows), 2 * channels + 16, scale=3, dtype=torch.float32)[:, 16:]
                ring = randn(SLOTS, 2 * ratio + 5, 2 * channels + 16, scale=3, dtype=torch.float32)[..., 16:]
                ring[0] = ring[2] = torch.nan
                recent, norm, rest = Recent(fresh, ring), randn(width), (EPS, randn(ratio, channels).float(), overlap)
                expected = (Ops.pool_groups(recent, rows, ratio, each, *rest) for each in (norm, norm.float()))
                together = replayed(cache.pool_groups, recent, rows, ratio, norm, *rest)
                assert_rounds_like_reference(together, *expected)
                for row in together.any(1).nonzero()[:: 1 + 20 * (ratio < 128), 0].tolist():
                    own, size = slice(row, row + 1), 2 * ratio
                    alone = Rows.build(positions=rows.positions[own], slots=rows.slots[own] * 0)
                    own_ring = recent.look_back(rows, size, own).roll(int(alone.positions) + 1, 1)
                    pooled = cache.pool_groups(Recent(fresh[own], own_ring), alone, ratio, norm, *rest)
                    self.assertTrue(pooled.equal(together[own]))

    def test_store_compressed(self):
        for (width, features), ratio, per_page in zip(WIDTHS, (1, 2, 2), (2, 3, 128)):
            with self.subTest(width=width):
                latent, paged = spread(len(self.rows), width), make_paged(per_page, Q4C.record_bytes(width), ratio)
                latent[1, :16], latent[1, 16:32] = 0, 1e4  # the least scale and the greatest
                rope = make_rope(features)
                self.assert_stores_alike("store_compressed", (latent, rope, self.rows), paged, flips=1e-4)
                self.assert_stores_alike("store_compressed", (latent, rope.round(), self.rows), paged, flips=0)

    def test_store_index_keys(self):
        for width, features, ratio, per_page in [(64, 32, 2, 1), (96, 16, 1, 16), (128, 64, 2, 128)]:
            with self.subTest(width=width):
                args = spread(len(self.rows), width), randn(width), EPS, make_rope(features), self.rows
                paged = make_paged(per_page, Q4I.record_bytes(width), ratio)
                self.assert_stores_alike("store_index_keys", args, paged, flips=1e-4)

    def test_store_index_keys_after_the_hadamard_rotation(self):
        for width in (128, 256):
            args = spread(len(self.rows), width), None, EPS, make_rope(64).round(), self.rows
            paged = make_paged(8, Q4I.record_bytes(width), 2)
            self.assert_stores_alike("store_index_keys", args, paged, flips=0, hadamard=True)

    def test_a_row_gets_the_same_bits_alone(self):
        """Alone, it also has a ring and pages of other sizes. The norm before these ops is checked with them."""
        (width, features), rows = WIDTHS[-1], self.rows
        x, norm, rope, pairs = spread(len(rows), width), randn(width), make_rope(features), spread(len(rows), 2 * width)
        x[:, 3] *= 2**12  # a massive activation
        pairs, ring = pairs.float(), randn(SLOTS, 7, 2 * width, dtype=torch.float32)

        def run(part, rows, recent, per_page):
            pooled = cache.pool_groups(recent, rows, 2, norm, EPS)
            results = [rms_norm(x[part], norm, EPS), cache.window_records(x[part], norm, EPS, rope, rows), pooled]
            latents = make_paged(per_page, Q4C.record_bytes(width), 1)
            keys = make_paged(per_page, Q4I.record_bytes(64 + 64 * ON_GPU), 1)
            cache.store_compressed(x[part], rope, rows, latents)
            cache.store_index_keys(x[part, : 64 + 64 * ON_GPU], norm[: 64 + 64 * ON_GPU], EPS, rope, rows, keys)
            stored = [paged.pool[paged.locate(rows.slots, rows.positions)] for paged in (latents, keys)]
            return [result.view(torch.uint8) for result in results + stored]

        together = run(slice(None), rows, Recent(pairs, ring), 64)
        earlier = Recent(pairs, ring).look_back(rows, 2)[:, :1]
        for row in (rows.positions >= rows.write_from).nonzero()[:: 1 + 20 * ON_GPU, 0].tolist():
            own = slice(row, row + 1)
            alone = Rows.build(positions=rows.positions[own], slots=rows.slots[own])
            results = run(own, alone, Recent(pairs[own], earlier[row].repeat(SLOTS, 3, 1)), 1)
            self.assertEqual([a[0].equal(b[row]) for a, b in zip(results, together, strict=True)], [True] * 5)


if __name__ == "__main__":
    unittest.main()
