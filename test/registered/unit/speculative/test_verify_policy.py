"""How many drafts are verified, against a simulated clock."""

import unittest
from types import SimpleNamespace

import torch

from sgl_engram.batch.schedule_batch import Drafted
from sgl_engram.speculative.policy import Costs, VerifyPolicy
from sgl_engram.speculative.ragged import allot_rows
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

STEP = {1: 65, 2: 75, 3: 84, 4: 92, 5: 99, 6: 105, 8: 125, 16: 160, 64: 190, 96: 215, 128: 240, 256: 400, 384: 560}
COSTS = Costs({1: 13, 64: 35}, STEP)


def speed_up(requests, right, confidence, steps=600, policy=None):
    """Over plain decoding, when each request's first `right` drafts are right."""
    policy, reqs = policy or VerifyPolicy(5, 64, COSTS), [SimpleNamespace(survival=None) for _ in range(requests)]
    tokens = clock = 0
    for _ in range(steps):
        each = policy.drafts(reqs) // requests
        clock += min(cost for rows, cost in STEP.items() if rows >= requests * (1 + each)) + COSTS.draft[requests] * (
            each > 0
        )
        tokens += 1 + min(each, right)
        if each:
            policy.observe(
                [(req, Drafted([confidence**n for n in range(1, 6)], each), min(each, right)) for req in reqs]
            )
    return tokens / clock * STEP[requests]


class TestVerifyPolicy(unittest.TestCase):
    def test_drafts_that_always_fail_cost_little_whatever_their_confidence(self):
        for requests in (1, 64):
            for confidence in (0.01, 0.5, 0.99):
                self.assertGreater(speed_up(requests, 0, confidence), 0.97)

    def test_good_drafts_are_used_even_if_they_lack_confidence(self):
        self.assertGreater(speed_up(1, 5, 0.95), 3.2)
        self.assertGreater(speed_up(1, 5, 0.3), 1.8)

    def test_drafting_resumes_when_drafts_improve(self):
        policy = VerifyPolicy(5, 64, COSTS)
        speed_up(1, 0, 0.9, policy=policy)
        self.assertGreater(speed_up(1, 5, 0.9, policy=policy), 2)

    def test_drafts_must_pay_for_the_experts_that_they_miss(self):
        def drafts(survival, each_row):
            costs = Costs(COSTS.draft, STEP, [each_row * rows for rows in range(385)])
            return VerifyPolicy(5, 64, costs).drafts([SimpleNamespace(survival=survival)])

        middling, sure = [0.7, 0.5, 0.35, 0.25, 0.2], [0.99, 0.98, 0.6, 0.3, 0.1]
        self.assertEqual([drafts(middling, each_row) for each_row in (0, 200)], [5, 0])
        self.assertEqual(drafts(sure, 200), 2)

    def test_the_misses_that_rows_really_bring_replace_those_expected(self):
        def drafts(expected, real, prompt):
            clock = SimpleNamespace(now=0)
            costs = Costs(COSTS.draft, STEP, [expected * rows for rows in range(385)])
            policy = VerifyPolicy(5, 64, costs, lambda: clock.now)
            for is_prefill, verified in [(False, 0), (True, 0), (False, 3)] * 5:
                clock.now += prompt if is_prefill else real * (1 + verified)
                result = SimpleNamespace(drafted=Drafted([], verified) if verified else None)
                policy.observe_copies([SimpleNamespace(is_prefill=is_prefill)], [result])
            return policy.drafts([SimpleNamespace(survival=[0.99, 0.98, 0.6, 0.3, 0.1])])

        self.assertEqual([drafts(200, real, prompt=10**6) for real in (0, 200, 5000)], [4, 2, 0])
        self.assertEqual(drafts(1, 200, prompt=0), 2)

    def test_a_large_batch_drafts_nothing(self):
        self.assertEqual(VerifyPolicy(5, 64, None).drafts([None] * 65), 0)

    def test_the_likeliest_drafts_are_chosen_within_each_limit(self):
        survival = torch.tensor([[0.9, 0.5, 0.5], [0.5, 0.1, 0.0], [1.0, 1.0, 1.0], [1.0, 1.0, 1.0]])
        most = torch.tensor([4, 4, 2, 0])
        shares = [allot_rows(survival, most, torch.tensor(drafts)).tolist() for drafts in (0, 2, 3, 4, 99)]
        self.assertEqual(shares, [[1, 1, 1, 0], [2, 1, 2, 0], [2, 2, 2, 0], [3, 2, 2, 0], [4, 4, 2, 0]])


if __name__ == "__main__":
    unittest.main()
