"""Our kernels for paged attention, against their references."""

import unittest
from unittest import mock

import testkit.kernels  # noqa: F401

import torch

from sgl_kernel_ext.portable import paged_attention
from sgl_kernel_ext.portable.paged_attention import paged_attend
from sgl_kernel_ext.portable.paged_store import rotate_and_store
from sgl_kernel_ext.rows import NEVER, Rows
from testkit.op_cases import ON_GPU, make_rows, replayed
from testkit.op_checks import check_paged_attend, check_rotate_and_store
from testkit.paged_cases import DECODES, LLAMA, LONGCAT, PREFILLS, SMOL, TOY, TOY_LATENT, attention_case
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=20, suite="base-a-test-cpu")
register_cuda_ci(est_time=80, stage="base-b", runner_config="1-gpu-small")

TOY_BATCHES = [[(0, 1), (150, 1), (63, 1)], [(0, 3), (60, 44), (7, 1)], [(150, 1), (9, 20), (30, 1), (0, 5)]]


class TestPagedKernels(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def test_rotate_and_store(self):
        for heads in (TOY, TOY_LATENT, *[SMOL, LLAMA, LONGCAT] * ON_GPU):
            for interleaved in (False, True):
                with self.subTest(heads=heads, interleaved=interleaved):
                    check_rotate_and_store(rotate_and_store, heads, interleaved)

    def test_toy_shapes(self):
        for heads, page_size in [(TOY, 8), (TOY_LATENT, 64)]:
            for spans in TOY_BATCHES:
                with self.subTest(heads=heads, spans=spans):
                    check_paged_attend(paged_attend, heads, spans, page_size)

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_the_decode_rows_of_a_mixed_step_are_split_as_they_are_alone(self):
        """Other splits would round otherwise."""
        for heads in (LLAMA, LONGCAT):
            with self.subTest(heads):
                q, rows, *rest, _ = attention_case(heads, [(0, 600), (4500, 1), (9000, 1)], 64)
                mixed = replayed(paged_attend, q, rows, *rest, False)
                self.assertTrue(torch.equal(mixed[:2], paged_attend(q[:2], rows[:2], *rest, True)))

    def test_whole_contexts_on_a_gpu_with_little_shared_memory(self):
        small = mock.patch.multiple(paged_attention, _roomy=lambda _: False, _MAX_SPLITS=1)
        for heads in (TOY, *[LONGCAT] * ON_GPU):
            with small, self.subTest(heads=heads):
                check_paged_attend(paged_attend, heads, TOY_BATCHES[1], 64, on_host=True)

    def test_nan_in_padding_and_in_a_neighbour_reaches_no_other_row(self):
        q, rows, paged, *rest = attention_case(TOY, [(70, 4), (2, 3)], 8)
        padding = make_rows([(1, 0, 1, NEVER)] * 2)
        q, rows = torch.cat([q, q[:2]]), Rows(torch.cat([rows.table, padding.table], 1))
        expected = paged_attend(q, rows, paged, *rest)[3:7]
        q[:3], q[7:], paged.pool[paged.page_table[1]] = torch.nan, torch.nan, torch.nan
        self.assertTrue(torch.equal(replayed(paged_attend, q, rows, paged, *rest)[3:7], expected))

    def check_published(self, heads):
        for spans in DECODES + PREFILLS:
            with self.subTest(spans=spans[:4]):
                check_paged_attend(paged_attend, heads, spans, 64)

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_smollm2(self):
        self.check_published(SMOL)

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_llama(self):
        self.check_published(LLAMA)

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_longcat(self):
        self.check_published(LONGCAT)


if __name__ == "__main__":
    unittest.main()
