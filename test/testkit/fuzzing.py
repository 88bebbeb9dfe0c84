"""Fuzzing every route of a real server, beside a stream whose tokens must not change."""

import contextlib
import json
import re
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sgl_engram.configs.flags import PROFILE_FOLDER
from sgl_engram.configs.server_args import NANO_PATH
from sgl_engram.entrypoints.http.access import Access
from sgl_engram.entrypoints.http.app import ROUTES
from testkit.fuzz_bodies import GENERATING, Bodies, form_of
from testkit.processes import wait_until
from testkit.server import HOST, launch_server

FLAGS = ("--enable-metrics", "--context-length", 600, "--weight-update-timeout", 1)
FLAGS += ("--max-total-tokens", 4096, "--max-running-requests", 8)
REAL_MODEL = ("--dtype", "float32", "--speculative-algorithm", "DSPARK", "--enable-return-routed-experts")
QUERIES = ["", "", "?timeout=0.001", "?timeout=-1", "?timeout=nan", "?timeout=%ff&timeout=", "?include=%00", "?a" * 999]
HEADERS = [{}] * 9 + [{"Host": "["}, {"Host": "é:x/"}, {"Content-Type": "\xff"}, {"Expect": "100-continue"}]
HEALTHY = {
    "rid": "healthy",
    "text": "The owl is awake, and",
    "sampling_params": {"max_new_tokens": 24, "ignore_eos": True, "temperature": 1.5, "sampling_seed": 1},
}
SERVER_FAULT = re.compile(rb'"(status_)?code":5\d\d|"(api|server|overloaded)_error"')


def fuzz(*flags, cases, admin_cases, seed=0, model=NANO_PATH, env=None):
    """Returns a line for each fault."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        held = stack.enter_context(socket.socket())  # bound and not listening, so that it refuses whoever dials it
        held.bind((HOST, 0))
        (folder / "file").touch()
        paths = [str(folder / name) for name in ("", "file", "absent", "file/below", "é\0")]
        places = dict.fromkeys(("master_address", "bootstrap_host"), (HOST,))
        places |= dict.fromkeys(("master_port", "bootstrap_port"), (held.getsockname()[1],))
        places |= {"model_path": [*paths, str(model)], "output_dir": paths}
        env = {PROFILE_FOLDER: str(folder)} | (env or {})
        campaign = Campaign(stack.enter_context(launch_server(*FLAGS, *flags, model=model, env=env)), seed, places)
        campaign.run(cases, admin=False)
        campaign.run(admin_cases, admin=True)
        unserved = {path for path, _ in campaign.statuses if form_of(path) in GENERATING}
        unserved -= {path for path, status in campaign.statuses if status == 200}
        return campaign.faults + [f"No request got through {path}." for path in unserved]


class Campaign:
    def __init__(self, server, seed, places):
        self.faults, self.statuses = [], set()
        self._server, self._bodies = server, Bodies(seed, places)
        self._expected = server.post("/generate", HEALTHY)["output_ids"]

    def run(self, cases, admin):
        """Every route gets a request, and those with bodies of their own get most."""
        routes = [
            (path, methods.split())
            for paths, methods, access, _ in ROUTES
            for path in paths.split()
            if (access is Access.ADMIN) == admin
        ]
        weights = [60 if form_of(path) in GENERATING else 10 if form_of(path) else 1 for path, _ in routes]
        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            streaming = pool.submit(self._stream_until, done, may_be_aborted=admin)
            try:
                for path, methods in routes + self._bodies.random.choices(routes, weights, k=cases):
                    self._try(path, methods)
                    for undoing in ("/end_weight_update", "/continue_generation", "/stop_profile") * admin:
                        self._server.request("POST", undoing)
            finally:
                done.set()
            streaming.result()
        wait_until(lambda: not any(load["num_reqs"] for load in self._server.get("/get_load")))
        if traceback := re.search(r"Traceback(.*\n){0,60}", self._server.log()):
            self.faults.append(traceback[0])

    def _try(self, path, methods):
        pick, body = self._bodies.random.choice, self._bodies.draw(path)
        response = self._server.request(pick(methods), path + pick(QUERIES), body, headers := pick(HEADERS))
        names_an_id = "{" in path or path.startswith("/v1/responses")
        refusals = [400, 413, *[403] * ("Host" in headers), *[404] * names_an_id]
        self.statuses.add((path, response.status))
        if fault := _fault(response, refusals):
            self.faults.append(f"{path} {fault}: {response.body[-300:]} for {body[:2000]}")

    def _stream_until(self, done, may_be_aborted):
        while True:
            *_, last = self._server.stream("/generate", HEALTHY)
            was_cut = may_be_aborted and last["meta_info"]["finish_reason"]["type"] == "abort"
            if last.get("output_ids") != self._expected[: len(last["output_ids"]) if was_cut else None]:
                self.faults.append(f"The healthy stream gave {last}, not {self._expected}")
            if done.is_set():
                return


def _fault(response, refusals):
    if response.status in refusals:
        return None if response.json()["error"]["message"] else "named no cause"
    if response.status != 200 or SERVER_FAULT.search(response.body):
        return f"failed with {response.status}"
    if response.body.startswith((b"data: ", b"event: ")):
        *events, last = re.findall(rb"^data: (.*)", response.body, re.MULTILINE)
        list(map(json.loads, events))
        if not re.search(rb'^\[DONE\]|"type":"(message_stop|error|response.(completed|incomplete|failed))"', last):
            return "broke off its stream"
    return None
