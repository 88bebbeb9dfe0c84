"""Responses that later requests refer to, overflow errors, and the small routes that clients probe."""

import tempfile
import time
import unittest

import openai

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.response_store import ResponseStore
from testkit.agent_scheduler import REASONING, Script, decoded
from testkit.chat import CAMERA, calls, invoke
from testkit.chat_client import ask, events
from testkit.processes import wait_until
from testkit.registry import register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

ROUTE = "/v1/responses"
HI = {"role": "user", "content": "Hi"}
TOOLS = {"tools": [{"type": "function", "name": "camera", "parameters": CAMERA}], "reasoning": {"effort": "high"}}


class RoutesTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.script = Script(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.server = cls.enterClassContext(launch_server("--served-model-name", "a/b", env=cls.script.environment))
        cls.client = cls.enterClassContext(openai.OpenAI(base_url=f"{cls.server.url}/v1", api_key="x", max_retries=0))

    def setUp(self):
        self.script.begin(["Look", "Wait." + calls(*(invoke("camera", gate=gate) for gate in "nsew"))])

    def status(self, method, path, body=None):
        return self.server.request(method, path, body).status

    def assert_continues(self):
        *_, before, latest = self.script.requests()
        known = before["prompt"] + before["reply"]
        self.assertEqual(decoded(latest["prompt"][: len(known)]), decoded(known))

    def test_three_ways_to_continue_give_the_same_prompt(self):
        look = {"role": "user", "content": "Look"}
        for stream in (False, True):
            first = ask(
                self.server, ROUTE, {"input": [look], "include": ["reasoning.encrypted_content"]} | TOOLS, stream
            ).raw
            reasoning, *others = output = first["output"]
            results = [{"type": "function_call_output", "call_id": i["call_id"], "output": "x"} for i in output[2:]]
            references = [{"type": "item_reference", "id": reasoning["id"]}, *({"id": item["id"]} for item in others)]
            sealed = {"type": "reasoning", "summary": [], "encrypted_content": reasoning["encrypted_content"]}
            second = ask(
                self.server, ROUTE, {"previous_response_id": first["id"], "input": results} | TOOLS, stream
            ).raw
            self.assert_continues()
            prompt = self.script.latest_prompt()
            self.assertIn(REASONING, prompt)
            self.assertEqual((second["previous_response_id"], second["store"]), (first["id"], True))
            for items in (references, [sealed, *others]):
                self.server.post(ROUTE, {"input": [look, *items, *results], "store": False} | TOOLS)
                self.assertEqual(self.script.latest_prompt(), prompt)
            third = {"previous_response_id": second["id"], "input": "Thanks"} | TOOLS
            count = self.client.responses.input_tokens.count(**third).input_tokens
            self.assertEqual(self.server.post(ROUTE, third)["usage"]["input_tokens"], count)
            self.assert_continues()

    def test_instructions_are_not_carried_over(self):
        first = self.client.responses.create(model="m", input="Hi", instructions="Be an owl.")
        self.client.responses.create(model="m", input="Again", previous_response_id=first.id)
        self.assertRegex(self.script.latest_prompt(), "^<｜begin▁of▁sentence｜><｜User｜>Hi.*Fine.*Again")

    def test_get_returns_what_was_sent_and_delete_forgets_it(self):
        for stream in (False, True):
            response = ask(self.server, ROUTE, {"input": "Hi", "top_logprobs": 2, "metadata": {"a": "b"}}, stream).raw
            path, reference = f"{ROUTE}/{response['id']}", {"id": response["output"][0]["id"]}
            self.assertEqual(self.server.get(path), response)
            self.assertTrue(self.client.responses.retrieve(response["id"]).output[0].content[0].logprobs)
            self.assertEqual(self.status("GET", f"{path}?stream=true"), 400)
            self.assertEqual(self.server.request("DELETE", path).json()["deleted"], True)
            self.assert_forgotten(response["id"], reference)

    def assert_forgotten(self, key, reference):
        self.assertEqual([self.status(method, f"{ROUTE}/{key}") for method in ("GET", "DELETE")], [404, 404])
        for body in ({"input": "Hi", "previous_response_id": key}, {"input": [HI, reference, HI], "stream": True}):
            reply = self.server.request("POST", ROUTE, body)
            self.assertEqual(reply.status, 404)
            self.assertRegex(reply.json()["error"]["message"], f"{key}|{reference['id']}")

    def test_store_false_keeps_nothing(self):
        response = self.server.post(ROUTE, {"input": "Hi", "store": False, "rid": "mine"} | TOOLS)
        self.assertEqual((response["id"], response["store"]), ("mine", False))
        self.assertIn("encrypted_content", response["output"][0])
        self.assert_forgotten("mine", {"id": response["output"][1]["id"]})

    def test_a_rid_is_no_key_to_the_store(self):
        response = self.server.post(ROUTE, {"input": "Hi", "rid": "guessable"})
        self.assertEqual([self.status("GET", f"{ROUTE}/{key}") for key in ("guessable", response["id"])], [404, 200])

    def test_what_a_client_saw_before_leaving_can_be_referred_to(self):
        stream = events(self.server, ROUTE, {"input": "Hi", "cache_salt": "stall"})
        key = next(stream)["response"]["id"]
        delta = next(event for event in stream if event["type"] == "response.output_text.delta")
        stream.close()
        wait_until(lambda: self.status("GET", f"{ROUTE}/{key}") == 200)
        self.assertEqual(self.server.get(f"{ROUTE}/{key}")["status"], "cancelled")
        self.server.post(ROUTE, {"input": [HI, {"id": delta["item_id"]}, HI]})
        self.assertIn(f"</think>{delta['delta']}", self.script.latest_prompt())

    def test_references_cannot_outgrow_a_body(self):
        self.script.begin(["", "é" * 300])
        (item,) = self.server.post(ROUTE, {"input": "Hi", "priority": 999})["output"]
        self.assertEqual(self.status("POST", ROUTE, {"input": [{"id": item["id"]}] * 60000}), 413)

    def test_every_overflow_is_worded_for_its_protocols_clients(self):
        for text, fields in [("Hi", {"max_tokens": 16384}), ("q z " * 5000, {}), ("x" * 10**6, {})]:
            body = {"messages": [{"role": "user", "content": text}], "input": text} | fields
            for route in ("/v1/chat/completions", "/v1/completions", ROUTE, "/v1/messages"):
                batch = {"prompt": [text] * 2} if route == "/v1/completions" else {}
                reply = self.server.request("POST", route, body | batch)
                error = reply.json()["error"]
                self.assertEqual(reply.status, 400)
                if route == "/v1/messages":
                    self.assertRegex(error["message"], r"^prompt is too long: \d+ tokens > 16384 maximum")
                else:
                    self.assertIn("This model's maximum context length is 16384 tokens", error["message"])
                    self.assertEqual(error["code"], "context_length_exceeded")

    def test_one_model(self):
        self.assertEqual(self.client.models.retrieve("a/b"), self.client.models.list().data[0])
        self.assertEqual(self.status("GET", "/v1/models/a"), 404)

    def test_what_lm_eval_asks_of_a_remote_tokenizer(self):
        info = self.server.get("/tokenizer_info")
        self.assertEqual((info["bos_token"], info["eos_token"]), ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"))
        tokens = self.server.post("/tokenize", {"prompt": "wörld", "add_special_tokens": False})["tokens"]
        self.assertEqual(self.server.post("/detokenize", {"tokens": tokens})["prompt"], "wörld")


class StoreTest(unittest.TestCase):
    def kept(self, store, keys):
        def has(key):
            try:
                return bool((store.item if key.islower() else store.response)(key))
            except RequestError as error:
                self.assertEqual(error.status, 404)
                return False

        return "".join(filter(has, keys))

    def test_when_full_it_forgets_what_was_used_longest_ago(self):
        store, history = ResponseStore(ServerArgs(response_store_mb=1)), (b"x" * 400_000,)
        for key in "AB":
            store.put(key, b"{}", history, {key.lower(): b"{}"})
        store.item("a")
        store.put("C", b"{}", history, {})
        store.put("D", b"{}", history * 3, {})
        self.assertEqual(self.kept(store, "ABCDab"), "BCab")

    def test_it_forgets_what_has_gone_unused(self):
        store = ResponseStore(ServerArgs(response_store_ttl=0.01))
        store.put("A", b"{}", (), {"a": b"{}"})
        time.sleep(0.02)
        self.assertEqual(self.kept(store, "Aa"), "")

    def test_it_can_be_off(self):
        for flags in ({"response_store_mb": 0}, {"disaggregation_mode": "decode"}):
            store = ResponseStore(ServerArgs(**flags))
            store.put("A", b"{}", (), {"a": b"{}"})
            self.assertEqual(self.kept(store, "Aa"), "")


if __name__ == "__main__":
    unittest.main()
