"""The watchdog of a real server on two machines, both of which are this one."""

import os
import signal
import socket
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

from testkit.processes import children, is_running, wait_until
from testkit.registry import register_cpu_ci
from testkit.replies import greedy
from testkit.server import HOST, launch_second_machine, launch_server, two_machines

register_cpu_ci(est_time=60, suite="base-b-test-cpu", nightly=True)

TIMEOUT, BEYOND_IT = 3, 9  # seconds


class TestWatchdogOnMachines(unittest.TestCase):
    def test_only_a_stuck_rank_trips_it(self):
        flags = ["--device", "cpu", "--dtype", "float32", "--max-total-tokens", 256, *two_machines()]
        flags += ["--watchdog-timeout", TIMEOUT, "--weight-update-timeout", BEYOND_IT]
        follower, log_path = self.enterContext(launch_second_machine(*flags))
        server, pool = self.enterContext(launch_server(*flags)), self.enterContext(ThreadPoolExecutor(1))

        server.post("/pause_generation", {"mode": "in_place"})
        paused = pool.submit(server.post, "/generate", greedy([5, 6], 2))
        time.sleep(BEYOND_IT)
        server.post("/continue_generation")
        self.assertEqual(len(paused.result()["output_ids"]), 2)

        with socket.socket() as absent:  # a trainer's port that nobody listens on
            absent.bind((HOST, 0))
            group = {"master_address": HOST, "master_port": absent.getsockname()[1], "backend": "gloo"}
            joining = pool.submit(
                server.request, "POST", "/init_weights_update_group", group | {"rank_offset": 1, "world_size": 3}
            )
            while not joining.done():
                server.get("/health")
                time.sleep(0.5)
        self.assertEqual((joining.result().status, joining.result().json()["success"]), (400, False))
        server.get("/health_generate")

        ranks = children(server.process.pid) + children(follower.pid)
        for pid in ranks:  # both, so that each machine's own watchdog has to act
            os.kill(pid, signal.SIGSTOP)
        self.assertEqual((server.process.wait(60), follower.wait(60)), (1, 1))
        wait_until(lambda: not any(map(is_running, ranks)))
        self.assertRegex(log_path.read_text(), r"(?s)stack of rank 1:.*event_loop.*error: .*--watchdog-timeout")


if __name__ == "__main__":
    unittest.main()
