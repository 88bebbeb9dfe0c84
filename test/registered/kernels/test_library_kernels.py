"""Each library's kernels against the references, on a GPU that has the library."""

import unittest

import testkit.kernels  # noqa: F401

import torch

from sgl_kernel_ext.libraries.loading import LIBRARIES, with_library
from sgl_kernel_ext.ops import OP_NAMES, Ops
from sgl_kernel_ext.portable.paged_store import rotate_and_store
from sgl_kernel_ext.rows import Rows
from testkit import op_checks
from testkit.op_cases import ON_GPU, randn
from testkit.paged_cases import DECODES, LLAMA, PREFILLS, SMOL, attention_case
from testkit.registry import register_cuda_ci

register_cuda_ci(est_time=30, stage="base-b", runner_config="1-gpu-small")


def needs(library):
    return unittest.skipUnless(ON_GPU and LIBRARIES[library].installed, f"needs a GPU and {library}")


def forced(library, heads=LLAMA):
    """Nothing stands behind these ops, so a call that the library declines fails."""
    return with_library(library, dict.fromkeys(OP_NAMES), heads.shapes(64), torch.device("cuda"))


class RowwiseChecks:
    def setUp(self):
        torch.manual_seed(0)
        self.kernels = forced(self.library)

    def test_norms_and_activation(self):
        for op in ("rms_norm", "add_rms_norm", "swiglu"):
            for rows, width in [(1, 576), (67, 5120), (1031, 2304)]:
                with self.subTest(op=op, rows=rows, width=width):
                    getattr(op_checks, f"check_{op}")(self.kernels[op], rows, width)

    def test_rows_that_it_cannot_load_are_declined(self):
        x = randn(3, 65)[:, 1:]
        self.assertFalse(self.kernels["rms_norm"].kernel.supports(x, randn(64), 1e-5))


@needs("sgl-kernel")
class TestSglKernel(RowwiseChecks, unittest.TestCase):
    library = "sgl-kernel"

    def test_expert_sorting(self):
        for rows, top_k, experts in [(1, 2, 4), (9, 6, 48), (1, 12, 256), (700, 12, 256), (8192, 12, 256)]:
            with self.subTest(rows=rows, experts=experts):
                op_checks.check_sort_routes(self.kernels["sort_routes"], rows, top_k, experts)

    def test_token_masks(self):
        for count, rows, vocabulary in [(4, [1, 3], 2101), (2, [0, 1], 49_152), (9, [0, 8], 129_280)]:
            with self.subTest(vocabulary=vocabulary):
                op_checks.check_mask_tokens(self.kernels["mask_tokens"], count, rows, vocabulary)


@needs("flashinfer")
class TestFlashInfer(RowwiseChecks, unittest.TestCase):
    library = "flashinfer"

    def test_attention(self):
        for heads in (SMOL, LLAMA):
            attend = forced(self.library, heads)["paged_attend"]
            for spans in DECODES + PREFILLS:
                with self.subTest(heads=heads, spans=spans[:4]):
                    op_checks.check_paged_attend(attend, heads, spans, 64, on_host=spans in PREFILLS)

    def test_it_is_the_default_for_large_prefills_alone(self):
        fastest = self.kernels["paged_attend"].kernel.fastest
        cases = [attention_case(LLAMA, spans, 64, on_host=True) for spans in (DECODES[2], [(0, 640)], *PREFILLS)]
        self.assertEqual([fastest(*case) for case in cases], [False, False, False, True])

    def test_a_graph_follows_lengths_and_records_that_change_on_the_device(self):
        q, rows, paged, *rest = attention_case(LLAMA, [(900, 1), (300, 1)], 64)
        k, v = randn(2, 2, LLAMA.kv_heads, LLAMA.head_dim)
        rope = randn(1000, LLAMA.head_dim // 2, 2, dtype=torch.float32, scale=0.7)

        def step():
            return self.kernels["paged_attend"](rotate_and_store(q, k, v, rope, False, rows, paged), rows, paged, *rest)

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()
        for _ in range(3):
            rows.positions.add_(1)  # onto a record of NaN, which the graph must write before it reads it
            graph.replay()
            moved = Rows(rows.table)  # the references take rows never to change
            turned = Ops.rotate_and_store(q, k, v, rope, False, moved, paged)
            torch.testing.assert_close(result, Ops.paged_attend(turned, moved, paged, *rest), atol=0.02, rtol=0.02)

    def test_the_host_does_not_wait_for_the_gpu(self):
        for spans in (DECODES[1], PREFILLS[1]):
            q, rows, *rest = attention_case(LLAMA, spans, 64, on_host=True)
            for _ in range(2):  # the first call fills the allocators' caches
                torch.cuda.synchronize()
                torch.cuda._sleep(2 * 10**9)
                slept = torch.cuda.current_stream().record_event()
                self.kernels["paged_attend"](q, Rows(rows.table, rows.on_host), *rest)
            self.assertFalse(slept.query())


if __name__ == "__main__":
    unittest.main()
