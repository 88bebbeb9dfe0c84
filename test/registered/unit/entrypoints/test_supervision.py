"""How the server starts and ends, with the parrot for a scheduler."""

import os
import re
import signal
import socket
import subprocess
import sys
import unittest
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from testkit.fixtures import TINY_CHECKPOINT
from testkit.parrot_scheduler import ENVIRONMENT
from testkit.processes import children, is_running, wait_until
from testkit.registry import register_cpu_ci
from testkit.server import HOST, launch_server

register_cpu_ci(est_time=12, suite="base-a-test-cpu")

STALLED = {"input_ids": [5, 6], "cache_salt": "stall"}


class StartTest(unittest.TestCase):
    def launch(self, *flags, start=""):
        command = [sys.executable, "-m", "sgl_engram", "serve", "--model", TINY_CHECKPOINT, "--port", "0", *flags]
        environment = os.environ | ENVIRONMENT | {"PARROT_START": start}
        process = self.enterContext(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True))
        self.addCleanup(process.kill)
        return process

    def refusal(self, url):
        with self.assertRaises(urllib.error.HTTPError) as raised:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)
        with raised.exception as response:
            self.assertEqual(response.code, 503)
            return response.read().decode()

    def test_failures_exit_with_one_clear_line(self):
        taken = self.enterContext(socket.create_server((HOST, 0))).getsockname()[1]
        for flags, start, cause in (
            (("--port", str(taken)), "hang", f"port {taken}.*in use"),
            (("--pp-size", "2"), "hang", "--pp-size"),
            (("--model", "./no/such/folder"), "hang", "no/such/folder"),
            ((), "fail", "parrot cannot start"),
        ):
            with self.subTest(cause):
                process = self.launch(*flags, start=start)
                log = process.communicate(timeout=60)[1]
                self.assertEqual(process.returncode, 1)
                self.assertRegex(log.splitlines()[-1], f"^error: .*{cause}")
                self.assertNotIn("Traceback", log)

    def test_while_loading_health_names_the_phase_and_any_signal_ends_both_processes(self):
        for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
            process = self.launch("--log-level", "error", start="hang")
            url = re.search(r"Listening on (\S+)", process.stderr.readline())[1]
            wait_until(lambda url=url: "Preening" in self.refusal(url + "/health"))
            (child,) = wait_until(lambda process=process: children(process.pid))
            process.send_signal(number)
            process.wait(60)
            wait_until(lambda child=child: not is_running(child))

    def test_the_front_does_not_import_torch(self):
        script = "import sys, sgl_engram.launch_server; from sgl_engram import Engine; print('torch' in sys.modules)"
        self.assertEqual(subprocess.check_output([sys.executable, "-c", script]), b"False\n")


class EndTest(unittest.TestCase):
    def setUp(self):
        self.pool = self.enterContext(ThreadPoolExecutor(1))
        self.server = self.enterContext(launch_server(env=ENVIRONMENT))
        (self.child,) = children(self.server.process.pid)

    def assert_exits(self, status):
        self.assertEqual(self.server.process.wait(60), status)
        wait_until(lambda: not is_running(self.child))
        self.assertNotIn("Traceback", self.server.log())

    def test_the_schedulers_death_fails_open_requests(self):
        whole = self.pool.submit(self.server.request, "POST", "/generate", STALLED)
        stream = self.server.stream("/generate", STALLED)
        next(stream)
        wait_until(lambda: self.server.load()["num_running_reqs"] == 2)
        os.kill(self.child, signal.SIGKILL)
        self.assertIn("rank 0 was ended by signal 9", list(stream)[-1]["error"]["message"])
        self.assertEqual(whole.result().status, 503)
        self.assert_exits(1)

    def test_sigterm_lets_open_requests_finish(self):
        stream = self.server.stream("/generate", {"input_ids": [5], "sampling_params": {"max_new_tokens": 1000}})
        next(stream)
        os.kill(self.child, signal.SIGSTOP)
        self.server.process.terminate()
        wait_until(lambda: self.server.request("GET", "/ready").status == 503)
        self.assertEqual(self.server.request("POST", "/generate", STALLED).status, 503)
        os.kill(self.child, signal.SIGCONT)
        self.assertEqual(list(stream)[-1]["output_ids"], [5] * 1000)
        self.assert_exits(0)

    def test_ctrl_c_fails_open_requests(self):
        stream = self.server.stream("/generate", STALLED)
        next(stream)
        self.server.process.send_signal(signal.SIGINT)
        self.assertIn("shutting down", list(stream)[-1]["error"]["message"])
        self.assert_exits(0)


if __name__ == "__main__":
    unittest.main()
