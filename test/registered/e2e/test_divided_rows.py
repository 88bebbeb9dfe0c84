"""The exact tier when ranks divide a stage's rows, eagerly and in stage graphs, while row plans drop some."""

import unittest

from testkit.dividing_scheduler import MOVED, SUMMED
from testkit.drafts import DRAFT_FLAGS
from testkit.fixtures import text_goldens
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import PROMPT_LOGPROBS, ROUTING, assert_exact, check_alone, greedy, request_for, serve, shortened
from testkit.server import scheduler_env
from testkit.slow_link_scheduler import LONG_STEP
from testkit.tiny_v4 import V4_GOLDENS, v4_checkpoint

register_cpu_ci(est_time=30, suite="base-b-test-cpu")

GOLDENS = {name: shortened(golden, 6) for name, golden in text_goldens().items()}


@nightly_on_cpu("test_two_groups_of_two_ranks", "test_beside_long_prompts_that_run_layer_by_layer", "test_v4")
class TestDividedRows(unittest.TestCase):
    def serve(self, *flags, **options):
        env = scheduler_env("dividing_scheduler")
        return serve("--device", "cpu", "--enable-return-routed-experts", *DRAFT_FLAGS, *flags, env=env, **options)

    def check(self, cases, *flags, **options):
        with self.serve(*flags, **options) as server:
            requests = [request_for(golden, **asks) for golden, asks in cases]
            replies = server.post_together("/generate", requests)
            for (golden, _), request, reply in zip(cases, requests, replies, strict=True):
                assert_exact(reply, request, golden)
            golden, asks = cases[0]
            self.assertGreater(check_alone(server, golden, **asks)["cached_tokens"], 0)
            self.assertIn(MOVED, server.log())

    def test_two_ranks(self):
        asks = {"len700": {}, "len301": ROUTING, "len33": PROMPT_LOGPROBS, "len3": {}}
        cases = [(GOLDENS[name], own) for name, own in asks.items()]
        self.check(cases, "--tp-size", 2, "--ep-size", 2, "--chunked-prefill-size", 333)

    def test_two_groups_of_two_ranks(self):
        asks = {"len700": (0, {}), "len301": (1, ROUTING), "len33": (0, PROMPT_LOGPROBS), "len3": (1, {})}
        cases = [(GOLDENS[name], {"routed_dp_rank": group, **own}) for name, (group, own) in asks.items()]
        self.check(cases, "--tp-size", 4, "--attn-dp-size", 2, "--ep-size", 2, "--chunked-prefill-size", 666)

    def test_beside_long_prompts_that_run_layer_by_layer(self):
        """Such a step is not divided. The shorter turn that follows it is."""
        flags = "--tp-size", 2, "--expert-config", '{"gpu_experts": 120}', "--chunked-prefill-size", 64
        golden = GOLDENS["len700"]
        with self.serve(*flags, slots=2) as server:
            server.post("/generate", greedy(golden.input_ids[:-50], 1))
            self.assertIn(LONG_STEP, server.log())
            self.assertGreater(check_alone(server, golden)["cached_tokens"], 0)
            self.assertIn(SUMMED, server.log().rpartition(LONG_STEP)[2])

    def test_v4(self):
        *others, longest = sorted(V4_GOLDENS.values(), key=lambda golden: len(golden.input_ids))
        cases = [(longest, {}), (others[-1], PROMPT_LOGPROBS), (others[0], {})]
        self.check(cases, "--tp-size", 2, "--chunked-prefill-size", 201, model=v4_checkpoint())


if __name__ == "__main__":
    unittest.main()
