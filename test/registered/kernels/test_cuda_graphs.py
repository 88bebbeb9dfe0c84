"""Graphs are captured on padding rows at position 0, and must then serve any batch as an eager forward would."""

import functools
import gc
import random
import unittest
from unittest import mock

import torch

from sgl_engram.models.deepseek.indexer import SCORES_AT_ONCE
from sgl_kernel_ext.graphs import BreakableGraph, capturing
from testkit.fixtures import text_goldens
from testkit.in_process import InProcess
from testkit.real_widths import real_widths
from testkit.registry import register_cuda_ci
from testkit.second_turn import check_that_shortcuts_show, second_turn
from testkit.tiny_v4 import V4_GOLDENS, v4_checkpoint

register_cuda_ci(est_time=90, stage="base-b", runner_config="1-gpu-small")

BATCH = 4  # a whole bucket


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestCudaGraphs(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.goldens = text_goldens("released")
        cls.prompt = cls.goldens["len700"].input_ids[:640]

    def test_long_cached_prefix_equals_eager(self):
        self.assertEqual(
            second_turn(InProcess, self.prompt), second_turn(InProcess, self.prompt, disable_cuda_graph=True)
        )

    def test_real_widths_past_the_candidates_equal_eager(self):
        prompt = random.Random(0).choices(range(100_000), k=17 * 1024)
        self.assertEqual(second_turn(real_widths, prompt), second_turn(real_widths, prompt, disable_cuda_graph=True))

    def test_mixed_steps_equal_eager(self):
        """Two streams and a prompt's chunks, which together fill a bucket."""
        replies = []
        for eager in (False, True):
            server = InProcess(disable_cuda_graph=eager, decoder_replay="off", chunked_prefill_size=62)
            server.poison_free_memory()
            server.submit(self.prompt[40:71], 20)
            server.submit(self.prompt[80:111], 20)
            with mock.patch.object(server.runner, "stage_graphs", None):  # these fill no bucket
                server.step()
            server.generate(self.prompt[:620], 1)
            replies.append(server.replies)
        self.assertEqual(*replies)

    def test_a_captured_shortcut_would_be_noticed(self):
        check_that_shortcuts_show(InProcess, self.prompt)

    def test_v4_on_a_long_cached_prefix_equals_eager_unless_a_shortcut_is_captured(self):
        start, prompt = functools.partial(InProcess, v4_checkpoint()), V4_GOLDENS["len600"].input_ids[:572]
        self.assertEqual(second_turn(start, prompt, 60), second_turn(start, prompt, 60, disable_cuda_graph=True))
        check_that_shortcuts_show(start, prompt, 60)  # with the 4 rows that a hit runs again, they fill a bucket

    def test_decoding_across_the_point_where_entries_are_first_discarded(self):
        replies = [
            InProcess(disable_prefill_cuda_graph=True, disable_cuda_graph=eager).generate(self.prompt[:3], 60)
            for eager in (False, True)
        ]
        self.assertEqual(*replies)

    def test_garbage_graphs_are_not_destroyed_during_a_capture(self):
        total, pool = torch.zeros(1, device="cuda"), torch.cuda.graph_pool_handle()
        old, new = [BreakableGraph(pool, None)], BreakableGraph(pool, None)

        def work():
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(10 * gc.get_threshold()[0])]  # enough objects to start a collection
            total.add_(1)

        with capturing():
            old[0].capture(lambda: total.add_(1))
            new.capture(work)
        new.replay(None)
        self.assertEqual(total.item(), 1)

    def test_padding_is_inert(self):
        """Three requests in a bucket of four, with NaN in the padding slot or not, and then the fourth slot."""
        replies = []
        for poisoned in (False, True):
            server = InProcess(max_running_requests=BATCH, disable_radix_cache=True)
            if poisoned:
                server.poison_free_memory()
            for count in (BATCH - 1, BATCH):
                for length in range(count):
                    server.submit(self.prompt[: 35 + 20 * length], 8)
                server.drain()
            replies.append(server.replies)
        self.assertEqual(*replies)
        self.assertEqual({reply.finish.reason for reply in replies[0].values()}, {"length"})

    def test_routing_is_complete_in_every_replay_mode(self):
        golden = self.goldens["len301"]
        expected = torch.tensor(golden.routed_experts[:301])
        for replay in ("exact", "bounded", "off"):
            for eager in (False, True):
                with self.subTest(replay=replay, eager=eager):
                    server = InProcess(
                        enable_return_routed_experts=True, decoder_replay=replay, disable_cuda_graph=eager
                    )
                    server.submit(self.prompt[:400], 32)
                    reply = server.generate(golden.input_ids, 32, routing_start=0)
                    rows = torch.tensor(reply.routing_rows(*expected.shape[1:]))
                    self.assertEqual(len(rows), 332)
                    agreement = (rows[:301] == expected).all(-1).float()
                    self.assertGreater(agreement.mean(), 0.83)
                    self.assertGreater(agreement.mean(0).min(), 0.6)  # a skipped layer would agree by chance alone

    def test_graphs_keep_only_the_planned_index_scores(self):
        """Each stream has memory of its own, so an indexer that moved between streams would keep tiles on each."""
        torch.cuda.empty_cache()
        server = real_widths(max_running_requests=256, max_total_tokens=2**20, disable_prefill_cuda_graph=True)
        pool = server.runner.graph_pool
        held = [part["total_size"] for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] == pool]
        self.assertEqual(sum(size >= SCORES_AT_ONCE for size in held), 2)  # a tile is freed once the next is made

    def test_no_step_waits_for_the_gpu(self):
        server = InProcess(enable_return_routed_experts=True, page_size=8)
        for _ in range(2):  # the second round hits the cache
            server.submit(self.prompt[:200], 20, prompt_start=100, routing_start=0, temperature=1.0, top_p=0.9)
            server.submit(self.prompt, 20, frequency_penalty=1.0, logit_bias={5: 1.0})
            torch.cuda.set_sync_debug_mode("error")  # waiting on an event, as for the step before, is not flagged
            try:
                server.drain()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.assertEqual([len(reply.tokens) for reply in server.replies.values()], [20] * 4)


if __name__ == "__main__":
    unittest.main()
