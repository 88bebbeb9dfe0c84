"""Chat, images and constrained output over HTTP, with the real model in float32."""

import copy
import importlib.util
import json
import unittest

import numpy as np

from testkit.chat import CASES, COLOURS, END_THINK, ids, image, tool, user
from testkit.chat_goldens import chat_as_generate, chat_goldens
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import PROMPT_LOGPROBS, ROUTING, assert_exact, fresh_salt, request_for, serve, shortened

register_cpu_ci(est_time=65, suite="base-b-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

GOLDENS = chat_goldens("exact")
FLAGS = ("--page-size", 8, "--enable-return-routed-experts", "--enable-cache-report")
needs_recipe = unittest.skipUnless(importlib.util.find_spec("deepseek_recipe"), "chat needs deepseek-recipe")


class TestSmallChunks(unittest.TestCase):
    """The images span 10-27 in image1, and 10-21 and 25-59 in image2, so edges fall before, inside and after them."""

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve(*FLAGS, "--chunked-prefill-size", 5))

    def check_chat(self, name, new_tokens=4, **fields):
        golden, _, messages = GOLDENS[name]
        golden = shortened(golden, new_tokens)
        request = request_for(golden, **fields)
        reply = chat_as_generate(self.server, messages, request)
        assert_exact(reply, request, golden)
        return reply["meta_info"]["cached_tokens"]

    def test_generate_with_image_data(self):
        for golden, native, _ in GOLDENS.values():
            golden = shortened(golden, 4)
            request = request_for(golden, **PROMPT_LOGPROBS, **ROUTING, **fresh_salt()) | native
            assert_exact(self.server.post("/generate", request), request, golden)

    @needs_recipe
    def test_chat_cold_and_then_cached(self):
        for name, hit in (("chat", 32), ("image1", 40), ("image2", 72)):
            salt = fresh_salt()
            self.assertEqual(self.check_chat(name, 32, **PROMPT_LOGPROBS, **ROUTING, **salt), 0)
            self.assertEqual(self.check_chat(name, **salt), hit)

    @needs_recipe
    def test_hits_that_end_before_between_and_inside_images(self):
        other_text = {"type": "text", "text": "Why?"}
        swapped = GOLDENS["image2"][2][0]["content"]
        for name, part, replacement, hit in [
            ("image1", 2, other_text, 24),
            ("image2", 1, swapped[3], 8),
            ("image2", 3, swapped[1], 24),
            ("image2", 4, other_text, 56),
        ]:
            messages, salt = copy.deepcopy(GOLDENS[name][2]), fresh_salt()
            messages[0]["content"][part] = replacement
            self.server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1, **salt})
            self.assertEqual(self.check_chat(name, **salt), hit)


@needs_recipe
class TestConversations(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve(*FLAGS, "--developer-role", "user"))

    def chat(self, **fields):
        return self.server.post("/v1/chat/completions", {"temperature": 0, "max_tokens": 4} | fields)

    def scores(self, body, **fields):
        """The likeliest tokens at each step, as text and as numbers."""
        (choice,) = self.chat(**body | fresh_salt() | fields, top_logprobs=4)["choices"]
        entries = [entry for step in choice["logprobs"]["content"] for entry in step["top_logprobs"]]
        return [entry["token"] for entry in entries], [entry["logprob"] for entry in entries]

    def test_tool_results_keep_their_images_in_either_order(self):
        in_order, salt = CASES["tool_images_in_order"]["request"], fresh_salt()
        expected = self.scores(in_order, **salt)
        self.assertEqual(self.scores(CASES["tool_images_reversed"]["request"]), expected)
        swapped = copy.deepcopy(in_order)
        north, south = (message["content"] for message in swapped["messages"][2:])
        north[1], south[1] = south[1], north[1]
        # Under the first salt, so that a cache which went by the ids alone would hide the difference.
        self.assertGreater(np.abs(np.subtract(self.scores(swapped, **salt)[1], expected[1])).max(), 1e-2)

    def test_a_dropped_developer_image_leaves_no_trace(self):
        for name in ("developer_dropped_with_image", "developer_dropped_only_image"):
            body = CASES[name]["request"]
            without = body | {"messages": [message for message in body["messages"] if message["role"] != "developer"]}
            self.assertEqual(self.scores(body), self.scores(without))

    def test_an_upload_stands_for_its_image(self):
        def body(url):
            return {"messages": [{"role": "user", "content": [image(url, uuid="flag")]}], "cache_salt": "uploads"}

        uploaded = self.chat(**body(COLOURS["red"]))
        again = self.chat(**body(None))
        self.assertEqual(again["choices"], uploaded["choices"])
        self.assertEqual(
            again["usage"]["prompt_tokens_details"]["cached_tokens"], again["usage"]["prompt_tokens"] // 8 * 8
        )

    def test_a_schema_binds_the_answer_after_a_budget_of_reasoning(self):
        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
        wanted = {"type": "json_schema", "json_schema": {"schema": schema | {"additionalProperties": False}}}
        thinking = {"type": "enabled", "budget_tokens": 3}
        reply = self.chat(
            messages=[user("Well?")], thinking=thinking, response_format=wanted, max_tokens=200, return_token_ids=True
        )
        (choice,) = reply["choices"]
        self.assertIn(json.loads(choice["message"]["content"]), ({"ok": True}, {"ok": False}))
        self.assertEqual((choice["token_ids"].index(END_THINK), reply["usage"]["reasoning_tokens"]), (3, 4))

    def test_a_named_call_is_made_after_thinking(self):
        parameters = {"type": "object", "properties": {"gate": {"enum": ["north", "south"]}}, "required": ["gate"]}
        tools = [tool("radio"), tool("camera", parameters)]
        fields = {"tools": tools, "tool_choice": tools[1], "reasoning_effort": "low", "thinking_budget": 2}
        (choice,) = self.chat(messages=[user("Look.")], max_tokens=200, **fields)["choices"]
        (call,) = choice["message"]["tool_calls"]
        self.assertEqual((choice["finish_reason"], choice["message"]["content"]), ("tool_calls", None))
        self.assertEqual(call["function"]["name"], "camera")
        self.assertIn(json.loads(call["function"]["arguments"])["gate"], ("north", "south"))

    def test_raw_prompts_take_grammars_too(self):
        options = {"temperature": 0, "max_new_tokens": 20, "regex": "[xy]{3}"}
        reply = self.server.post("/generate", {"input_ids": ids("Hi"), "sampling_params": options})
        self.assertRegex(reply["text"], "^[xy]{3}$")
        wanted = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a", "b"]}}}
        reply = self.server.post("/v1/completions", {"prompt": "Hi", "temperature": 0, "response_format": wanted})
        self.assertIn(json.loads(reply["choices"][0]["text"]), ("a", "b"))


if __name__ == "__main__":
    unittest.main()
