"""LongCat on the kernels: op by op, under graphs, in every placement, and against transformers."""

import random
import tempfile
import unittest

import numpy as np
import torch

from sgl_kernel_ext.shadow import Shadow
from testkit.in_process import InProcess
from testkit.plain_ngrams import LITE
from testkit.registry import register_cuda_ci
from testkit.tables import CONFIGS
from testkit.tiny_longcat import goldens_of, prompt, write_config, write_longcat
from testkit.transformers_oracle import check_batch, golden_along

register_cuda_ci(est_time=80, stage="base-b", runner_config="1-gpu-small")

# One layer at the published widths, with the published router but fewer experts that have weights.
SLICE = LITE | {"num_layers": 1, "n_routed_experts": 48, "zero_expert_num": 336, "vocab_size": 8192}
SLICE |= {"ngram_vocab_size_ratio": 7}
OPS = {"ngram_hash", "rotate_and_store", "paged_attend", "softmax_route", "sort_routes", "plain_experts"}


def start(folder, **flags):
    server = InProcess(folder, **{"page_size": 16} | flags)
    server.poison_free_memory()
    return server


def bucketed_replies(folder, **flags):
    """Every step fills a graph's bucket or is too long for one: padding can change which kernel serves a product."""
    server = start(folder, kernels="builtin", **flags)
    replies = [server.generate(prompt(length, ends=[5, length - 2]), 6, prompt_start=0) for length in (64, 900)]
    replies += [server.submit(prompt(32, ends=[index]), 10, prompt_start=0) for index in range(4)]
    server.drain()
    return replies


def check_shadow(case, folder, **flags):
    shadow, draw = Shadow(), random.Random(0)
    server = start(folder, wrap_ops=shadow, disable_cuda_graph=True, chunked_prefill_size=700, **flags)
    for length in (1, 33, 1000):
        server.submit(draw.choices(range(server.config.vocab_size), k=length), 3, temperature=1.0)
    server.drain()
    case.assertEqual(shadow.failures(), [])
    case.assertLessEqual(OPS, {op for op, _ in shadow.comparisons})


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestPublishedWidths(unittest.TestCase):
    def setUp(self):
        self.folder = self.enterContext(tempfile.TemporaryDirectory())
        write_config(self.folder, SLICE)

    def test_a_shadow_run(self):
        check_shadow(self, self.folder, load_format="dummy")

    def test_graphs_equal_eager(self):
        self.assertEqual(
            *(bucketed_replies(self.folder, load_format="dummy", disable_cuda_graph=eager) for eager in (False, True))
        )


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestTiny(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        cls.model = write_longcat(cls.folder)

    def test_a_shadow_run(self):
        check_shadow(self, self.folder)

    def test_graphs_equal_eager_in_every_placement(self):
        expected = bucketed_replies(self.folder, disable_cuda_graph=True)
        for placement, config in CONFIGS.items():
            with self.subTest(placement), self.assertLogs("sgl_engram") as logs:
                self.assertEqual(bucketed_replies(self.folder, engram_config=config), expected)
                self.assertRegex("\n".join(logs.output), f"(?s)placement {placement}:.*Capturing graphs")
                self.assertNotIn("As a fallback", "\n".join(logs.output))

    def test_float32_is_exact(self):
        check_batch(start(self.folder, dtype="float32", chunked_prefill_size=25), goldens_of(self.model, 4))

    def test_padded_graphs_stay_near_transformers_and_never_wait(self):
        server = start(self.folder, chunked_prefill_size=100)
        prompts = [prompt(length, ends=[2, 20]) for length in (3, 21, 50, 77, 230)]
        replies = [server.submit(ids, 16, prompt_start=0) for ids in prompts]
        torch.cuda.set_sync_debug_mode("error")
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        server.drain()
        goldens = [golden_along(self.model, ids, reply.tokens) for ids, reply in zip(prompts, replies, strict=True)]
        for ours, theirs in [("prompt_logprobs", "next_logprobs"), ("logprobs", "greedy_logprobs")]:
            pairs = zip(replies, goldens, strict=True)
            errors = np.concatenate([np.subtract(getattr(a, ours), getattr(b, theirs)) for a, b in pairs])
            self.assertLess(np.abs(errors).mean(), 0.05, ours)


if __name__ == "__main__":
    unittest.main()
