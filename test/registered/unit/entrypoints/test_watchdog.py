"""The watchdog, with the parrot for a scheduler."""

import asyncio
import os
import signal
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from sgl_engram import Engine
from sgl_engram.entrypoints import watchdog
from testkit.fixtures import TINY_CHECKPOINT
from testkit.parrot_scheduler import ENVIRONMENT
from testkit.processes import children, is_running, wait_until
from testkit.registry import register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=25, suite="base-a-test-cpu")

FROZEN = {"input_ids": [5], "cache_salt": "freeze"}
TIMEOUT, BEYOND_IT = 1, 6  # seconds


class TestWatchdog(unittest.TestCase):
    def pipe(self):
        os.mkfifo(pipe := Path(self.enterContext(tempfile.TemporaryDirectory()), "weights.pipe"))
        return pipe

    def test_a_long_update_passes_and_a_step_that_holds_the_gil_does_not(self):
        with launch_server("--watchdog-timeout", TIMEOUT, env=ENVIRONMENT) as server, ThreadPoolExecutor(1) as pool:
            (rank,) = children(server.process.pid)
            pipe = self.pipe()
            update = pool.submit(server.post, "/update_weights_from_disk", {"model_path": str(pipe)})
            with pipe.open("wb"):
                time.sleep(BEYOND_IT)
                server.get("/health_generate")
            self.assertTrue(update.result()["success"])

            stream = server.stream("/generate", FROZEN)
            next(event for event in stream if len(event["output_ids"]) == 2)
            wait_until(lambda: server.request("GET", "/health").status == 503)
            self.assertIn("--watchdog-timeout", list(stream)[-1]["error"]["message"])
            self.assertEqual((server.process.wait(60), is_running(rank)), (1, False))
            self.assertRegex(server.log(), r"stack of rank 0:\n(.*\n)+.* in freeze\n(.*\n)+error: .*no progress")
            self.assertNotRegex(server.log(), "(?i)thread 0x")  # reading other threads' stacks can crash the rank

    def test_a_front_that_was_held_up_blames_nobody(self):
        with launch_server("--watchdog-timeout", TIMEOUT, env=ENVIRONMENT) as server:
            both = [server.process.pid, *children(server.process.pid)]
            for number, wait in ((signal.SIGSTOP, BEYOND_IT), (signal.SIGCONT, 1.5)):
                for pid in both:
                    os.kill(pid, number)
                time.sleep(wait)
            server.get("/health")

    def test_a_stuck_update_fails_an_engines_calls_and_ends_the_rank_with_its_helpers(self):
        before = set(children(os.getpid()))
        with mock.patch.dict(os.environ, ENVIRONMENT | {"PARROT_START": "helper"}):
            limits = {"watchdog_timeout": TIMEOUT, "weight_update_timeout": TIMEOUT}
            engine = self.enterContext(Engine(model_path=TINY_CHECKPOINT, log_level="error", **limits))
        (rank,) = set(children(os.getpid())) - before
        (helper,) = children(rank)
        with self.assertRaisesRegex(RuntimeError, "no progress"):
            engine.update_weights_from_disk(str(self.pipe()))
        with self.assertRaisesRegex(RuntimeError, "no progress"):
            engine.generate(input_ids=[5])
        wait_until(lambda: not is_running(rank) and not is_running(helper))

    def test_a_timeout_of_zero_or_less_is_unlimited(self):
        async def fires(timeout):
            with watchdog.watchdog([mock.Mock(silence=1e6, rank=0)], timeout) as stuck:
                await asyncio.sleep(0)
                return stuck.done()

        with self.assertLogs(watchdog.logger):
            self.assertEqual([asyncio.run(fires(timeout)) for timeout in (1, 0, -1)], [True, False, False])

    def test_a_killed_rank_leaves_no_helper(self):
        with launch_server(env=ENVIRONMENT | {"PARROT_START": "helper"}) as server:
            (rank,) = children(server.process.pid)
            (helper,) = children(rank)
            os.kill(rank, signal.SIGKILL)
            self.assertEqual(server.process.wait(60), 1)
            wait_until(lambda: not is_running(helper))


if __name__ == "__main__":
    unittest.main()
