"""In float32 over HTTP, every golden prompt of DeepSeek-V4 gets transformers' answer in each way of serving it."""

import unittest

from testkit import fleet
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import PROMPT_LOGPROBS, check_alone, check_together, fresh_salt, serve
from testkit.tiny_v4 import V4_GOLDENS, v4_checkpoint

register_cpu_ci(est_time=80, suite="base-b-test-cpu")
register_cuda_ci(est_time=150, stage="base-b", runner_config="1-gpu-small")

GOLDENS = list(V4_GOLDENS.values())
DRAFTS = ("--speculative-algorithm", "DSPARK", "--speculative-verify", "static")


@nightly_on_cpu("test_each_prompt_alone")
class TestUnlimitedChunks(unittest.TestCase):
    FLAGS = ("--chunked-prefill-size", -1)

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve(*cls.FLAGS, model=v4_checkpoint(), tokens=8192))

    def test_each_prompt_alone(self):
        for golden in GOLDENS:
            with self.subTest(golden.name):
                check_alone(self.server, golden, **PROMPT_LOGPROBS, **fresh_salt())

    def test_all_prompts_at_once(self):
        check_together(self.server, GOLDENS, **PROMPT_LOGPROBS, **fresh_salt())

    def test_with_rows_skipped_and_then_after_hits(self):
        salt = fresh_salt()
        check_together(self.server, GOLDENS, **salt)
        hits = [info["cached_tokens"] for info in check_together(self.server, GOLDENS, **salt)]
        self.assertEqual(hits, [(len(golden.input_ids) - 1) // 128 * 128 for golden in GOLDENS])


@nightly_on_cpu()
class TestChunksOf7(TestUnlimitedChunks):
    FLAGS = ("--chunked-prefill-size", 7)


@nightly_on_cpu()
class TestChunksOf75(TestUnlimitedChunks):
    FLAGS = ("--chunked-prefill-size", 75, "--disable-overlap-schedule", "--max-stored-windows", 0)


@nightly_on_cpu()
class TestDrafts(TestUnlimitedChunks):
    FLAGS = DRAFTS

    def test_some_drafts_are_accepted_and_some_are_not(self):
        lengths = [info["spec_accept_length"] for info in check_together(self.server, GOLDENS)]
        self.assertTrue(min(lengths) < 2 < 4 < max(lengths), lengths)


@nightly_on_cpu("test_each_prompt_alone", "test_all_prompts_at_once")
class TestTwoRanksWithDraftsAndChunksOf75(TestUnlimitedChunks):
    FLAGS = ("--tp-size", 2, "--chunked-prefill-size", 75, *DRAFTS)


@nightly_on_cpu()
class TestTwoRanksWithWholeExpertsAndTheirOwnRequests(TestUnlimitedChunks):
    FLAGS = ("--tp-size", 2, "--ep-size", 2, "--attn-dp-size", 2, *DRAFTS)


class TestPair(unittest.TestCase):
    PREFILL, DECODE = ("--chunked-prefill-size", 75), ("--page-size", 256, *DRAFTS)

    def test_cold_and_after_hits(self):
        flags = {"prefill": self.PREFILL, "decode": self.DECODE}
        halves = (fleet.half(mode, *own, model=v4_checkpoint(), tokens=8192) for mode, own in flags.items())
        pair = fleet.Pair(*fleet.start_together(self.enterContext, *halves))
        for _ in range(2):
            check_together(pair, GOLDENS)
        fleet.wait_until_idle(pair.prefill, pair.decode)


@nightly_on_cpu()
class TestPairFromTwoRanks(TestPair):
    PREFILL, DECODE = ("--tp-size", 2), ()


if __name__ == "__main__":
    unittest.main()
