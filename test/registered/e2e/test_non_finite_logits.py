"""One token's embedding is made NaN. Whoever meets that token fails, and nobody else is touched."""

import unittest

import torch

from sgl_engram.protocol.messages import Cancel
from testkit.fixtures import text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import DEVICE

register_cpu_ci(est_time=8, suite="base-b-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

GOLDEN = text_goldens()["len33"]
PROMPT, NEW_TOKENS = GOLDEN.input_ids, 4
BAD = next(token for token in range(100, 1000) if token not in PROMPT + GOLDEN.greedy_ids)
EXACT = DEVICE == "cpu"  # a GPU runs the kernels and graphs, and so rounds


class Cases:
    @classmethod
    def setUpClass(cls):
        sizes = {"page_size": 8, "chunked_prefill_size": 24, "max_running_requests": 2}
        cls.server = InProcess(device=DEVICE, dtype="float32" if EXACT else "auto", **sizes, **cls.flags)

    def setUp(self):
        self.row = self.server.runner.model._embed[BAD]
        self.sound = self.row.clone()
        self.addCleanup(self.mend)
        with torch.inference_mode():
            self.row.fill_(torch.nan)

    @torch.inference_mode()
    def mend(self):
        self.row.copy_(self.sound)

    def assert_right(self, reply):
        self.assertEqual((reply.finish.reason, len(reply.tokens)), ("length", NEW_TOKENS))
        if EXACT:
            self.assertEqual(reply.tokens, GOLDEN.greedy_ids[:NEW_TOKENS])

    def check(self, prompt, new_tokens, sound_tokens=(), **options):
        good, bad = self.server.submit(PROMPT, NEW_TOKENS), self.server.submit(prompt, new_tokens, **options)
        heir = self.server.submit(PROMPT, NEW_TOKENS)  # it takes the first slot to come free
        self.server.drain()
        self.assertEqual((bad.finish.reason, bad.finish.status, bad.tokens), ("error", 500, list(sound_tokens)))
        self.assertTrue(torch.tensor(bad.prompt_logprobs + bad.logprobs).isfinite().all())
        self.assert_right(good)
        self.assert_right(heir)
        self.mend()
        again = self.server.generate([*prompt, *sound_tokens, 7], 1)
        self.assertEqual((again.finish.reason, again.cached_tokens), ("length", 0))

    def test_in_a_prompt(self):
        # Packed KV records cannot hold a NaN, so in low precision an earlier token leaves the logits finite.
        self.check([1, *PROMPT[:28], BAD, *[9] * 3 * EXACT], 3)

    def test_in_a_prompt_that_is_only_scored(self):
        self.check([2, *PROMPT[:28], BAD, 9, 9, 9], 0, prompt_start=0)

    def test_in_a_reply(self):
        self.check([3, *PROMPT[:14]], 8, [BAD], logit_bias={BAD: 1000.0})

    def test_pages_that_were_cached_unseen_fail_one_request_at_most(self):
        prompt = [4, *PROMPT[:21], BAD, *PROMPT]
        self.server.submit(prompt, 1)
        for _ in range(2):
            self.server.step()
        self.server.scheduler.handle(Cancel([max(self.server.replies)]))
        self.server.drain()
        self.mend()
        first, second = (self.server.generate(prompt[:25], 1) for _ in range(2))
        self.assertEqual((first.cached_tokens, second.finish.reason), (24, "length"))


class TestPlain(Cases, unittest.TestCase):
    flags = {}


class TestSpeculative(Cases, unittest.TestCase):
    flags = {"speculative_algorithm": "dspark", "speculative_verify": "static"}


if __name__ == "__main__":
    unittest.main()
