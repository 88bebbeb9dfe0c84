"""A server of two ranks with shared tables: where it listens, what it records, and how it ends."""

import contextlib
import itertools
import os
import signal
import socket
import tempfile
import unittest
from pathlib import Path

from testkit.diverging_scheduler import TRIGGER
from testkit.processes import children, is_running, wait_until
from testkit.registry import register_cpu_ci
from testkit.replies import greedy, serve
from testkit.server import HOST, launch_server, scheduler_env

register_cpu_ci(est_time=35, suite="base-b-test-cpu")

FLAGS = ["--device", "cpu", "--dtype", "float32", "--max-total-tokens", 1024, "--tp-size", 2, "--attn-dp-size", 2]
FLAGS += ["--engram-config", '{"placement": "cpu"}']
LOOPBACK = {"0100007F", "00000000000000000000000001000000", "0000000000000000FFFF00000100007F"}  # as /proc spells it
LISTENING = "0A"
JUNK = b"", b"?", b"GET / HTTP/1.0\r\n\r\n", bytes(range(256))


def held_by(pids):
    """What the processes have open or mapped."""
    names = set()
    for pid in pids:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                names.add(str(link.readlink()))
        names |= {line.split(maxsplit=5)[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines()}
    return names


def listeners(held):
    """The address and port of each, in hexadecimal."""
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return [tuple(row[1].split(":")) for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in held]


class TestRankFaults(unittest.TestCase):
    @contextlib.contextmanager
    def doomed_server(self, *flags):
        """Yields it with its ranks. The test ends it, and then nothing of it may be left."""
        with tempfile.TemporaryDirectory() as folder, launch_server(*FLAGS, *flags, env={"TMPDIR": folder}) as server:
            ranks = sorted(children(server.process.pid))
            held = held_by([server.process.pid, *ranks])
            self.assertGreater(len(listeners(held)), 2)
            self.assertLessEqual({address for address, _ in listeners(held)}, LOOPBACK)
            yield server, ranks
            server.process.wait(120)
            wait_until(lambda: not any(map(is_running, ranks)))
            socket.create_server((HOST, server.port)).close()
            self.assertEqual([name for name in held if name.startswith("/dev/shm/") and Path(name).exists()], [])
            self.assertEqual([path for path in Path(folder).rglob("*") if not path.is_dir()], [])

    def test_every_rank_is_profiled_and_a_stopped_one_trips_the_watchdog(self):
        flags = "--watchdog-timeout", 8, "--decode-log-interval", 2
        with self.doomed_server(*flags) as (server, ranks), tempfile.TemporaryDirectory() as traces:
            server.post("/start_profile", {"output_dir": traces, "num_steps": 1})
            server.post("/generate", greedy([5, 6], 3, routed_dp_rank=1))
            names = sorted(path.name.partition("-TP-")[2] for path in Path(traces).iterdir())
            self.assertEqual(names, ["0.trace.json.gz", "1.trace.json.gz"])
            wait_until(lambda: "Status: running" in server.log())

            os.kill(ranks[1], signal.SIGSTOP)
            wait_until(lambda: server.request("GET", "/health").status == 503)
            self.assertEqual(server.process.wait(120), 1)
            self.assertRegex(server.log(), r"(?s)stack of rank 0:.*event_loop.*stack of rank 1:.*event_loop")

    def test_junk_on_any_listener_is_dropped_and_a_killed_rank_takes_the_rest_with_it(self):
        with self.doomed_server() as (server, ranks):
            ask = greedy([5, 6], 3, routed_dp_rank=1)
            before = server.post("/generate", ask)["output_ids"]
            for (_, port), junk in itertools.product(listeners(held_by([server.process.pid, *ranks])), JUNK):
                with socket.create_connection((HOST, int(port, 16))) as connection:
                    connection.sendall(junk)
            server.get("/health")
            self.assertEqual(server.post("/generate", ask)["output_ids"], before)

            stream = server.stream("/generate", greedy([5, 6], 1000))
            next(stream)
            os.kill(ranks[1], signal.SIGKILL)
            error = list(stream)[-1]["error"]
            self.assertEqual(error["code"], 503)
            self.assertIn("rank 1 was ended by signal 9", error["message"])
            self.assertEqual(server.process.wait(120), 1)


class TestDivergence(unittest.TestCase):
    def test_a_rank_that_draws_another_token_stops_the_server_and_is_named(self):
        env = scheduler_env("diverging_scheduler")
        with serve("--tp-size", 2, env=env) as server:
            request = greedy([5, 6], 3)
            request["sampling_params"]["logit_bias"] = {TRIGGER: -100}
            server.post("/generate", request)
            request["sampling_params"]["logit_bias"] = {TRIGGER: 100}
            response = server.request("POST", "/generate", request)
            self.assertEqual((response.status, server.process.wait(120)), (503, 1))
            self.assertIn("rank 1 has drawn other tokens than rank 0", server.log())


if __name__ == "__main__":
    unittest.main()
