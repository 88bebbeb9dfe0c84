"""In bfloat16, a prefill and a decode server that share one device meet the released tier's limits."""

import unittest

import numpy as np

from testkit.fixtures import text_goldens, tolerances
from testkit.fleet import Pair, half, start_together, wait_until_idle
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import (
    PROMPT_LOGPROBS,
    ROUTING,
    assert_greedy_paths,
    assert_prompt_scores,
    fresh_salt,
    request_for,
    routed_experts,
)

register_cpu_ci(est_time=40, suite="base-b-test-cpu", nightly=True)
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

GOLDENS = list(text_goldens("released").values())
LIMITS = tolerances("released")


class TestReleasedTierSplit(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        prefill = half("prefill", "--chunked-prefill-size", 256, "--page-size", 8, dtype="bfloat16")
        decode = half("decode", "--disable-prefill-cuda-graph", dtype="bfloat16")
        cls.pair = Pair(*start_together(cls.enterClassContext, prefill, decode))

    def tearDown(self):
        wait_until_idle(self.pair.prefill, self.pair.decode)

    def generate(self, **fields):
        replies = self.pair.post_together("/generate", [request_for(each, **fields) for each in GOLDENS])
        assert_greedy_paths(self, GOLDENS, replies)
        return replies

    def test_with_the_prompts_results(self):
        replies = self.generate(**PROMPT_LOGPROBS, **ROUTING, **fresh_salt())
        assert_prompt_scores(self, GOLDENS, replies)
        pairs = zip(GOLDENS, replies, strict=True)
        equal = [(routed_experts(r, g) == g.routed_experts)[: len(g.input_ids)] for g, r in pairs if g.group == "long"]
        self.assertGreaterEqual(np.concatenate(equal).all(-1).mean(), LIMITS["experts"])

    def test_with_rows_skipped_cold_and_cached(self):
        salt = fresh_salt()
        self.generate(**salt)
        self.assertEqual(max(reply["meta_info"]["cached_tokens"] for reply in self.generate(**salt)), 696)


if __name__ == "__main__":
    unittest.main()
