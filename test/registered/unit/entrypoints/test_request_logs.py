"""The trace that requests leave, the API's description, and HTTPS."""

import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import unittest

import httpx2

from sgl_engram.entrypoints.http.app import ROUTES
from sgl_engram.entrypoints.http.openapi import BODIES
from testkit.fixtures import TINY_CHECKPOINT
from testkit.parrot_scheduler import ENVIRONMENT
from testkit.processes import wait_until
from testkit.registry import register_cpu_ci
from testkit.server import HOST, launch_process, launch_server

register_cpu_ci(est_time=6, suite="base-a-test-cpu")

SERVE = [sys.executable, "-m", "sgl_engram.launch_server", TINY_CHECKPOINT, "--port", 0]


class DefaultLogTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(launch_server("--api-key", "sesame", env=ENVIRONMENT))
        client = httpx2.Client(base_url=cls.server.url, headers={"x-api-key": "sesame"}, trust_env=False, timeout=60)
        cls.client = cls.enterClassContext(client)

    def lines(self, identity):
        return "\n".join(line for line in self.server.log().splitlines() if f"Request {identity}," in line)

    def post(self, identity, path, body, **headers):
        return self.client.post(path, json=body, headers={"x-request-id": identity} | headers)

    def test_an_id_is_echoed_or_made(self):
        for path, body in (("/generate", {"text": "a"}), ("/generate", {"text": "a", "stream": True}), ("/none", {})):
            self.assertEqual(self.post("mine-1", path, body).headers["x-request-id"], "mine-1")
        for odd in ("", "two words", "x" * 300):
            self.assertRegex(self.post(odd, "/generate", {}).headers["x-request-id"], "^[0-9a-f]{32}$")

    def test_a_refusal_has_its_cause_and_a_success_no_line(self):
        self.post("fine", "/generate", {"text": "a"})
        self.post("empty", "/generate", {})
        self.post("forged", "/x%0Aforged line", {})
        self.assertRegex(self.lines("empty"), "WARNING.*POST '/generate' from 127.0.0.1: 400.*exactly one of `text`")
        self.assertEqual(self.lines("fine"), "")
        self.assertNotRegex(self.server.log(), "(?m)^forged")

    def test_a_failure_within_a_stream_has_both_ids(self):
        body = {"text": "a", "cache_salt": "fail", "rid": "r\n1", "stream": True}
        self.assertEqual(self.post("broken", "/generate", body).status_code, 200)
        self.assertRegex(self.lines("broken"), r"ERROR.*rid 'r\\n1', failed with 500: \w+")

    def test_neither_prompts_nor_keys_are_logged(self):
        self.post("quiet", "/generate?key=private", {"text": "private"}, **{"x-api-key": "private"})
        for path, body in (
            ("/generate", {"text": "private", "cache_salt": "fail"}),
            ("/generate", {"text": "a", "sampling_params": {"regex": "private("}}),
            ("/generate", {"text": "a", "sampling_params": {"stop_regex": "private("}}),
            ("/generate", {"text": "a", "sampling_params": {"ebnf": "root ::= private ("}}),
            ("/generate", {"text": "a", "sampling_params": {"json_schema": {"type": "private"}}}),
            ("/generate", {"text": "<｜deepseek_image｜>", "image_data": f"http://me:private@{HOST}:1/private"}),
            ("/v1/chat/completions", {"messages": [{"role": "it's private", "content": "private"}]}),
        ):
            self.assertGreaterEqual(self.post("quiet", path, body).status_code, 400)
        self.assertGreaterEqual(len(self.lines("quiet").splitlines()), 8)
        self.assertEqual(re.findall(".*(?:private|sesame).*", self.server.log()), [])

    def test_the_description_has_every_route_and_the_fields_of_their_structs(self):
        response = self.client.get("/openapi.json")
        paths, schemas = response.json()["paths"], response.json()["components"]["schemas"]
        self.assertEqual(paths.keys(), {path.replace(":path", "") for names, *_ in ROUTES for path in names.split()})
        self.assertLessEqual(BODIES.keys(), paths.keys())
        self.assertLessEqual(set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)), schemas.keys())
        for path, fields in {
            "/generate": {"text", "sampling_params", "stream"},
            "/v1/chat/completions": {"messages", "max_tokens", "top_p", "cache_salt", "chat_template_kwargs"},
            "/update_weights_from_disk": {"model_path"},
        }.items():
            body = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            self.assertLessEqual(fields, body["properties"].keys())
        self.assertEqual(schemas["SamplingOptions"]["properties"]["n"]["minimum"], 1)


@unittest.skipUnless(shutil.which("openssl"), "needs openssl to make a certificate")
class HttpsTest(unittest.TestCase):
    def test_https_with_every_request_logged(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        key, certificate = f"{folder}/key.pem", f"{folder}/cert.pem"
        make = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}".split()
        subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        flags = "--ssl-keyfile", key, "--ssl-certfile", certificate, "--log-requests", "--log-level-http", "info"
        _, log = self.enterContext(launch_process([*SERVE, *flags], ENVIRONMENT))
        wait_until(lambda: "ready to roll" in log.read_text())
        url = re.search(r"Listening on (https://\S+)", log.read_text())[1]
        body = {"text": "Hello\nthere", "rid": "r", "sampling_params": {"max_new_tokens": 3}}
        trust = ssl.create_default_context(cafile=certificate)
        httpx2.post(f"{url}/generate", json=body, headers={"x-request-id": "7"}, verify=trust, trust_env=False)
        expected = (
            r"(?s)Request 7: .*Hello\\nthere.*Request 7, rid 'r', ended \(length\): \d+ \+ 3.*Request 7, POST.* 200"
        )
        self.assertRegex(log.read_text(), expected)

    def test_a_bad_certificate_stops_the_launch(self):
        with launch_process([*SERVE, "--ssl-certfile", __file__], ENVIRONMENT) as (process, log):
            self.assertEqual(process.wait(), 1)
            self.assertRegex(log.read_text(), "^error: --ssl-certfile.*cannot load")


if __name__ == "__main__":
    unittest.main()
