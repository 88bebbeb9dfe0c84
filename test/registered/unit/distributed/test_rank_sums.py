"""Sums over ranks have the bits of a float32 sum in rank order, for few rows and many. On a GPU, inside graphs."""

import socket
import subprocess
import sys
import unittest
from pathlib import Path

import torch

import testkit
from sgl_engram.entrypoints.rank_processes import child_environment
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=10, suite="base-a-test-cpu")
register_cuda_ci(est_time=30, stage="base-b", runner_config="1-gpu-small")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TestRankSums(unittest.TestCase):
    def start(self, rank, *numbers, listener=()):
        command = list(map(str, [sys.executable, "-m", "testkit.summing_rank", DEVICE, *numbers, *listener]))
        own_host = {"NCCL_HOSTID": f"host-{rank}", "NCCL_NET": "Socket"}  # so that ranks may share a GPU
        env = child_environment() | own_host
        process = subprocess.Popen(
            command, cwd=Path(testkit.__file__).parents[1], env=env, stdout=subprocess.PIPE, pass_fds=listener
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def test_four_ranks_in_two_groups(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port, first = listener.getsockname()[1], [listener.fileno()]
            ranks = [self.start(rank, 4, 2, rank, port, listener=() if rank else first) for rank in range(4)]
        for rank in ranks:
            self.assertIn(b"equal\n", iter(rank.stdout.readline, b""))


if __name__ == "__main__":
    unittest.main()
