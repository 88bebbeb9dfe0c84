"""Oversized and odd requests over real HTTP, to a Llama with a SentencePiece tokenizer and the parrot for a model."""

import socket
import sys
import tempfile
import unittest
from pathlib import Path

from sgl_engram.entrypoints.http.connection import MAX_HEAD_BYTES
from sgl_engram.entrypoints.http.json_body import MAX_CONTAINERS, MAX_STRINGS
from sgl_engram.frontend.tokenizer import MAX_TOKENS
from testkit.chat import tool, user
from testkit.fixtures import TINY_CHECKPOINT
from testkit.parrot_scheduler import ENVIRONMENT
from testkit.registry import register_cpu_ci
from testkit.server import HOST, launch_command, launch_server
from testkit.text_models import EOS, write_text_model

register_cpu_ci(est_time=6, suite="base-a-test-cpu")

HELLO = {"messages": [user("Hello")]}


class ServedCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = write_text_model(Path(cls.enterClassContext(tempfile.TemporaryDirectory())), "sentencepiece")
        cls.server = cls.enterClassContext(launch_server(model=folder, env=ENVIRONMENT))


class LimitsTest(ServedCase):
    def test_each_limit_is_named(self):
        for path, body, status, cause in (
            ("/generate", {"x": [[]] * MAX_CONTAINERS}, 413, "arrays and objects"),
            ("/generate", {"x": [""] * MAX_STRINGS}, 413, "strings"),
            ("/generate", {"text": ["a"] * 16385}, 400, "16384 prompts"),
            ("/generate", {"text": "a", "sampling_params": {"n": 1025}}, 400, "<= 1024"),
            ("/generate", {"text": "a", "sampling_params": {"stop": ["a"] * 65}}, 400, "<= 64"),
            ("/generate", {"text": "a", "sampling_params": {"json_schema": " " * 1000001}}, 400, "1000000 characters"),
            ("/generate", {"text": "a", "bootstrap_room": [1] * 65537}, 400, "<= 65536"),
            ("/generate", b'{"x":' + b"[" * 1024 + b"]" * 1024 + b"}", 400, "depth"),
            ("/tokenize", {"prompt": ["漢" * 100] * (MAX_TOKENS // 299)}, 400, f"{MAX_TOKENS} tokens"),
            ("/detokenize", {"tokens": [[5] * (MAX_TOKENS // 2)] * 2 + [[5]]}, 400, f"{MAX_TOKENS} ids"),
            ("/v1/chat/completions", HELLO | {"tools": [tool("f", {"title": "a" * 2**22})]}, 400, "4194304 bytes"),
        ):
            with self.subTest(cause):
                response = self.server.request("POST", path, body)
                self.assertEqual(response.status, status)
                self.assertIn(cause, response.json()["error"]["message"])

    def test_brackets_and_quotes_inside_texts_do_not_count(self):
        self.server.post("/generate", {"x": ["\\", '\\"[{' * MAX_CONTAINERS], "text": "a"})

    def test_endless_headers_are_cut_off(self):
        with socket.create_connection((HOST, self.server.port), timeout=60) as connection:
            connection.sendall(b"GET /ready HTTP/1.1\r\nx: ".ljust(MAX_HEAD_BYTES + 1, b"a"))
            self.assertRegex(connection.makefile("rb").read(), b"(?s)^HTTP/1.1 400.*headers are larger")

    def test_chat_and_completions_put_the_spaces_where_they_belong(self):
        tokens = self.server.post("/tokenize", {"prompt": "Hello there 🦜", "add_special_tokens": False})["tokens"]
        script = {"cache_salt": "say " + " ".join(map(str, [*tokens, EOS]))}
        chunks = self.server.stream("/v1/chat/completions", HELLO | script)
        self.assertEqual("".join(c["choices"][0]["delta"].get("content") or "" for c in chunks), "Hello there 🦜")
        body = {"prompt": "Hello there", "echo": True, "logprobs": 0}
        (choice,) = self.server.post("/v1/completions", body | script)["choices"]
        self.assertEqual(choice["text"], "Hello there Hello there 🦜")
        places = dict(zip(choice["logprobs"]["text_offset"], choice["logprobs"]["tokens"]))
        self.assertEqual([places[5], places[17]], [" there", " there"])


class ConnectionsTest(unittest.TestCase):
    def test_silent_ones_make_room_at_the_hard_limit_on_open_files(self):
        serve = [sys.executable, "-m", "sgl_engram.launch_server", TINY_CHECKPOINT, "--port", 0]
        limited = ["sh", "-c", 'ulimit -Sn 64; ulimit -Hn 256; exec "$@"', "sh", *serve]
        with launch_command(limited, ENVIRONMENT) as server:
            events = server.stream("/generate", {"input_ids": [5], "cache_salt": "stall"})
            next(events)
            silent = [self.enterContext(socket.create_connection((HOST, server.port), 60)) for _ in range(300)]
            server.post("/abort_request", {"abort_all": True})
            self.assertEqual(list(events)[-1]["meta_info"]["finish_reason"]["type"], "abort")
            self.assertEqual(silent[0].recv(1), b"")
            silent[200].sendall(b"GET /ready HTTP/1.1\r\n\r\n")  # more stay than the soft limit would allow
            self.assertEqual(silent[200].makefile("rb").readline(), b"HTTP/1.1 200 OK\r\n")


if __name__ == "__main__":
    unittest.main()
