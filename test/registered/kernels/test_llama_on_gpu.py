"""Tiny Llamas on the GPU's kernels: beside the reference ops, in graphs, and against transformers."""

import json
import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch

from sgl_kernel_ext.shadow import Shadow
from testkit.in_process import InProcess
from testkit.pair import Half, hand_off, request_for
from testkit.registry import register_cuda_ci
from testkit.tiny_llama import CONFIG, prompt, write_llama
from testkit.transformers_oracle import check_batch, golden_along, golden_from

register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

SHAPES = {"hidden_size": 288, "head_dim": 64, "num_attention_heads": 9, "num_key_value_heads": 3}  # SmolLM2's heads
WIDTHS_OF_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def crowd(server, new_tokens=24):
    """Prompts that fit a prefill graph and one that does not, and then the same again from the cache."""
    pairs = []
    for scored in (0, None):
        pairs += [(ids, server.submit(ids, new_tokens, prompt_start=scored)) for ids in map(prompt, (1, 37, 150, 700))]
        server.drain()
    return pairs


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestShadowRuns(unittest.TestCase):
    def check(self, sizes, **flags):
        shadow = Shadow()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(CONFIG | sizes | {"num_hidden_layers": 2}))
            server = InProcess(folder, shadow, load_format="dummy", disable_cuda_graph=True, **flags)
        server.poison_free_memory()
        crowd(server, 3)
        self.assertEqual(shadow.failures(), [])
        self.assertLessEqual({"rotate_and_store", "paged_attend", "add_rms_norm"}, {op for op, _ in shadow.comparisons})

    def test_tiny(self):
        self.check(SHAPES, chunked_prefill_size=257, page_size=16)

    def test_real_widths(self):
        self.check(WIDTHS_OF_8B)


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestLlamaOnGpu(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        cls.model = write_llama(cls.folder, torch.bfloat16, tie_word_embeddings=True, attention_bias=True, **SHAPES)

    def start(self, **flags):
        server = InProcess(self.folder, **{"page_size": 16} | flags)
        server.poison_free_memory()
        return server

    def errors(self, pairs):
        """Of the replies' logprobs, from transformers' along the same tokens."""
        errors = []
        for ids, reply in pairs:
            golden = golden_along(self.model, ids, reply.tokens)
            errors.extend(np.subtract(reply.logprobs, golden.greedy_logprobs))
            errors.extend(np.subtract(reply.prompt_logprobs, golden.next_logprobs[: len(reply.prompt_logprobs)]))
        return np.abs(errors)

    def test_kernels_in_graphs_are_as_near_to_transformers_as_the_references(self):
        rounding = self.errors(crowd(self.start(kernels="reference")))
        pairs = crowd(self.start(max_total_tokens=976))
        errors = self.errors(pairs)
        print(f"mean error {errors.mean():.4f}, and {rounding.mean():.4f} with the references")
        self.assertLess(errors.mean(), 1.25 * rounding.mean())
        self.assertLess(errors.max(), 3 * rounding.max())
        self.assertGreater(sum(reply.cached_tokens for _, reply in pairs), 0)

    def test_graphs_equal_eager(self):
        """Padding can change which kernel serves a product, and with it the rounding. These are whole buckets."""
        replies = []
        for eager in (False, True):
            server = self.start(kernels="portable", disable_cuda_graph=eager, decoder_replay="off")
            self.assertEqual(server.runner.graph_pool is None, eager)
            replies.append([server.generate(prompt(192)[:length], 20) for length in (128, 192)])
        self.assertEqual(*replies)
        self.assertEqual(replies[0][1].cached_tokens, 128)

    def test_a_hand_off_equals_one_server(self):
        flags = {"model": self.folder, "dtype": "bfloat16", "page_size": 16}
        prefill, decode = Half("prefill", **flags), Half("decode", **flags)
        (reply,), alone = hand_off(prefill, decode, request_for(prefill, prompt(90), 12)), self.start()
        self.assertEqual(reply.logprobs, alone.generate(prompt(90), 12).logprobs)

    def test_float32_is_exact(self):
        check_batch(self.start(dtype="float32"), [golden_from(self.model, prompt(n), 4) for n in (3, 150)])

    def test_no_step_waits_for_the_gpu(self):
        server = self.start()
        crowd(server)  # which compiles what the long prompt needs
        torch.cuda.set_sync_debug_mode("error")
        try:
            replies = [server.submit(prompt(length, seed=1), 8) for length in (37, 700)]
            server.drain()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        self.assertEqual([len(reply.tokens) for reply in replies], [8, 8])


if __name__ == "__main__":
    unittest.main()
