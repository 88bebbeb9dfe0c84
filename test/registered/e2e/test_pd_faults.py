"""Two prefill and two decode servers under load, while one of each kind is paused, killed and restarted."""

import contextlib
import itertools
import os
import signal
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

from testkit.fleet import (
    bootstrap_port,
    half,
    healthy_workers,
    launch_router,
    pd_workers,
    start_together,
    wait_until_idle,
)
from testkit.processes import children, wait_until
from testkit.registry import register_cpu_ci
from testkit.replies import ROUTING, assert_exact, fresh_salt, request_for
from testkit.split_cases import GOLDENS, needs

register_cpu_ci(est_time=300, suite="base-b-test-cpu", nightly=True)

CLIENTS = 3
GIVE_UP_SECONDS = 15  # the router's own limit; only it can end its wait for a frozen server's reply
ROUTER_FLAGS = (
    *("--disable-retries", "--disable-circuit-breaker", "--request-timeout-secs", GIVE_UP_SECONDS),
    *("--health-check-interval-secs", 1, "--health-check-timeout-secs", 3, "--health-success-threshold", 1),
)


@needs("smg")
class TestFaults(unittest.TestCase):
    BACKEND = "tcp"

    def half(self, mode, *flags):
        return half(mode, "--disaggregation-transfer-backend", self.BACKEND, *flags)

    def setUp(self):
        started = start_together(self.enterContext, *(self.half(mode) for mode in ("prefill", "decode") * 2))
        self.servers = {"prefill": started[::2], "decode": started[1::2]}
        self.router = self.enterContext(launch_router(*pd_workers(*self.servers.values()), *ROUTER_FLAGS))
        self.successes, self.failures, self.open = [], [], {}

    def client(self, number, stop):
        for name in itertools.cycle(("len17", "len33", "len32", "len1")):
            if stop.is_set():
                return
            request = request_for(GOLDENS[name], **ROUTING, **fresh_salt())
            began = self.open[number] = time.monotonic()
            response = self.router.request("POST", "/generate", request)
            if response.status == 200:
                assert_exact(response.json(), request, GOLDENS[name])
                self.successes.append(began)
            else:
                self.assertGreaterEqual(response.status, 500, response)
                self.failures.append((time.monotonic() - began, response))
                time.sleep(0.1)

    @contextlib.contextmanager
    def under_load(self):
        stop = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            self.clients = [pool.submit(self.client, number, stop) for number in range(CLIENTS)]
            try:
                yield
            finally:
                stop.set()
                for client in self.clients:
                    client.result()

    def await_service(self, workers):
        """Every request from before has ended, and new ones succeed."""
        wait_until(lambda: healthy_workers(self.router) == workers)
        now = time.monotonic()
        wait_until(lambda: min(self.open.values(), default=0) > now, GIVE_UP_SECONDS + 5)
        failures = len(self.failures)
        wait_until(lambda: sum(began > now for began in self.successes) >= 2 * CLIENTS)
        self.assertEqual(self.failures[failures:], [])

    def await_work(self, server):
        steps = server.load()["num_steps"]
        wait_until(lambda: server.load()["num_steps"] > steps)

    def pause(self, mode):
        victim = self.servers[mode][0]
        processes = [victim.process.pid, *children(victim.process.pid)]
        self.await_work(victim)
        try:
            for pid in processes:
                os.kill(pid, signal.SIGSTOP)
            self.await_service(3)
        finally:
            for pid in processes:
                os.kill(pid, signal.SIGCONT)

    def kill_and_restart(self, mode):
        victim = self.servers[mode][0]
        ports = (
            "--port",
            victim.port,
            "--disaggregation-bootstrap-port",
            bootstrap_port(victim) if mode == "prefill" else 0,
        )
        self.await_work(victim)
        victim.process.kill()
        self.await_service(3)
        self.servers[mode][0] = self.enterContext(self.half(mode, *ports))

    def test_service_resumes_after_each_fault(self):
        with self.under_load():
            self.await_service(4)
            for fault, mode in itertools.product((self.pause, self.kill_and_restart), self.servers):
                self.failures.clear()
                fault(mode)
                self.await_service(4)
                self.await_work(self.servers[mode][0])
                waits = [seconds for seconds, _ in self.failures]
                print(f"{fault.__name__} {mode}: {len(waits)} failed, after at most {max(waits, default=0):.1f} s")
                if fault == self.kill_and_restart:
                    self.assertLess(max(waits, default=0), GIVE_UP_SECONDS, self.failures)
                elif mode == "prefill":
                    self.assertTrue(any(b"was silent" in response.body for _, response in self.failures), self.failures)
        wait_until_idle(*self.servers["prefill"], *self.servers["decode"])


@needs("nixl_cu12")
class TestFaultsOverNixl(TestFaults):
    BACKEND = "nixl"


if __name__ == "__main__":
    unittest.main()
