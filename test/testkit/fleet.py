"""Real prefill and decode servers on loopback, behind SGLang's router or with the test standing in for it."""

import contextlib
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from testkit.processes import wait_until
from testkit.replies import serve
from testkit.server import HOST, Server, free_ports, launch_process

MODEL = "tiny"
_BUSY = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens", "num_handoffs")


def half(mode, *flags, **options):
    """A context that yields the server. With nixl, a server on loopback keeps UCX to loopback too."""
    common = ("--served-model-name", MODEL, "--disaggregation-bootstrap-port", 0, "--enable-return-routed-experts")
    return serve("--disaggregation-mode", mode, *common, *flags, **options)


def start_together(enter, *contexts):
    """`enter` is an exit stack's `enter_context`, or a test class's `enterClassContext`."""
    with ThreadPoolExecutor(len(contexts)) as pool:
        return list(pool.map(enter, contexts))


def bootstrap_port(prefill):
    return int(re.search(r"awaited on port (\d+)", prefill.log())[1])


def wait_until_idle(*servers):
    wait_until(lambda: not any(state[name] for state in map(Server.load, servers) for name in _BUSY), 30)
    for server in servers:
        assert "Traceback" not in server.log(), server.log()


@dataclass(frozen=True)
class Pair:
    """Sends each request to both halves, as a router does."""

    prefill: Server
    decode: Server

    def booked(self, body):
        address = {"bootstrap_host": HOST, "bootstrap_port": bootstrap_port(self.prefill)}
        return address | {"bootstrap_room": random.getrandbits(63)} | body

    def both(self, path, body, decode_only=None):
        """The two responses, prefill's first."""
        body = self.booked(body)
        with ThreadPoolExecutor(1) as pool:
            stub = pool.submit(self.prefill.request, "POST", path, body)
            reply = self.decode.request("POST", path, body | (decode_only or {}))
            return stub.result(), reply

    def post(self, path, body):
        stub, reply = self.both(path, body)
        assert (stub.status, reply.status) == (200, 200), (stub, reply)
        return reply.json()

    def post_together(self, path, bodies):
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(lambda body: self.post(path, body), bodies))


def pd_workers(prefills, decodes):
    """The router's flags for these servers."""
    return [
        "--pd-disaggregation",
        *(part for server in prefills for part in ("--prefill", server.url, bootstrap_port(server))),
        *(part for server in decodes for part in ("--decode", server.url)),
    ]


@contextlib.contextmanager
def launch_router(*flags, groups=None):
    """Yields a `Server` for the router, once it has found all its workers healthy, or with --dp-aware all `groups`."""
    port, metrics_port = free_ports(2)
    listeners = ("--host", HOST, "--port", port, "--prometheus-host", HOST, "--prometheus-port", metrics_port)
    quick = ("--disable-tokenizer-autoload", "--worker-startup-check-interval", 1, "--policy", "round_robin")
    quick += ("--log-level", "warn")
    command = [str(part) for part in (sys.executable, "-m", "smg.launch_router", *listeners, *quick, *flags)]
    with launch_process(command) as (process, log_path):
        router = Server(process, port, log_path)
        expected = groups or sum(part.startswith("http://") for part in command)
        wait_until(lambda: healthy_workers(router) == expected, 120)
        yield router


def healthy_workers(router):
    assert router.process.poll() is None, router.log()
    with contextlib.suppress(ConnectionError):
        return sum(worker["is_healthy"] for worker in router.get("/workers")["workers"])
    return 0
