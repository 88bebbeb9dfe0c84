import unittest
from dataclasses import astuple, dataclass

from testkit.kernels import DEVICE, assert_as_exact_as_reference

import torch

from sgl_kernel_ext.formats import Q4I
from sgl_kernel_ext.hopper import indexer as hopper
from sgl_kernel_ext.portable import indexer as portable
from sgl_kernel_ext.reference import indexer as reference
from sgl_kernel_ext.reference.indexer import Candidates, seen_columns
from sgl_kernel_ext.rows import Paged, Rows
from testkit.op_cases import ON_GPU, ON_HOPPER
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

on_gpu = unittest.skipUnless(ON_GPU, "needs a GPU")


def make_rows(sequences):
    """`sequences` lists (first position, rows). Slots run backwards."""
    table = [
        (first + i, len(sequences) - 1 - index, i, count - 1 - i, 0, 0)
        for index, (first, count) in enumerate(sequences)
        for i in range(count)
    ]
    return Rows(torch.tensor(table, dtype=torch.int32, device=DEVICE).T.contiguous())


def uneven_vectors(*shape):
    """Vectors of many sizes, whose blocks differ by up to 2^20."""
    blocks = torch.randn(*shape[:-1], shape[-1] // 32, 32, device=DEVICE)
    blocks *= 0.5 ** (torch.rand_like(blocks[..., :1]) ** 3 * 20).round()
    return (blocks.flatten(-2) * 2.0 ** torch.randint(-1, 2, (*shape[:-1], 1), device=DEVICE)).bfloat16()


def make_keys(sequences, dim, per_page, ratio):
    """Shuffled pages, in which every entry that no row sees is 0xFF bytes."""
    lengths = [(first + count) // ratio for first, count in reversed(sequences)]
    pages = [-(-length // per_page) for length in lengths]
    pool = torch.full((sum(pages) + 1, per_page, Q4I.record_bytes(dim)), 0xFF, dtype=torch.uint8, device=DEVICE)
    table = torch.zeros(len(sequences), max(pages) + 1, dtype=torch.int32, device=DEVICE)
    keys = Paged(pool, table, ratio)
    for slot, own in enumerate((torch.randperm(sum(pages), device=DEVICE) + 1).split(pages)):
        table[slot, : len(own)] = own
        pool[keys.locate(slot, torch.arange(lengths[slot], device=DEVICE))] = Q4I.pack(
            uneven_vectors(lengths[slot], dim)
        )
    return keys


def make_candidates(rows, ratio, size, count):
    scores = torch.randn(len(rows), int(rows.positions.max()) + 1, device=DEVICE)
    return Candidates(reference.pick_blocks(scores, rows, ratio, size, count), size)


def make_scores(kind, rows, columns):
    scores = torch.randn(rows, columns, device=DEVICE)
    specials = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, -1.0, 1e-39], device=DEVICE)
    ramp = torch.linspace(-3, 3, columns, device=DEVICE)
    kinds = {
        "normal": lambda: scores,
        "negative": lambda: -scores.abs(),
        "ties": scores.round,
        "rising": lambda: ramp + scores / 100,
        "specials": lambda: specials[torch.randint(len(specials), scores.shape, device=DEVICE)],
        "few finite": lambda: scores.where(scores > 3.5, -torch.inf),
        "nan": lambda: scores * torch.nan,
    }
    return kinds[kind]().bfloat16()


SCORE_KINDS = ("normal", "negative", "ties", "rising", "specials", "few finite", "nan")


@dataclass(frozen=True)
class Shape:
    heads: int = 32
    dim: int = 128
    per_page: int = 64
    ratio: int = 1


class Checks:
    """What each implementation, `kernels`, must pass at the published shapes."""

    kernels = portable

    def setUp(self):
        torch.manual_seed(0)

    def check_scores(self, sequences, shape=Shape(), columns=None, blocks=None, part=slice(None)):
        rows, keys = make_rows(sequences)[part], make_keys(sequences, shape.dim, shape.per_page, shape.ratio)
        queries = Q4I.round(uneven_vectors(len(rows), shape.heads, shape.dim))
        weights = torch.randn(len(rows), shape.heads + 3, device=DEVICE).bfloat16()[:, 3:]
        candidates = blocks and make_candidates(rows, shape.ratio, *blocks)
        columns = blocks[0] * blocks[1] if blocks else columns or int(keys.visible(rows).max())
        rest = (rows, keys, columns, candidates)
        seen = seen_columns(columns, keys.visible(rows), candidates)
        actual = self.kernels.index_scores(queries, weights, *rest)
        self.assertEqual((actual.shape, actual.dtype), (seen.shape, torch.bfloat16))
        rounded = reference.index_scores(queries, weights, *rest)[seen]
        exact = reference.index_scores(queries.float(), weights.float(), *rest)[seen]
        assert_as_exact_as_reference(actual[seen], rounded, exact)
        torch.testing.assert_close(actual[seen].float(), exact, rtol=2**-7, atol=0.03 * exact.std().item())

    def check_entries(self, sequences, columns, count, ratio=1, blocks=None, kinds=SCORE_KINDS):
        rows = make_rows(sequences)
        candidates = blocks and make_candidates(rows, ratio, *blocks)
        seen = seen_columns(columns, (rows.positions + 1) // ratio, candidates)
        for kind in kinds:
            with self.subTest(kind=kind, columns=columns):
                args = (make_scores(kind, len(rows), columns).where(seen, torch.inf), rows, ratio, count, candidates)
                torch.testing.assert_close(self.kernels.pick_entries(*args), reference.pick_entries(*args))

    def check_blocks(self, sequences, columns, size, count, ratio=1, kinds=SCORE_KINDS):
        rows = make_rows(sequences)
        seen = seen_columns(columns, (rows.positions + 1) // ratio, None)
        for kind in kinds:
            with self.subTest(kind=kind, columns=columns):
                args = (make_scores(kind, len(rows), columns).where(seen, torch.nan), rows, ratio, size, count)
                torch.testing.assert_close(self.kernels.pick_blocks(*args), reference.pick_blocks(*args))

    def check_rows_alone(self, sequences, shape, top_k, size, count):
        """Scores, and picks by every route, are the same in a mixed step and for a row alone on pages of one entry."""
        kernels, rows, keys = self.kernels, make_rows(sequences), make_keys(sequences, shape.dim, *astuple(shape)[2:])
        queries = Q4I.round(uneven_vectors(len(rows), shape.heads, shape.dim))
        weights, visible = torch.randn(len(rows), shape.heads, device=DEVICE).bfloat16(), keys.visible(rows)

        def run(part, rows, keys, columns):
            scores = kernels.index_scores(queries[part], weights[part], rows, keys, columns, None)
            picks = kernels.pick_entries(scores, rows, keys.ratio, top_k, None)
            candidates = Candidates(kernels.pick_blocks(scores, rows, keys.ratio, size, count), size)
            later = kernels.index_scores(queries[part], weights[part], rows, keys, size * count, candidates)
            seen = seen_columns(size * count, keys.visible(rows), candidates)
            self.assertTrue(later[seen].equal(scores.gather(1, candidates.entries().clamp(0, columns - 1))[seen]))
            return scores, picks, candidates.blocks, kernels.pick_entries(later, rows, keys.ratio, top_k, candidates)

        scores, *together = run(slice(None), rows, keys, 3 * int(visible.max()))
        every = torch.arange(top_k, device=DEVICE)
        self.assertTrue(together[0][visible <= top_k].equal(every.where(every < visible[visible <= top_k, None], -1)))
        self.assertTrue(together[2][visible <= size * count].equal(together[0][visible <= size * count]))
        for row in range(len(rows) - 1, -1, -(len(rows) // 60 + 1)):
            alone = Rows.build(positions=rows.positions[row : row + 1], slots=rows.slots.new_zeros(1))
            pool, seen = keys.pool[keys.page_table[rows.slots[row]]].flatten(0, 1)[:, None], int(visible[row])
            own_keys = Paged(pool, torch.arange(len(pool), dtype=torch.int32, device=DEVICE)[None], keys.ratio)
            own_scores, *own = run(slice(row, row + 1), alone, own_keys, max(seen, 1))
            self.assertTrue(own_scores[0, :seen].equal(scores[row, :seen]), row)
            self.assertTrue(all(a[0].equal(b[row]) for a, b in zip(own, together, strict=True)), row)
        # The fewer the rows, the more blocks share the picking of each.
        for rows_here in (2, 16, 17, 33, 34, 66, 67) * (len(rows) > 67):
            _, *own = run(slice(rows_here), rows[:rows_here], keys, int(visible.max()))
            self.assertTrue(all(a.equal(b[:rows_here]) for a, b in zip(own, together, strict=True)), rows_here)

    @on_gpu
    def test_a_row_gets_the_same_bits_alone(self):
        streams = [(70_000 - 997 * i, 1 + i % 6) for i in range(40)]
        self.check_rows_alone([*streams, (0, 600), (16_300, 150), (0, 1)], Shape(), 512, 8, 2048)
        self.check_rows_alone([*streams, (1000, 60), (32_700, 150)], Shape(per_page=32, ratio=2), 512, 8, 2048)

    @on_gpu
    def test_scores_in_decode(self):
        self.check_scores([(4095, 1)], columns=1 << 20)
        self.check_scores(
            [(0, 1), (1, 1), (150_000, 1), (0, 1), (254, 1), (255, 1), (258, 1)], Shape(per_page=32, ratio=2)
        )
        self.check_scores([(37 * i, 1) for i in range(150)], Shape(per_page=8))

    @on_gpu
    def test_scores_in_prefill(self):
        self.check_scores([(0, 1500)])
        self.check_scores([(70_001, 50)], Shape(per_page=32, ratio=2))
        self.check_scores([(300, 6), (0, 2), (900, 1), (77, 17), (5000, 333), (0, 1), (123, 35)], part=slice(3, -5))

    @on_gpu
    def test_scores_of_candidates(self):
        self.check_scores([(0, 1), (5000, 2), (16_380, 9), (100_000, 3)], blocks=(8, 2048))
        self.check_scores([(0, 300)], Shape(per_page=32, ratio=2), blocks=(8, 5))

    @on_gpu
    def test_scores_of_extreme_values(self):
        """Equal components give the largest dots and sums that vectors of a given scale can."""
        sequences = [(40, 1), (40, 5)]
        rows, keys = make_rows(sequences), make_keys(sequences, 128, 64, 1)
        ones = torch.ones(6, 32, 128, dtype=torch.bfloat16, device=DEVICE)
        for query, key, weight in [
            (6, 6, 1.99),
            (6 * 2**40, 6 * 2**30, -3),
            (2**-30, 2**-40, 1e-3),
            (0, 1, 1),
            (1, 0, 1),
            (1, 1, 0),
        ]:
            keys.pool[:] = Q4I.pack(ones[0, 0] * key)
            args = (ones * query, ones[..., 0] * weight, rows, keys, 45, None)
            actual, expected = self.kernels.index_scores(*args), reference.index_scores(*args)
            torch.testing.assert_close(actual[:, :41], expected[:, :41], rtol=2**-7, atol=0)

    @on_gpu
    def test_entries(self):
        self.check_entries([(0, 2), (510, 4), (4094, 3), (8190, 3), (16_383, 2), (65_530, 8)], 65_544, 512)
        self.check_entries([(300, 1), (131_072, 1), (300_003, 1), ((1 << 20) - 2, 2)], 1 << 20, 512)
        self.check_entries([(8191, 2), (20_000, 1), (57_343, 2), (65_534, 3)], 1 << 20, 512)
        self.check_entries([(65_536, 1), (524_287, 2), ((1 << 21) - 1, 1)], 1 << 21, 1024, kinds=["normal", "ties"])
        self.check_entries([(4000, 20), (16_370, 20), (32_760, 20)], 40_000, 1024)
        self.check_entries([(0, 3000)], 1504, 512, ratio=2, kinds=["normal"])
        self.check_entries([(40_000, 300)], 40_304, 100, kinds=["ties"])

    @on_gpu
    def test_entries_among_candidates(self):
        self.check_entries([(0, 1), (511, 2), (16_380, 14), (100_000, 3)], 16_384, 512, blocks=(8, 2048))
        self.check_entries([(0, 300)], 40, 16, ratio=2, blocks=(8, 5))

    @on_gpu
    def test_blocks(self):
        self.check_blocks([(0, 1), (16_382, 12), (65_535, 2), (300_003, 1), ((1 << 20) - 1, 1)], 1 << 20, 8, 2048)
        self.check_blocks([(16_384, 1), (70_001, 1), (524_287, 2), ((1 << 20) - 9, 2)], 1 << 20, 8, 2048)
        self.check_blocks([(0, 600)], 304, 8, 5, ratio=2)

    @on_gpu
    def test_a_graph_follows_the_rows_that_it_is_replayed_on(self):
        sequences = [(30_000, 1), (20_000, 3), (0, 1)]
        wanted, keys = make_rows(sequences), make_keys(sequences, 128, 64, 1)
        rows = make_rows([(0, 1)] * 3 + [(1, 2)])
        rows.slots.zero_()
        queries, weights = Q4I.round(uneven_vectors(5, 32, 128)), torch.randn(5, 32, device=DEVICE).bfloat16()
        queries[4], weights[4] = torch.nan, torch.nan

        def run():
            scores = self.kernels.index_scores(queries, weights, rows, keys, 1 << 20, None)
            candidates = Candidates(self.kernels.pick_blocks(scores, rows, 1, 8, 2048), 8)
            later = self.kernels.index_scores(queries, weights, rows, keys, 16_384, candidates)
            return scores, self.kernels.pick_entries(later, rows, 1, 512, candidates)

        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            scores, picks = run()
        rows.table.copy_(wanted.table)
        graph.replay()
        self.assertEqual(picks[4].tolist(), [0] + [-1] * 511)
        # A row's scores have the same bits in any company, so the candidates' are among the first ones.
        candidates = Candidates(reference.pick_blocks(scores, rows, 1, 8, 2048), 8)
        later = scores.gather(1, candidates.entries().clamp_min(0))
        torch.testing.assert_close(picks, reference.pick_entries(later, rows, 1, 512, candidates))
        torch.testing.assert_close(picks, run()[1])


class PortableTest(Checks, unittest.TestCase):
    def test_queries(self):
        shapes = [(8, 64, 32), (6, 96, 16)] + [(32, 128, 64)] * (ON_GPU)
        for heads, dim, turned in shapes:
            rows = make_rows([(0, 2), (40, 500 if ON_GPU else 2)])[1:]
            angles = torch.rand(600, turned // 2, device=DEVICE) * 7
            rope = torch.stack([angles.cos(), angles.sin()], -1)
            q = uneven_vectors(len(rows), heads + 1, dim)[:, 1:]
            differing = portable.index_queries(q, rope, rows) != reference.index_queries(q, rope, rows)
            self.assertFalse(differing[..., : (dim - turned) // 32 * 32].any())
            self.assertLess(differing.float().mean().item(), 1e-4)

    def test_scores_of_small_shapes(self):
        self.check_scores([(0, 2), (150, 2)], Shape(heads=8, dim=64, per_page=1, ratio=2), columns=80)
        self.check_scores([(3, 1), (70, 3)], Shape(heads=6, dim=96, per_page=6), blocks=(3, 5))

    def test_a_row_of_small_shapes_gets_the_same_bits_alone(self):
        self.check_rows_alone([(3, 1), (23, 2), (90, 1)], Shape(heads=8, dim=64, per_page=4), 8, 4, 6)

    def test_picks_of_small_shapes(self):
        self.check_entries([(0, 1), (32, 2), (2300, 1)], 1151, 16, ratio=2)
        self.check_entries([(5, 1), (60, 2)], 27, 16, blocks=(3, 9), kinds=["normal", "ties"])
        self.check_blocks([(0, 1), (54, 2), (201, 1)], 101, 3, 9, ratio=2)


@unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
class HopperTest(Checks, unittest.TestCase):
    kernels = hopper

    def test_pages_smaller_than_a_block(self):
        self.check_scores([(100, 5), (700, 1)], Shape(per_page=2))
        self.check_scores([(100, 5), (700, 1)], Shape(per_page=4), blocks=(8, 20))

    def test_64_heads(self):
        shape, streams = Shape(heads=64, per_page=32, ratio=4), [(70_000 - 997 * i, 1 + i % 6) for i in range(40)]
        self.check_scores([(4095, 1)], shape, columns=1 << 18)
        self.check_scores([*streams[:7], (0, 2), (77, 17), (5000, 333), (0, 1), (123, 35)], shape, part=slice(1, -5))
        self.check_scores([(100, 13), (700, 1)], Shape(heads=64, per_page=4, ratio=4))
        self.check_rows_alone([*streams, (0, 600), (16_300, 150)], shape, 1024, 8, 2048)

    def test_strides_that_it_leaves_to_triton(self):
        self.check_entries([(1000, 3)], 1003, 512, kinds=["normal"])


if __name__ == "__main__":
    unittest.main()
