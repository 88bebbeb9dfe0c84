"""What stage graphs do with their fixed buffers, with graphs that simply run their work again."""

import unittest
import weakref
from unittest import mock

import numpy as np
import torch

from sgl_engram.batch.schedule_batch import StepShape
from sgl_engram.layers.engram.tables.readers import DirectTable
from sgl_kernel_ext.streams import SideStreams
from testkit.drafts import DRAFTS
from testkit.fixtures import EXACT_TOLERANCE, text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci
from testkit.rerun_graphs import Rerun, stand_in_for_cuda_streams, use_rerun_graphs

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

SMALL, LARGE = 16, 64


class TestStageGraphs(unittest.TestCase):
    def setUp(self):
        self.server = InProcess(dtype="float32", device="cpu", disable_radix_cache=True)

    def capture(self):
        return use_rerun_graphs(self.server.runner, [SMALL, LARGE])

    def test_rows_follow_another_group_into_a_smaller_bucket(self):
        """A data-parallel neighbour's prefill has fewer rows in its late stages, and this group's are the same."""
        golden = text_goldens()["len3"]
        expected = self.server.generate(golden.input_ids, 4)
        self.capture()

        beside_a_prefill = StepShape([LARGE] * 2 + [SMALL] * (len(self.server.runner.model.stages) - 2), True, 0)
        with mock.patch.object(self.server.loop.ranks, "agree", return_value=(beside_a_prefill, [])):
            reply = self.server.generate(golden.input_ids, 4)
        self.assertEqual(reply.tokens, golden.greedy_ids[:4])
        np.testing.assert_allclose(reply.logprobs, expected.logprobs, atol=EXACT_TOLERANCE, rtol=0)

    def test_drafts_and_chunks_of_two_prompts_share_steps(self):
        server = InProcess(dtype="float32", device="cpu", page_size=8, mixed_prefill_size=56, **DRAFTS)
        use_rerun_graphs(server.runner, [SMALL, LARGE])  # so the early stages run eagerly, and the late ones do not
        server.poison_free_memory()
        forward = self.enterContext(mock.patch.object(server.runner, "forward", wraps=server.runner.forward))
        goldens, replies = [text_goldens()[name] for name in ("len3", "len700", "len300")], []
        for golden, tokens in zip(goldens, (32, 2, 2), strict=True):
            replies.append(server.submit(golden.input_ids, tokens))
            server.step()
        server.drain()
        self.assertIn((True, 2), [(call.args[0].drafts > 0, len(call.args[0].prefills)) for call in forward.mock_calls])
        for golden, reply in zip(goldens, replies, strict=True):
            count = len(reply.tokens)
            self.assertEqual(reply.tokens, golden.greedy_ids[:count])
            np.testing.assert_allclose(reply.logprobs, golden.greedy_logprobs[:count], atol=EXACT_TOLERANCE, rtol=0)

    def test_no_fork_is_out_when_a_graph_breaks_or_ends(self):
        self.enterContext(stand_in_for_cuda_streams())
        streams, out = SideStreams(deferred=True), []

        def eager(graph, call):
            out.append(len(streams._out))
            return call(graph.live)

        def replay(graph, live, replay=Rerun.replay):
            replay(graph, live)
            out.append(len(streams._out))

        self.enterContext(mock.patch.multiple(Rerun, eager=eager, replay=replay))
        fork = self.enterContext(mock.patch.object(streams, "fork", wraps=streams.fork))
        use_rerun_graphs(self.server.runner, [SMALL, LARGE], streams)
        golden = text_goldens()["len33"]
        reply = self.server.generate(golden.input_ids, 4)
        self.assertEqual((set(out), fork.called), ({0}, True))
        np.testing.assert_allclose(reply.logprobs, golden.greedy_logprobs[:4], atol=EXACT_TOLERANCE, rtol=0)

    def test_a_bucket_keeps_no_table_values_of_its_own(self):
        """At the published widths they would add up to 1.1 GiB over the buckets."""
        fetched = []

        def fetch(table, table_rows, _step):
            values = table.form.gather(table.fields, table_rows)
            fetched.append(weakref.ref(values))
            return lambda: values

        with mock.patch.object(DirectTable, "fetch", fetch):
            self.capture()
        self.assertEqual([values() is None for values in fetched], [True] * 4)

    def test_without_decode_graphs_decodes_run_eagerly(self):
        graphs = self.capture()
        with mock.patch.object(graphs, "run", wraps=graphs.run) as run:
            self.server.generate([5, 6, 7], 3)
        self.assertEqual(run.call_count, len(self.server.runner.model.stages))

    def test_padding_rows_inherit_only_candidates_that_exist(self):
        """Kernels look a row's candidates up in the page table, and padding rows get what the buffer last held."""
        self.addCleanup(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)  # fills new memory with the largest integer
        self.assertEqual(self.capture()._buffers["blocks"].unique().tolist(), [0])


if __name__ == "__main__":
    unittest.main()
