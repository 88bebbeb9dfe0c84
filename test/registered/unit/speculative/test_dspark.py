"""The draft against its goldens, and replies with drafts against replies without."""

import itertools
import unittest
from unittest import mock

import numpy as np
import torch

from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.models.deepseek.dspark import DSpark
from sgl_engram.protocol.messages import Continue, Control, FlushCache, Guidance, Pause
from testkit.drafts import DRAFTS
from testkit.fixtures import TINY_CHECKPOINT, golden_tensors, text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import assert_close
from testkit.scripted_drafts import BLOCK, REAL_DRAFT, right_for, scripted

register_cpu_ci(est_time=50, suite="base-a-test-cpu")
register_cuda_ci(est_time=90, stage="base-b", runner_config="1-gpu-small")

GOLDENS, TENSORS = text_goldens(), golden_tensors()


def start(**flags):
    return InProcess(**DRAFTS | {"dtype": "float32", "page_size": 8, "enable_return_routed_experts": True} | flags)


class TestDraft(unittest.TestCase):
    def check(self, server, name, between_steps=lambda: None):
        """Every draft is rejected, so the draft runs at each position of the golden's path."""
        seen, golden = {}, GOLDENS[name]

        def draft(dspark, anchors, step, draw):
            logits = []
            guesses, confidence = REAL_DRAFT(
                dspark, anchors, step, lambda row, i: logits.append(row[0]) or draw(row, i)
            )
            seen[int(step.rows.positions[0]) - len(golden.input_ids) - 1] = (
                guesses[0],
                confidence[0],
                torch.stack(logits),
            )
            return torch.zeros_like(guesses), confidence

        server.poison_free_memory()
        steps = TENSORS[f"{name}.draft.logits_at"].tolist()[:2]
        with mock.patch.object(DSpark, "__call__", draft):
            reply = server.submit(golden.input_ids, steps[-1] + 4)
            while server.scheduler.busy:
                server.step()
                between_steps()
        for step in range(steps[-1] + 1):
            self.assertEqual(seen[step][0].tolist(), TENSORS[f"{name}.draft.ids"][step].tolist())
            assert_close(seen[step][1].cpu(), TENSORS[f"{name}.draft.confidence"][step])
        assert_close(torch.stack([seen[step][2] for step in steps]).cpu(), TENSORS[f"{name}.draft.logits"][:2])
        return reply

    def prompts(self):
        return sorted(
            (name for name in GOLDENS if f"{name}.draft.logits" in TENSORS), key=lambda n: len(GOLDENS[n].input_ids)
        )

    def test_cold_and_after_a_hit_with_and_without_a_window(self):
        shortest, *_, longest = self.prompts()
        self.check(start(), shortest)
        for windows in (0, 4):
            server = start(max_stored_windows=windows, chunked_prefill_size=200)
            self.assertEqual([self.check(server, longest).cached_tokens > 0 for _ in range(2)], [False, True])

    def test_after_a_retraction(self):
        server, steps = start(disable_overlap_schedule=True), itertools.count()

        def retract_once():
            if next(steps) == 0:
                for command in (Pause("retract"), FlushCache(), Continue()):
                    server.scheduler.handle(Control(0, command))

        self.assertEqual(self.check(server, self.prompts()[-1], retract_once).retractions, 1)


class TestReplies(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server, cls.plain = start(max_running_requests=16), InProcess(dtype="float32", max_running_requests=16)

    def assert_golden(self, reply, golden, count):
        self.assertEqual(reply.tokens, golden.greedy_ids[:count])
        assert_close(reply.logprobs, golden.greedy_logprobs[:count])
        if reply.routing:
            self.assertEqual(
                reply.routing_rows(12, 3).tolist(), golden.routed_experts[: len(golden.input_ids) + count - 1]
            )

    def test_every_prompt_with_its_own_drafts(self):
        self.server.poison_free_memory()
        replies = {name: self.server.submit(golden.input_ids, 32, routing_start=0) for name, golden in GOLDENS.items()}
        self.server.drain()
        for name, reply in replies.items():
            self.assert_golden(reply, GOLDENS[name], 32)
        self.assertEqual({step for reply in replies.values() for step in reply.steps}, {1, 2, 3, 4, 5, 6})

    def test_every_accept_count_from_odd_and_even_positions(self):
        for block, server in [(BLOCK, self.server), (2, start(speculative_dspark_block_size=2))]:
            for accepted, name in itertools.product(range(block + 1), ("len31", "len32")):
                with scripted(server, right_for(GOLDENS[name], accepted)):
                    reply = server.generate(GOLDENS[name].input_ids, 2 * accepted + 8)
                self.assert_golden(reply, GOLDENS[name], 2 * accepted + 8)
                self.assertEqual(reply.steps[:2], [1, accepted + 1])

    def test_a_stop_token_and_the_length_limit_at_every_offset(self):
        golden = GOLDENS["len17"]
        self.assertEqual(len(set(golden.greedy_ids[:9])), 9)
        with scripted(self.server, right_for(golden)):
            stopped = [
                self.server.submit(golden.input_ids, 30, routing_start=0, stop_token_ids=(token,))
                for token in golden.greedy_ids[:9]
            ]
            limited = [self.server.submit(golden.input_ids, count, routing_start=0) for count in range(1, 10)]
            self.server.drain()
        for reason, replies in [("stop", stopped), ("length", limited)]:
            for count, reply in enumerate(replies, 1):
                self.assert_golden(reply, golden, count)
                self.assertEqual(reply.finish.reason, reason)

    def test_controls_act_at_every_position_of_a_block(self):
        grammar = GrammarCompiler(TINY_CHECKPOINT / "tokenizer.json", 1536, [1]).check("regex", "[a-f]{2}(-[0-9]){9}")
        favour = {"logit_bias": {7: 9.0, 8: 8.5, 9: 8.0}}
        controls = [
            {"temperature": 1.0, "seed": 5, "top_p": 0.8},
            {"frequency_penalty": 1.5, **favour},
            {"presence_penalty": 2.0, "repetition_penalty": 1.3, **favour},
            *({"logit_bias": {1: 99.0}, "stop_token_ids": (1,), "min_new_tokens": least} for least in (3, 4, 9)),
            *({"guidance": Guidance(grammar, 1518, budget), "stop_token_ids": (1,)} for budget in range(7)),
        ]
        expected = [self.plain.submit([3 + index, 50], 20, **control) for index, control in enumerate(controls)]
        self.plain.drain()

        def all_right(req, position):
            return expected[req.tokens[0] - 3].tokens[position + 1 - req.prompt_len :]

        for drafts in (scripted(self.server, all_right), mock.patch.object(DSpark, "__call__", REAL_DRAFT)):
            with drafts:
                replies = [self.server.submit([3 + index, 50], 20, **control) for index, control in enumerate(controls)]
                self.server.drain()
            self.assertEqual([reply.tokens for reply in replies], [reply.tokens for reply in expected])
            self.assertGreater(max(replies[0].steps), 1)

    def test_the_sampled_distribution_is_the_models(self):
        """The second token is the first that a verify draws. Its first draft is right in some samples only."""
        first, sampling = GOLDENS["len2"].greedy_ids[0], {"temperature": 1.0, "top_k": 3}
        forced = {"guidance": Guidance(None, first, 0)}
        replies = [
            self.server.submit(GOLDENS["len2"].input_ids, 3, seed=seed, **forced, **sampling) for seed in range(160)
        ]
        self.server.drain()
        self.assertEqual({reply.steps[1] for reply in replies}, {1, 2})
        ids, chances = TENSORS["len2.top_ids"][2, :3], TENSORS["len2.top_logprobs"][2, :3].softmax(0).numpy()
        counts = np.array([sum(reply.tokens[1] == token for reply in replies) for token in ids])
        self.assertEqual(counts.sum(), 160)
        self.assertLess(((counts - 160 * chances) ** 2 / (160 * chances)).sum(), 9.2)  # chi-squared, at 1%

    def test_requests_share_a_small_budget_unevenly(self):
        with mock.patch.object(self.server.scheduler._verify_policy, "drafts", len):
            replies = {
                name: self.server.submit(GOLDENS[name].input_ids, 16) for name in ("len1", "len3", "len17", "len33")
            }
            self.server.drain()
        for name, reply in replies.items():
            self.assert_golden(reply, GOLDENS[name], 16)
        self.assertGreater(max(max(reply.steps) for reply in replies.values()), 2)

    def test_up_to_the_last_position_with_measured_costs(self):
        golden = GOLDENS["len17"]
        server = start(context_length=32, max_total_tokens=32, speculative_verify="adaptive")
        self.assert_golden(server.generate(golden.input_ids, 15), golden, 15)

    def test_a_context_shorter_than_a_block(self):
        golden = GOLDENS["len1"]
        server = start(context_length=4, speculative_verify="adaptive")
        self.assert_golden(server.generate(golden.input_ids, 3), golden, 3)


if __name__ == "__main__":
    unittest.main()
