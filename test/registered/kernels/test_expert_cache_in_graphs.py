"""At the published widths and under CUDA graphs, cached experts give the bits of resident ones."""

import gc
import random
import tempfile
import unittest
from pathlib import Path

import torch

from benchmark.slice_config import SERVED, write_config
from sgl_kernel_ext.shadow import Shadow
from testkit.cached_experts import counts_of, from_disk, from_host
from testkit.drafts import DRAFTS
from testkit.in_process import InProcess
from testkit.real_widths import write_real_files
from testkit.registry import register_cuda_ci

register_cuda_ci(est_time=120, stage="base-b", runner_config="1-gpu-small")

EXPERTS = 12
FLAGS = {"language_only": True, "chunked_prefill_size": 256, "context_length": 4096}


def replies(folder, config, **flags):
    """A prompt that runs layer by layer, two that share a step, and batches of every size."""
    gc.collect()
    server, draw = InProcess(folder, expert_config=config, **FLAGS | flags), random.Random(0)
    prompts = [draw.choices(range(server.config.vocab_size), k=length) for length in (700, 70, 3)]
    answers = [server.submit(prompts[0], 6)]
    server.step()
    answers += [server.submit(prompt, tokens) for prompt, tokens in zip(prompts[1:], (8, 16), strict=True)]
    server.drain()
    assert config is None or counts_of(server).misses
    return [(answer.tokens, answer.logprobs) for answer in answers]


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestRealWidths(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        write_real_files(cls.folder, EXPERTS, **DRAFTS)

    def check(self, **flags):
        expected = replies(self.folder, None, **DRAFTS, **flags)
        for config in (from_host(EXPERTS), from_disk(EXPERTS, 0), from_disk(2 * EXPERTS + 3, 20)):
            with self.subTest(config):
                self.assertEqual(replies(self.folder, config, **DRAFTS, **flags), expected)

    def test_the_default_kernels(self):
        self.check()

    def test_the_portable_kernels(self):
        self.check(kernels="portable")

    def test_in_a_shadow_run(self):
        shadow = Shadow()
        for config in (from_disk(2 * EXPERTS, 20), from_host(2 * EXPERTS)):
            replies(self.folder, config, wrap_ops=shadow, disable_cuda_graph=True)
        self.assertEqual(shadow.failures(), [])
        self.assertLess({"admit_experts", "copy_experts", "store_experts"}, {op for op, _ in shadow.comparisons})


@unittest.skipUnless(torch.cuda.is_available() and torch.cuda.mem_get_info()[1] > 64 << 30, "needs a large GPU")
class TestFlashSlice(unittest.TestCase):
    def test_a_fifth_of_the_experts(self):
        folder = write_config(Path(self.enterContext(tempfile.TemporaryDirectory())))
        self.assertEqual(replies(folder, from_host(40 * 48 // 5), **SERVED), replies(folder, None, **SERVED))


if __name__ == "__main__":
    unittest.main()
