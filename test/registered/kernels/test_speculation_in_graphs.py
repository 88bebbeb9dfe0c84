"""Drafting and verifying on the kernels and under graphs."""

import unittest
from unittest import mock

import torch

from sgl_engram.models.deepseek.dspark import DSpark
from testkit.drafts import DRAFTS
from testkit.fixtures import golden_tensors, text_goldens, tolerances
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=10, suite="base-a-test-cpu")
register_cuda_ci(est_time=40, stage="base-b", runner_config="1-gpu-small")

GOLDENS, TENSORS = text_goldens("released"), golden_tensors("released")


class TestDraftInLowPrecision(unittest.TestCase):
    def test_the_released_tier(self):
        """The golden's tokens are fed in, and a bias makes the golden's next one the anchor."""
        server, draft, errors = InProcess(**DRAFTS, disable_cuda_graph=True), DSpark.__call__, []
        for name in (name for name in GOLDENS if f"{name}.draft.logits" in TENSORS):
            golden = GOLDENS[name]
            for step, expected in zip(TENSORS[f"{name}.draft.logits_at"], TENSORS[f"{name}.draft.logits"], strict=True):
                seen = []

                def watched(dspark, anchors, rows, draw, seen=seen):
                    return draft(dspark, anchors, rows, lambda logits, i: seen.append(logits[0]) or draw(logits, i))

                with mock.patch.object(DSpark, "__call__", watched):
                    prompt = golden.input_ids + golden.greedy_ids[: step + 1]
                    server.generate(prompt, 3, logit_bias={golden.greedy_ids[step + 1]: 100.0})
                errors.append((seen[0].cpu() - expected[0]).abs().mean())
        self.assertLessEqual(torch.stack(errors).mean(), tolerances("released")["draft"])


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestSpeculationInGraphs(unittest.TestCase):
    def test_graphs_equal_eager(self):
        """One request verifies six rows, which is a whole bucket, so both run the same kernels."""
        replies = []
        for eager in (False, True):
            server = InProcess(**DRAFTS, disable_prefill_cuda_graph=True, disable_cuda_graph=eager)
            server.poison_free_memory()
            replies.append(server.generate(GOLDENS["len300"].input_ids, 60, temperature=0.5, presence_penalty=0.5))
        self.assertEqual(*replies)
        self.assertGreater(max(replies[0].steps), 3)

    def test_ragged_padded_batches_follow_the_goldens_without_waiting_for_the_gpu(self):
        server = InProcess(**DRAFTS, max_running_requests=16, enable_return_routed_experts=True)
        server.poison_free_memory()
        self.enterContext(mock.patch.object(server.scheduler._verify_policy, "drafts", lambda reqs: 2 * len(reqs)))
        replies = {name: server.submit(golden.input_ids, 32, routing_start=0) for name, golden in GOLDENS.items()}
        torch.cuda.set_sync_debug_mode("error")
        try:
            server.drain()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        agreed = 0
        for name, reply in replies.items():
            golden = GOLDENS[name]
            fork = [*(a == b for a, b in zip(reply.tokens, golden.greedy_ids, strict=True)), False].index(False)
            self.assertLessEqual([*golden.greedy_margins, 0][fork], tolerances("released")["greedy_fork_margin"], name)
            self.assertEqual(len(reply.routing_rows(12, 3)), len(golden.input_ids) + 31)
            agreed += fork
        self.assertGreater(agreed, 8 * len(replies))
        self.assertGreater(max(max(reply.steps) for reply in replies.values()), 3)


if __name__ == "__main__":
    unittest.main()
