"""When a forward asks for each Engram layer's rows."""

import unittest

import numpy as np

from sgl_kernel_ext.ops import Ops
from testkit.fixtures import EXACT_TOLERANCE, text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci
from testkit.rerun_graphs import use_rerun_graphs

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

LAYERS = 12  # of which 1 and 4 have Engram


class TestLookups(unittest.TestCase):
    def setUp(self):
        self.attended, self.asked = 0, []
        self.server = InProcess(wrap_ops=self.watch, dtype="float32", device="cpu", page_size=8, max_stored_windows=0)

    def watch(self, ops):
        def attend(*args):
            self.attended += 1
            return ops.attend(*args)

        def gather(codes, scales, table_rows, dtype):
            self.asked.append((self.attended % LAYERS, len(table_rows)))
            return ops.engram_gather(codes, scales, table_rows, dtype)

        return Ops(vars(ops) | {"attend": attend, "engram_gather": gather})

    def lookups(self, name, tokens=1):
        """For each lookup, how many layers had attended before it, and its rows. The answer must be exact."""
        golden, self.asked = text_goldens()[name], []
        reply = self.server.generate(golden.input_ids, tokens)
        self.assertEqual(reply.tokens, golden.greedy_ids[:tokens])
        np.testing.assert_allclose(reply.logprobs, golden.greedy_logprobs[:tokens], atol=EXACT_TOLERANCE, rtol=0)
        return self.asked

    def test_all_start_before_the_first_layer(self):
        self.assertEqual(self.lookups("len33", 2), [(0, 33), (0, 33), (0, 1), (0, 1)])

    def test_rows_that_the_plan_drops_meanwhile_are_left_out(self):
        self.lookups("len700")
        self.assertEqual(self.lookups("len700"), [(0, 373), (0, 373)])  # layers 1 and 4 then run 342 and 249

    def test_stages_in_graphs_are_given_their_rows(self):
        use_rerun_graphs(self.server.runner, [64, 256])
        self.assertEqual(self.lookups("len33"), [(0, 33), (0, 33)])
        self.lookups("len700")
        self.assertEqual(self.lookups("len700"), [(0, 373), (0, 373)])


if __name__ == "__main__":
    unittest.main()
