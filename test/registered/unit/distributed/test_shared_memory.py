"""A machine's ranks get one piece of memory, or all ranks learn that they cannot. Threads stand in for the ranks."""

import errno
import os
import socket
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from sgl_engram.configs.ranks import RankLayout
from sgl_engram.distributed.groups import Parallel
from sgl_engram.distributed.shared_memory import open_shared_memory
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")


@dataclass
class Member:
    index: int
    values: list
    barrier: threading.Barrier

    def all_gather_integers(self, value):
        self.values[self.index] = value
        self.barrier.wait(30)
        gathered = list(self.values)
        self.barrier.wait(30)
        return gathered

    def broadcast(self, data):
        return self.all_gather_integers(data)[0]


def group(size):
    values, barrier = [None] * size, threading.Barrier(size)
    return [Member(index, values, barrier) for index in range(size)]


def open_on_two_machines():
    everyone, machines = group(6), group(3) + group(3)
    ranks = [Parallel(RankLayout(i, 6, nnodes=2), host=everyone[i], machine=machines[i]) for i in range(6)]
    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(lambda rank: open_shared_memory("test", 4096, rank), ranks))


class TestSharedMemory(unittest.TestCase):
    def setUp(self):
        self.open_before = len(list(Path("/proc/self/fd").iterdir()))

    def tearDown(self):
        self.assertEqual(len(list(Path("/proc/self/fd").iterdir())), self.open_before)

    def test_each_machine_has_its_own(self):
        descriptors = open_on_two_machines()
        os.pwrite(descriptors[1], b"a", 4095)
        os.pwrite(descriptors[3], b"b", 4095)
        self.assertEqual(b"".join(os.pread(descriptor, 9, 4095) for descriptor in descriptors), b"aaabbb")
        for descriptor in descriptors:
            os.close(descriptor)

    def test_one_rank_that_cannot_connect_turns_all_back(self):
        connect, first = socket.socket.connect, threading.Lock()

        def connect_all_but_one(link, address):
            if first.acquire(blocking=False):
                raise OSError(errno.ECONNREFUSED, "Connection refused")
            connect(link, address)

        with mock.patch.object(socket.socket, "connect", connect_all_but_one), self.assertLogs("sgl_engram") as logs:
            self.assertEqual(open_on_two_machines(), [None] * 6)
        self.assertIn("Connection refused", logs.output[0])

    def test_machines_without_shared_memory(self):
        refusal = mock.patch("os.memfd_create", side_effect=OSError(errno.EPERM, "Operation not permitted"))
        with refusal, self.assertLogs("sgl_engram"):
            self.assertEqual(open_on_two_machines(), [None] * 6)


if __name__ == "__main__":
    unittest.main()
