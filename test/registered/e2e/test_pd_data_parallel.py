"""Data-parallel attention on either half of a pair, with drafts, behind the real router with --dp-aware."""

import unittest

from testkit import split_cases
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import PROMPT_LOGPROBS, ROUTING, assert_exact, check_alone, fresh_salt, request_for
from testkit.split_cases import GOLDENS

register_cpu_ci(est_time=30, suite="base-b-test-cpu")

TWO_GROUPS = ("--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2)
SLOW = [name for name in dir(split_cases.SplitCase) if name.startswith("test_every")]


@nightly_on_cpu(*SLOW)
class TestTwoGroupsOnBothHalves(split_cases.SplitCase):
    PREFILL, DECODE, ROUTER = TWO_GROUPS, (*TWO_GROUPS, *split_cases.SplitCase.DECODE), ("--dp-aware",)
    HITS_ARE_CERTAIN = False  # the router takes the groups in turn

    def test_the_router_reaches_every_group(self):
        salt = fresh_salt()
        infos = [check_alone(self.router, GOLDENS["len33"], **PROMPT_LOGPROBS, **ROUTING, **salt) for _ in range(4)]
        self.assertTrue(all(info["spec_verify_ct"] for info in infos))
        for group in (0, 1):
            self.assertEqual(self.ask(GOLDENS["len33"], group, group, **salt)["cached_tokens"], 32)

    def test_uneven_and_idle_groups(self):
        """One group drafts, while the other imports, drafts for fewer or is idle."""
        cases = [("len301", 1, 0), ("len17", 0, 0), ("len2", 0, 0), ("len33", 1, 1)]
        asked = [
            self.pool.submit(self.ask, GOLDENS[name], *groups, **ROUTING, **fresh_salt()) for name, *groups in cases
        ]
        for each in asked:
            each.result()

    def ask(self, golden, prefill_group, decode_group, **fields):
        request = request_for(golden, routed_dp_rank=prefill_group, **fields)
        _, response = self.pair.both("/generate", request, decode_only={"routed_dp_rank": decode_group})
        assert_exact(response.json(), request, golden)
        return response.json()["meta_info"]


@nightly_on_cpu()
class TestGroupsOfTwoTowardsOneRank(split_cases.SplitCase):
    PREFILL = ("--tp-size", 4, "--attn-dp-size", 2)

    def assert_hit(self, info, tokens):
        """Groups are chosen by blocks of 64 tokens, so a shorter prompt may go to the one without its prefix."""
        self.assertIn(info["cached_tokens"], [tokens] if tokens >= 64 else [0, tokens])


@nightly_on_cpu()
class TestOneGroupTowardsGroupsOfTwo(split_cases.SplitCase):
    DECODE = ("--tp-size", 4, "--attn-dp-size", 2, "--ep-size", 2, *split_cases.SplitCase.DECODE)


@nightly_on_cpu()
class TestTheRouterChoosesAmongUnlikeGroups(split_cases.SplitCase):
    PREFILL, DECODE, ROUTER = (), (*TWO_GROUPS, *split_cases.SplitCase.DECODE), ("--dp-aware",)


if __name__ == "__main__":
    unittest.main()
