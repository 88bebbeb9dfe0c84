"""Logprobs and routed experts stay aligned with their tokens across chunks, overlap, drafts, hits and retraction."""

import unittest
from unittest import mock

import numpy as np

from sgl_engram.protocol.messages import Continue, Control, FlushCache, Outputs, Pause
from sgl_engram.scheduler import cached_routing
from sgl_engram.scheduler.prefill_budget import MAX_SCORES
from testkit.drafts import DRAFTS
from testkit.fixtures import text_goldens
from testkit.hash_model import LAYERS, plain_reply, routed
from testkit.hash_server import HashServer, prompt
from testkit.in_process import InProcess, Replies
from testkit.registry import register_cpu_ci
from testkit.replies import shortened
from testkit.transformers_oracle import assert_follows

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

GOLDENS = [shortened(text_goldens()[name], 8) for name in ("len3", "len33")]


class TestRealModel(unittest.TestCase):
    def start(self, **flags):
        sizes = {"page_size": 8, "chunked_prefill_size": 7, "enable_return_routed_experts": True}
        self.server = InProcess(device="cpu", dtype="float32", **sizes | flags)

    def submit(self):
        """The long prompt's chunks share steps with the short one's decodes."""
        return [self.server.submit(g.input_ids, len(g.greedy_ids), prompt_start=0, routing_start=0) for g in GOLDENS]

    def check(self, replies):
        self.server.drain()
        for reply, golden in zip(replies, GOLDENS, strict=True):
            self.assertEqual(len(reply.prompt_logprobs), len(golden.input_ids) - 1)
            assert_follows(reply, golden)
            rows = reply.routing_rows(*np.shape(golden.routed_experts[0]))
            np.testing.assert_array_equal(np.sort(rows), golden.routed_experts)

    def command(self, *commands):
        for command in commands:
            self.server.scheduler.handle(Control(0, command))

    def test_chunks_without_overlap(self):
        self.start(disable_overlap_schedule=True)
        self.check(self.submit())

    def test_drafts_with_overlap(self):
        self.start(**DRAFTS)
        self.check(self.submit())
        self.assertGreater(self.server.scheduler.load().num_verifies, 0)

    def test_retraction_in_the_prompt_and_in_the_reply(self):
        self.start()
        replies = self.submit()
        for steps, flush in ((3, [FlushCache()]), (7, [])):
            for _ in range(steps):
                self.server.step()
            self.command(Pause("retract"), *flush, Continue())
        self.check(replies)
        self.assertEqual(replies[1].retractions, 2)


class TestSteps(unittest.TestCase):
    def test_wide_scores_of_prompts_are_spread_over_steps(self):
        server = HashServer()
        for first, start in enumerate([10, 0, 0]):
            server.submit(prompt(first, start + (3 if first == 1 else 9)), 0, prompt_start=start, top=MAX_SCORES // 4)
        server.drain()
        steps = [[(span.start, span.end) for span in batch.spans] for batch in server.runner.launched]
        self.assertEqual(steps, [[(0, 12), (0, 3)], [(12, 16)], [(16, 19), (0, 2)], [(2, 6)], [(6, 9)]])

    def test_cached_pages_gain_the_routing_of_their_duplicates(self):
        server = HashServer()
        for routing_start in (None, 0):  # the second generates pages that the first has cached without routing
            first_turn = server.submit(prompt(0, 8), 13, routing_start=routing_start)
            server.drain()
        second_turn = server.submit(prompt(0, 8) + first_turn.tokens, 1, routing_start=0)
        server.drain()
        self.assertEqual(second_turn.cached_tokens, 20)
        self.assertTrue(second_turn.routing.startswith(first_turn.routing))

    @mock.patch.object(cached_routing, "MAX_CACHED_ROWS", 10)
    def test_cached_routing_is_spread_over_steps_while_streams_go_on(self):
        server, ids = HashServer(), prompt(0, 61)
        server.submit(ids, 1, routing_start=0)
        server.drain()
        stream = server.submit(prompt(1, 2), 30)
        server.step()
        replies, most = [server.submit(ids, 2, routing_start=start) for start in (0, 7)], 0
        while not replies[1].finish:
            with mock.patch.object(Replies, "__call__", autospec=True, side_effect=Replies.__call__) as send:
                server.step()
            sent = [call.args[1] for call in send.call_args_list if isinstance(call.args[1], Outputs)]
            most = max(most, sum(len(output.routing) for message in sent for output in message.outputs))
        expected = list(map(routed, plain_reply(ids, 2, (), 0)[1]))
        self.assertEqual([reply.routing_rows(LAYERS, 1).tolist() for reply in replies], [expected, expected[7:]])
        self.assertEqual([reply.cached_tokens for reply in replies], [60, 60])
        self.assertLessEqual(most // (4 * LAYERS), 2 * 10 + 2)  # a step also collects the one before
        self.assertGreater(len(stream.tokens), 11)


if __name__ == "__main__":
    unittest.main()
