"""Forked work that is launched only at its join behaves as if it had been launched at its fork."""

import unittest
import weakref

import torch

from sgl_kernel_ext.graphs import BreakableGraph, capturing
from sgl_kernel_ext.streams import SideStreams
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.rerun_graphs import stand_in_for_cuda_streams

register_cpu_ci(est_time=3, suite="base-a-test-cpu")
register_cuda_ci(est_time=5, stage="base-b", runner_config="1-gpu-small")


class TestWithoutADevice(unittest.TestCase):
    def setUp(self):
        self.enterContext(stand_in_for_cuda_streams())

    def test_a_join_launches_the_earlier_forks_in_order_and_once(self):
        streams, launched = SideStreams(deferred=True), []
        joins = [streams.fork(lambda name=name: launched.append(name) or name) for name in "abc"]
        self.assertEqual(launched, [])
        self.assertEqual((joins[1](), joins[0](), launched), ("b", "a", ["a", "b"]))
        self.assertEqual((joins[2](), launched), ("c", ["a", "b", "c"]))

    def test_forks_that_share_a_stream_are_not_deferred(self):
        streams, launched = SideStreams(2, deferred=True), []
        for name in "abc":
            streams.fork(lambda name=name: launched.append(name))
        self.assertEqual(launched, ["a", "b", "c"])

    def test_work_that_fails_harms_no_later_fork(self):
        streams = SideStreams(1)
        with self.assertRaises(ZeroDivisionError):
            streams.fork(lambda: 1 / 0)
        self.assertEqual(streams.fork(lambda: 2)(), 2)

    def test_a_result_that_outlives_a_fork_keeps_its_memory_until_that_is_launched(self):
        streams = SideStreams(deferred=True)
        view = streams.fork(lambda: (torch.ones(4), None))()[0][1:]
        memory, join = weakref.ref(view.untyped_storage()), streams.fork(lambda: None)
        del view
        self.assertIsNotNone(memory())
        join()
        self.assertIsNone(memory())


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestInAGraph(unittest.TestCase):
    def test_deferred_work_does_not_overwrite_what_later_kernels_read(self):
        streams = SideStreams(deferred=True)

        def work():
            ones = streams.fork(lambda: torch.ones(1000, device="cuda"))()
            twos = streams.fork(lambda: torch.full((1000,), 2.0, device="cuda"))
            torch.cuda._sleep(1_000_000)
            copy = ones.clone()
            del ones
            return copy + twos()

        with torch.inference_mode(), capturing():
            graph = BreakableGraph(torch.cuda.graph_pool_handle(), None)
            total = graph.capture(work)
        graph.replay(None)
        self.assertEqual(total.unique().tolist(), [3])


if __name__ == "__main__":
    unittest.main()
