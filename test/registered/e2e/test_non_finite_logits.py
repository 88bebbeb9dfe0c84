"""One token's embedding is made NaN. Whoever meets that token fails, and nobody else is touched."""

import unittest
from unittest import mock

import torch

from sgl_engram.protocol.messages import Cancel
from testkit.drafts import DRAFTS
from testkit.fixtures import text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import DEVICE

register_cpu_ci(est_time=8, suite="base-b-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

GOLDEN = text_goldens()["len33"]
PROMPT, NEW_TOKENS = GOLDEN.input_ids, 4
BAD = next(token for token in range(100, 1000) if token not in PROMPT + GOLDEN.greedy_ids)


class Cases:
    exact = DEVICE == "cpu"  # a GPU runs the kernels and graphs, and so rounds

    @classmethod
    def setUpClass(cls):
        sizes = {"page_size": 8, "chunked_prefill_size": 24, "max_running_requests": 2}
        cls.server = InProcess(device=DEVICE, dtype="float32" if cls.exact else "auto", **sizes, **cls.flags)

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
        if self.exact:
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
        self.check([1, *PROMPT[:28], BAD, 9, 9, 9], 3)

    def test_in_an_earlier_chunk(self):
        self.check([5, *PROMPT[:10], BAD, *PROMPT, *PROMPT], 3)

    def test_in_the_kv_alone(self):
        self.mend()
        if self.server.runner.graph_pool:
            self.skipTest("graphs would not call the patched op")
        for index, op in enumerate(["window_records", "store_compressed", "store_index_keys"]):
            with self.subTest(op):
                self.check_kv([10 + index, *PROMPT[:20]], op)

    def check_kv(self, prompt, name):
        ops = self.server.runner.ops
        op = getattr(ops, name)

        def poisoned(values, *rest, **options):
            values = values.clone()
            values[3:4, 0] = torch.inf
            return op(values, *rest, **options)

        with mock.patch.object(ops, name, poisoned):
            bad = self.server.generate(prompt, 2)
        again = self.server.generate(prompt, 2)
        self.assertEqual((bad.finish.status, bad.tokens), (500, []))
        self.assertEqual((again.finish.reason, again.cached_tokens), ("length", 0))

    def test_in_a_prompt_that_is_only_scored(self):
        self.check([2, *PROMPT[:28], BAD, 9, 9, 9], 0, prompt_start=0)

    def test_in_a_reply(self):
        self.check([3, *PROMPT[:14]], 8, [BAD], logit_bias={BAD: 1000.0})

    def test_a_request_that_is_cancelled_first_leaves_nothing_either(self):
        prompt = [4, *PROMPT[:21], BAD, *PROMPT]
        self.server.submit(prompt, 1)
        self.server.step()
        self.server.scheduler.handle(Cancel([max(self.server.replies)]))
        self.server.drain()
        self.mend()
        again = self.server.generate(prompt[:25], 1)
        self.assertEqual((again.finish.reason, again.cached_tokens), ("length", 0))


class TestPlain(Cases, unittest.TestCase):
    flags = {}


class TestPacked(Cases, unittest.TestCase):
    exact, flags = False, {"disable_cuda_graph": True}


class TestSpeculative(Cases, unittest.TestCase):
    flags = DRAFTS

    def test_a_rejected_draft_does_no_harm(self):
        speculator = self.server.runner.speculator
        draft = speculator.draft

        def guess_badly(*args):
            guesses, confidence = draft(*args)
            guesses[:, 0] = BAD
            return guesses, confidence

        with mock.patch.object(speculator, "draft", mock.Mock(side_effect=guess_badly, rows=draft.rows)):
            self.assert_right(self.server.generate(PROMPT, NEW_TOKENS))


if __name__ == "__main__":
    unittest.main()
