"""In float32 over HTTP, every golden prompt of DeepSeek-V4 gets transformers' answer in each way of serving it."""

import math
import unittest

from testkit import fleet
from testkit.drafts import DRAFT_FLAGS
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import (
    PROMPT_LOGPROBS,
    assert_exact,
    check_alone,
    check_together,
    fresh_salt,
    request_for,
    serve,
    shortened,
)
from testkit.server import scheduler_env
from testkit.tiny_v4 import V4_GOLDENS, v4_checkpoint

register_cpu_ci(est_time=80, suite="base-b-test-cpu")
register_cuda_ci(est_time=150, stage="base-b", runner_config="1-gpu-small")

GOLDENS = list(V4_GOLDENS.values())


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

    def test_a_hit_at_each_page_edge(self):
        """Only the last has a stored window."""
        golden, salt = shortened(V4_GOLDENS["len600"], 2), fresh_salt()
        check_alone(self.server, golden, **salt)
        for edge in (512, 384, 256, 128):
            self.assertEqual(check_alone(self.server, golden, logprob_start_len=edge, **salt)["cached_tokens"], edge)


@nightly_on_cpu()
class TestChunksOf7(TestUnlimitedChunks):
    FLAGS = ("--chunked-prefill-size", 7)


@nightly_on_cpu()
class TestChunksOf75(TestUnlimitedChunks):
    FLAGS = ("--chunked-prefill-size", 75, "--disable-overlap-schedule", "--max-stored-windows", 0)


@nightly_on_cpu()
class TestDrafts(TestUnlimitedChunks):
    FLAGS = DRAFT_FLAGS

    def test_some_drafts_are_accepted_and_some_are_not(self):
        lengths = [info["spec_accept_length"] for info in check_together(self.server, GOLDENS)]
        self.assertTrue(min(lengths) < 2 < 4 < max(lengths), lengths)


@nightly_on_cpu()
class TestScriptedDrafts(unittest.TestCase):
    def verify_counts(self, *flags):
        """Checks every reply. Returns how many verifies each took, by accept count and prompt."""
        env = scheduler_env("scripted_v4_scheduler")
        server, counts = self.enterContext(serve(*DRAFT_FLAGS, *flags, model=v4_checkpoint(), tokens=8192, env=env)), {}
        for accepted in range(6):
            requests = [request_for(golden) for golden in GOLDENS]
            for request in requests:
                request["sampling_params"]["sampling_seed"] = accepted
            for reply, request, golden in zip(server.post_together("/generate", requests), requests, GOLDENS):
                assert_exact(reply, request, golden)
                counts[accepted, golden.name] = reply["meta_info"]["spec_verify_ct"]
        return counts

    def test_every_accept_count(self):
        for (accepted, name), count in self.verify_counts("--disable-overlap-schedule").items():
            # The prefill gives the first token. The last needs no draft, so it may come from a plain step.
            blocks = {math.ceil((len(V4_GOLDENS[name].greedy_ids) - plain) / (1 + accepted)) for plain in (1, 2)}
            self.assertIn(count, blocks, (name, accepted))

    def test_every_accept_count_with_a_step_in_flight(self):
        """Its rows count against the length limit, so the last blocks shrink, and how many verify depends on timing."""
        self.verify_counts()


@nightly_on_cpu()
class TestCachedExpertsAndTheHostCache(TestUnlimitedChunks):
    EXPERTS = '{"placement": "disk", "gpu_experts": 12, "host_experts": 10}'
    FLAGS = ("--expert-config", EXPERTS, "--enable-hierarchical-cache", "--chunked-prefill-size", 75, *DRAFT_FLAGS)


@nightly_on_cpu("test_each_prompt_alone", "test_all_prompts_at_once")
class TestTwoRanksWithDraftsAndChunksOf75(TestUnlimitedChunks):
    FLAGS = ("--tp-size", 2, "--chunked-prefill-size", 75, *DRAFT_FLAGS)


@nightly_on_cpu()
class TestTwoRanksWithWholeExperts(TestUnlimitedChunks):
    FLAGS = ("--tp-size", 2, "--ep-size", 2, "--expert-config", '{"placement": "cpu", "gpu_experts": 4}')


@nightly_on_cpu()
class TestTwoRanksWithWholeExpertsAndTheirOwnRequests(TestUnlimitedChunks):
    FLAGS = ("--tp-size", 2, "--ep-size", 2, "--attn-dp-size", 2, *DRAFT_FLAGS)


@nightly_on_cpu()
class TestMoreRanksThanTheSharedExpertHasBlocks(TestUnlimitedChunks):
    FLAGS = ("--tp-size", 4, "--ep-size", 2, "--attn-dp-size", 2, *DRAFT_FLAGS)


class TestPair(unittest.TestCase):
    PREFILL, DECODE = ("--chunked-prefill-size", 75), ("--page-size", 256, *DRAFT_FLAGS)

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
