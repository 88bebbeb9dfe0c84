"""The kernels of families without quantised weights in a real forward, beside their references and under graphs."""

import tempfile
import unittest

import testkit.kernels  # noqa: F401

import numpy as np

from sgl_kernel_ext.libraries.loading import LIBRARIES
from sgl_kernel_ext.shadow import Shadow
from testkit.in_process import InProcess
from testkit.op_cases import ON_GPU
from testkit.registry import register_cuda_ci
from testkit.tiny_llama import prompt, write_llama
from testkit.tiny_longcat import write_longcat

register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

LLAMA_HEADS = {"hidden_size": 576, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
LLAMA_OPS = {"dense", "rms_norm", "add_rms_norm", "swiglu", "rotate_and_store", "paged_attend", "sample", "logprobs"}
LONGCAT_OPS = LLAMA_OPS | {"ngram_hash", "softmax_route", "sort_routes", "plain_experts", "zero_experts", "sum_experts"}


class FamilyChecks:
    def setUp(self):
        self.folder = self.enterContext(tempfile.TemporaryDirectory())
        self.write(self.folder)

    def serve(self, kernels, wrap_ops=None, **flags):
        server = InProcess(self.folder, wrap_ops, dtype="bfloat16", kernels=kernels, page_size=64, **flags)
        server.poison_free_memory()
        replies = [server.submit(prompt(length), 6) for length in (900, 127, 1)]
        server.drain()
        return server, [*replies, server.generate(prompt(900)[:800] + prompt(20), 6)]

    def check(self, kernels):
        if kernels in LIBRARIES and not LIBRARIES[kernels].installed:
            self.skipTest(f"needs {kernels}")
        shadow = Shadow()
        _, eager = self.serve(kernels, shadow, disable_cuda_graph=True, chunked_prefill_size=640)
        self.assertEqual((shadow.failures(), {op for op, _ in shadow.comparisons}), ([], self.ops))
        server, graphed = self.serve(kernels, chunked_prefill_size=640)
        for a, b in zip(eager, graphed, strict=True):
            # Rounding differs with the batch's padding, and may tip a near-tie; the paths part there.
            shared = next((i + 1 for i, (x, y) in enumerate(zip(a.tokens, b.tokens, strict=True)) if x != y), None)
            np.testing.assert_allclose(a.logprobs[:shared], b.logprobs[:shared], atol=0.15)
        return server.runner.ops.providers

    def test_our_kernels(self):
        self.assertEqual(self.check("builtin")["paged_attend"], "portable")


@unittest.skipUnless(ON_GPU, "needs a GPU")
class TestLlama(FamilyChecks, unittest.TestCase):
    ops, write = LLAMA_OPS, staticmethod(lambda folder: write_llama(folder, **LLAMA_HEADS))

    def test_the_fastest(self):
        expected = "flashinfer" if LIBRARIES["flashinfer"].installed else "portable"
        self.assertEqual(self.check("auto")["paged_attend"], expected)

    def test_flashinfer(self):
        self.assertEqual(self.check("flashinfer")["paged_attend"], "flashinfer")

    def test_sgl_kernel(self):
        self.assertEqual(self.check("sgl-kernel")["add_rms_norm"], "sgl-kernel")


@unittest.skipUnless(ON_GPU, "needs a GPU")
class TestLongcat(FamilyChecks, unittest.TestCase):
    ops, write = LONGCAT_OPS, staticmethod(write_longcat)

    def test_sgl_kernel(self):
        self.assertEqual(self.check("sgl-kernel")["sort_routes"], "sgl-kernel")


if __name__ == "__main__":
    unittest.main()
