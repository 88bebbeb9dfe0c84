"""The native routes over real HTTP, with the parrot for a scheduler."""

import asyncio
import contextlib
import http.client
import json
import re
import unittest
from concurrent.futures import ThreadPoolExecutor

from benchmark.load_client import random_prompts, run_load
from sgl_engram.entrypoints.http.app import ROUTES
from sgl_engram.entrypoints.http.bodies import MAX_BODY_BYTES
from sgl_engram.entrypoints.http.openai_completions import CompletionRequest
from sgl_engram.frontend.requests import Prompt, SamplingOptions
from testkit.fixtures import REPOSITORY
from testkit.parrot_scheduler import ENVIRONMENT, POOL_TOKENS
from testkit.processes import wait_until
from testkit.registry import register_cpu_ci
from testkit.server import HOST, launch_server

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

STALLED = {"input_ids": [5, 6, 7], "cache_salt": "stall"}


def ids(*tokens, **options):
    return {"input_ids": list(tokens), "sampling_params": options}


class RoutesTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(launch_server("--served-model-name", "polly", env=ENVIRONMENT))
        cls.pool = cls.enterClassContext(ThreadPoolExecutor(2))

    def tearDown(self):
        self.wait_for_running(0)
        self.assertNotIn("Traceback", self.server.log())

    def wait_for_running(self, count):
        wait_until(lambda: self.server.load()["num_running_reqs"] == count)

    @contextlib.contextmanager
    def unread_request(self, body):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.server.port, timeout=60)) as connection:
            connection.request("POST", "/generate", json.dumps(body))
            yield connection

    def test_post_put_and_a_body_as_an_editor_saves_it(self):
        body = json.dumps({"text": "héllo\0 ", "sampling_params": {"stop": "lo\0 h"}}, indent=1, ensure_ascii=False)
        for method in ("POST", "PUT"):
            response = self.server.request(method, "/generate", body.replace("\n", "\r\n").encode("utf-8-sig"))
            self.assertEqual(response.json()["text"], "hél")

    def test_a_streamed_batch_is_cumulative_and_indexed(self):
        latest = {}
        for event in self.server.stream("/generate", {"input_ids": [[5, 6], [7]], "sampling_params": {"n": 2}}):
            self.assertEqual(len(event["output_ids"]), event["meta_info"]["completion_tokens"])
            latest[event["index"]] = event["output_ids"]
        self.assertEqual(latest, {0: [5, 6] * 64, 1: [6, 5] * 64, 2: [7] * 128, 3: [7] * 128})

    def test_a_failure_is_a_500_or_an_error_event(self):
        body = {"input_ids": [5], "cache_salt": "fail"}
        response = self.server.request("POST", "/generate", body)
        self.assertEqual((response.status, response.json()["error"]["message"]), (500, "The parrot failed."))
        self.assertEqual(list(self.server.stream("/generate", body))[-1], response.json())

    def test_refusals_have_a_status_and_a_message(self):
        for method, path, body, status, cause in (
            ("POST", "/generate", b"{", 400, "not valid JSON"),
            ("POST", "/generate", b'{"text": "\xff"}', 400, "not UTF-8: invalid start byte at byte 10"),
            ("POST", "/generate", b"[" * 100_000, 400, "not valid JSON"),
            ("POST", "/generate", [], 400, "JSON object"),
            ("POST", "/generate", ids(9999) | {"stream": True}, 400, "9999"),
            ("POST", "/generate", iter([b" " * 2**20] * 33), 413, str(MAX_BODY_BYTES)),
            ("GET", "/generate", None, 405, "GET /generate"),
            ("GET", "/nowhere", None, 404, "/nowhere"),
            ("POST", "/abort_request", {"rid": ""}, 400, "abort_all"),
            ("POST", "/pause_generation", {"mode": "nap"}, 400, "nap"),
            ("GET", "/flush_cache?timeout=soon", None, 400, "timeout"),
            ("POST", "/tokenize", {"messages": [{"role": "bard"}]}, 400, "messages"),
            ("POST", "/detokenize", {"tokens": [1, [2]]}, 400, "mixture"),
            ("POST", "/detokenize", {"tokens": [9999]}, 400, "9999"),
        ):
            connection = http.client.HTTPConnection(HOST, self.server.port, timeout=60)
            with self.subTest(cause), contextlib.closing(connection):
                connection.request(method, path, json.dumps(body) if isinstance(body, dict | list) else body)
                response = connection.getresponse()
                self.assertEqual(response.status, status)
                self.assertIn(cause, json.load(response)["error"]["message"])

    def test_a_body_that_is_declared_too_large_is_refused_unread(self):
        response = self.server.request("POST", "/generate", b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})
        self.assertEqual(response.status, 413)

    def test_disconnecting_aborts(self):
        for stream in (False, True):
            with self.unread_request(STALLED | {"stream": stream, "sampling_params": {"n": 2}}):
                self.wait_for_running(2)
            self.wait_for_running(0)

    def test_a_reader_who_stops_holds_nobody_up_and_gets_merged_events(self):
        body = ids(5, max_new_tokens=4000) | {"stream": True, "return_logprob": True, "top_logprobs_num": 20}
        with self.unread_request(body | {"priority": 10}) as connection:
            response = connection.getresponse()
            self.assertEqual(self.server.post("/generate", ids(6, max_new_tokens=2))["output_ids"], [6, 6])
            self.wait_for_running(0)
            *events, _, _ = response.read().split(b"\n\n")
        self.assertLess(len(events), 200)  # of 400 steps
        self.assertEqual(json.loads(events[-1].removeprefix(b"data: "))["output_ids"], [5] * 4000)

    def test_abort_request_and_flush_cache(self):
        for abort in ({"rid": "job"}, {"abort_all": True}):
            reply = self.pool.submit(self.server.post, "/generate", STALLED | {"rid": "job-7"})
            self.wait_for_running(1)
            self.server.post("/abort_request", {"rid": "other"})
            self.assertEqual(self.server.request("GET", "/flush_cache").status, 400)
            patient_flush = self.pool.submit(self.server.post, "/flush_cache?timeout=60")
            self.server.post("/abort_request", abort)
            self.assertEqual(reply.result()["meta_info"]["finish_reason"]["type"], "abort")
            self.assertTrue(patient_flush.result()["success"])

    def test_pause_and_continue(self):
        aborted = self.pool.submit(self.server.post, "/generate", STALLED)
        self.wait_for_running(1)
        self.server.post("/pause_generation")
        self.assertEqual(aborted.result()["meta_info"]["finish_reason"]["type"], "abort")
        held = self.pool.submit(self.server.post, "/generate", ids(5, max_new_tokens=2))
        self.wait_for_running(1)
        self.server.post("/pause_generation", {"mode": "in_place"})
        self.server.get("/health_generate")
        self.assertFalse(held.done())
        self.server.post("/continue_generation")
        self.assertEqual(held.result()["output_ids"], [5, 5])

    def test_health_checks_are_empty_and_one_generates(self):
        for path, steps in (("/ready", 0), ("/health", 0), ("/health_generate", 1)):
            before = self.server.load()["num_steps"]
            response = self.server.request("GET", path)
            self.assertEqual(
                (response.status, response.body, self.server.load()["num_steps"] - before), (200, b"", steps)
            )

    def test_tokenize_and_detokenize(self):
        texts = ["héllo", "<｜begin▁of▁sentence｜>a"]
        batch = self.server.post("/v1/tokenize", {"prompt": texts})
        self.assertEqual((batch["tokens"][1][0], batch["count"][1]), (0, 2))
        single = {"tokens": batch["tokens"][0], "count": batch["count"][0], "max_model_len": 16384}
        self.assertEqual(self.server.post("/tokenize", {"prompt": texts[0]}), single)
        self.assertEqual(self.server.post("/v1/detokenize", batch | {"skip_special_tokens": False})["text"], texts)
        self.assertEqual(self.server.post("/detokenize", {"tokens": batch["tokens"][1]}), {"text": "a", "prompt": "a"})

    def test_info(self):
        model, server = self.server.get("/get_model_info"), self.server.get("/get_server_info")
        self.assertEqual((model["served_model_name"], model["architectures"]), ("polly", ["DeepseekV41ForCausalLM"]))
        resolved = [server[name] for name in ("device", "context_length", "max_total_num_tokens", "page_size")]
        self.assertEqual(resolved, ["cpu", 16384, POOL_TOKENS, 64])
        for_trainers = [server[name] for name in ("enable_memory_saver", "gpu_id_step", "dp_size", "pp_size")]
        self.assertEqual(for_trainers, [False, 1, 1, 1])

    def test_the_load_client_counts_tokens_and_reports_refusals(self):
        report = asyncio.run(run_load(self.server.url, random_prompts(6, 10, 1024), 50, concurrency=3))
        self.assertEqual((report.requests, report.output_tokens, report.cached_tokens), (6, 300, 6))
        with self.assertRaisesRegex(RuntimeError, "9999"):
            asyncio.run(run_load(self.server.url, [[9999]], 1, 1))

    def test_the_docs_list_every_route_and_field(self):
        text = "".join((REPOSITORY / "docs" / page).read_text() for page in ("api.md", "operations.md"))
        listed = set(re.findall(r"`(/[/\w.{}]+|\w+)", text))
        routes = {path.replace(":path", "") for paths, *_ in ROUTES for path in paths.split()}
        names = {name for kind in (Prompt, SamplingOptions, CompletionRequest) for name in kind.__struct_fields__}
        self.assertEqual((names | routes) - listed, set())


class IdsOnlyTest(unittest.TestCase):
    def test_incremental_ids_without_a_tokenizer(self):
        with launch_server("--skip-tokenizer-init", "--incremental-streaming-output", env=ENVIRONMENT) as server:
            events = list(server.stream("/generate", ids(5, 6, max_new_tokens=100)))
            self.assertEqual([token for event in events for token in event["output_ids"]], [5, 6] * 50)
            choice = server.post("/v1/completions", {"prompt": [5, 6], "max_tokens": 3})["choices"][0]
            self.assertEqual(choice["token_ids"], [5, 6, 5])
            for path, body in (("/tokenize", {"prompt": "a"}), ("/v1/completions", {"prompt": [5], "echo": True})):
                self.assertIn("needs a tokenizer", server.request("POST", path, body).json()["error"]["message"])


if __name__ == "__main__":
    unittest.main()
