"""The ranks of one machine gather their bytes through shared memory. Threads stand in for them."""

import mmap
import random
import socket
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import Share
from sgl_engram.distributed.step_exchange import MemoryExchange, SocketExchange
from sgl_engram.entrypoints.rank_processes import WATCH_SECONDS
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

RANKS = 3


def connected(timeout):
    memory, (firsts, others) = mmap.mmap(-1, MemoryExchange.size(RANKS)), zip(socket.socketpair(), socket.socketpair())
    links = [firsts, *([each] for each in others)]

    def join(rank):
        return MemoryExchange(memory, Share(rank, RANKS), SocketExchange(links[rank], rank == 0, timeout))

    with ThreadPoolExecutor(RANKS) as threads:
        return list(threads.map(join, range(RANKS)))


class TestMemoryExchange(unittest.TestCase):
    def test_rounds_of_any_size_at_any_pace(self):
        draw, sizes = random.Random(0), [0, 1, 100, 100, 5000, (256 << 10) - 8, (256 << 10) - 7]
        rounds = [[draw.randbytes(draw.choice(sizes)) for _ in range(RANKS)] for _ in range(150)]

        def run(rank, exchange):
            pace = random.Random(rank)
            for number, data in enumerate(rounds):
                time.sleep(pace.choice([0, 0, 0.002]))
                self.assertTrue(exchange(data[rank]) == data, number)

        with ThreadPoolExecutor(RANKS) as threads:
            list(threads.map(run, range(RANKS), connected(20)))

    def test_a_silent_rank_and_a_dead_one(self):
        exchanges = connected(20)
        exchanges[1]._sockets.timeout = 0.2
        self.assertRaisesRegex(StartupError, "no answer in 0.2 s", exchanges[1], b"")
        exchanges[2]._sockets._peers[0].close()
        began = time.monotonic()
        self.assertRaisesRegex(StartupError, "its socket closed", exchanges[0], b"")
        self.assertGreater(time.monotonic() - began, 3 * WATCH_SECONDS)  # the front needs two to see the rank's signal


if __name__ == "__main__":
    unittest.main()
