"""NCCL's collectives inside the decode and prefill graphs, at the one world size that a single GPU allows."""

import unittest
from unittest import mock

import torch
import torch.distributed as dist

from sgl_engram.distributed.groups import Group, Parallel
from sgl_engram.model_executor import startup
from testkit.fixtures import text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cuda_ci

register_cuda_ci(est_time=20, stage="base-b", runner_config="1-gpu-small")


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestCollectivesInGraphs(unittest.TestCase):
    def test_they_are_captured_and_change_nothing(self):
        prompt = text_goldens()["len300"].input_ids
        expected = InProcess().generate(prompt, 8)

        self.enterContext(mock.patch.dict("os.environ", NCCL_SOCKET_IFNAME="lo"))
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        group = Group(dist.group.WORLD)
        with mock.patch.object(startup, "init_distributed", return_value=(Parallel(world=group, attention=group), 1)):
            server = InProcess()
        with mock.patch.object(dist, "all_reduce", side_effect=AssertionError("called outside a graph")):
            self.assertEqual(server.generate(prompt, 8), expected)


if __name__ == "__main__":
    unittest.main()
