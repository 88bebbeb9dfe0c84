"""A real server on a free loopback port, and a small client for it that needs only the standard library."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sgl_engram.entrypoints.scheduler_main import SUBSTITUTE_VARIABLE
from testkit.fixtures import TINY_CHECKPOINT

HOST = "127.0.0.1"
_PATIENCE = 600  # seconds; a first start on a GPU compiles kernels
_LOG_LINES_SHOWN = 80


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    port: int
    log_path: Path

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def log(self):
        return self.log_path.read_text(errors="replace")

    def load(self):
        """The scheduler's counts of requests, tokens and steps."""
        return self.get("/server_info")["internal_states"][0]

    def request(self, method, path, body=None, headers=None):
        """Whatever the server answers. `body` is sent as JSON, unless it is bytes."""
        with self._exchange(method, path, body, headers) as response:
            return Response(response.status, response.read())

    def get(self, path):
        """The JSON of a reply that must be a 200, or None if it is not JSON."""
        return self._expect_success("GET", path, None)

    def post(self, path, body=None):
        """Like `get`."""
        return self._expect_success("POST", path, body)

    def post_together(self, path, bodies):
        """Sends each body on its own connection, all at once. The replies come back in order."""
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(lambda body: self.post(path, body), bodies))

    def stream(self, path, body, ends_with_done=True, keep_alives=False):
        """Yields the JSON of each event before `[DONE]`. Closing the generator disconnects.

        A slow machine adds keep-alive events to /generate, so those before the first token are left out by default.
        """
        with self._exchange("POST", path, {**body, "stream": True}, None) as response:
            assert response.status == 200, f"{path} answered {response.status}: {response.read()!r}"
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    info = (event := json.loads(line.removeprefix(b"data: "))).get("meta_info")
                    if keep_alives or not info or info["completion_tokens"] or info["finish_reason"]:
                        yield event
            assert not ends_with_done, f"the stream ended without [DONE]\n{_tail(self.log_path)}"

    def _expect_success(self, method, path, body):
        with self._exchange(method, path, body, None) as response:
            content = response.read()
            assert response.status == 200, f"{path} answered {response.status}: {content!r}\n{_tail(self.log_path)}"
            return json.loads(content) if "json" in response.getheader("Content-Type", "") else None

    @contextlib.contextmanager
    def _exchange(self, method, path, body, headers):
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=_PATIENCE)) as connection:
            try:
                connection.request(method, path, payload, {"Content-Type": "application/json", **(headers or {})})
                with connection.getresponse() as response:
                    yield response
            except (OSError, http.client.HTTPException) as error:
                error.add_note(_tail(self.log_path))
                raise


def launch_server(*flags, model=TINY_CHECKPOINT, env=None, python=sys.executable):
    """Yields a healthy `Server` and ends it afterwards. In `setUpClass`, pass this to `cls.enterClassContext`."""
    return launch_command(_command(python, model, "--host", HOST, "--port", 0, *flags), env)


@contextlib.contextmanager
def launch_command(command, env=None):
    with launch_process(command, env) as (process, log_path):
        try:
            yield _wait_until_healthy(process, log_path)
        finally:
            _end(process)


def scheduler_env(module):
    """The environment in which a server runs that module of `testkit` as its scheduler."""
    return {SUBSTITUTE_VARIABLE: f"testkit.{module}", "PYTHONPATH": os.pathsep.join(sys.path)}


def two_machines():
    """The flags with which a server and a `launch_second_machine`, of one rank each, meet on loopback."""
    return "--tp-size", 2, "--nnodes", 2, "--dist-init-addr", f"{HOST}:{free_ports(1)[0]}"


def launch_second_machine(*flags, model=TINY_CHECKPOINT, env=None):
    """Yields its process and its log's path at once, since it cannot get ready alone."""
    return launch_process(_command(sys.executable, model, "--node-rank", 1, *flags), env)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def launch_process(command, env=None):
    """Yields the process and its log's path, and kills it afterwards."""
    with tempfile.NamedTemporaryFile(prefix="sgl-engram-", suffix=".log") as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env={"OMP_NUM_THREADS": "1", **os.environ, **(env or {})},  # threads only slow a tiny model down
        )
        try:
            yield process, Path(log.name)
        finally:
            process.kill()
            process.wait()


def _command(python, model, *flags):
    return [python, "-m", "sgl_engram.launch_server", *(["--model-path", model] if model else []), *flags]


def _wait_until_healthy(process, log_path):
    deadline = time.monotonic() + _PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        if listening := re.search(r"Listening on http://[\d.]+:(\d+)\s", log_path.read_text(errors="replace")):
            server = Server(process, int(listening[1]), log_path)
            with contextlib.suppress(ConnectionError):
                if server.request("GET", "/health").status == 200:
                    return server
        time.sleep(0.1)
    raise AssertionError(f"the server did not start (exit status {process.poll()})\n{_tail(log_path)}")


def _tail(log_path):
    lines = log_path.read_text(errors="replace").splitlines()
    return "\n".join(["--- the end of the server's log ---", *lines[-_LOG_LINES_SHOWN:]])


def _end(process):
    process.send_signal(signal.SIGTERM)
    try:
        process.wait(timeout=30)
    except subprocess.TimeoutExpired:
        raise AssertionError("the server ignored SIGTERM for 30 s") from None
