"""A field that one route honours is never ignored by another."""

import unittest

from testkit.chat import say, tool
from testkit.registry import register_cpu_ci
from testkit.server import launch_server, scheduler_env

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

HI = [{"role": "user", "content": "Hi"}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {
    "/generate": {"text": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    CHAT: {"messages": HI},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI},
}
# A value that asks for something, one that does not, and the routes that take the first.
FIELDS = {
    "echo": (True, False, {"/v1/completions"}),
    "suffix": ("x", "", set()),
    "best_of": (3, 1, set()),
    "separate_reasoning": (True, False, {CHAT, RESPONSES, MESSAGES}),
    "add_generation_prompt": (False, True, set()),
    "logprob_start_len": (0, -1, {"/generate"}),
    "top_logprobs": (2, 0, {CHAT, RESPONSES}),
    "response_format": ({"type": "text"}, None, {CHAT, "/v1/completions"}),
    "stop_sequences": (["x"], [], {MESSAGES}),
    "system": ("Be brief.", "", {MESSAGES}),
    "instructions": ("Be brief.", "", {RESPONSES}),
    "parallel_tool_calls": (False, True, {CHAT, RESPONSES}),
    "functions": ([tool()["function"]], [], set()),
    "include_reasoning": (False, True, set()),
    "length_penalty": (0.5, 1.0, set()),
    "modalities": (["text", "audio"], ["text"], set()),
    "lora_id": ("a", None, set()),
    "moderation": ({"model": "m"}, None, set()),
}


class TestFieldsOfOtherRoutes(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(launch_server(env=scheduler_env("parrot_scheduler")))

    def test_each_is_honoured_or_refused_by_name(self):
        for name, (asking, idle, routes) in FIELDS.items():
            for route, body in BODIES.items():
                with self.subTest(name=name, route=route):
                    response = self.server.request("POST", route, body | say("a") | {name: asking})
                    self.assertEqual(response.status, 200 if route in routes else 400)
                    self.assertTrue(route in routes or name in response.json()["error"]["message"])
                    if (name, route) != ("logprob_start_len", CHAT):  # which needs `return_meta_info`
                        self.server.post(route, body | say("a") | {name: idle})

    def test_reasoning_stays_in_the_text_in_every_protocol(self):
        fields = say("Hm.</think>Yes.") | {"reasoning_effort": "low", "separate_reasoning": False}
        (block,) = self.server.post(MESSAGES, BODIES[MESSAGES] | fields)["content"]
        (item,) = self.server.post(RESPONSES, BODIES[RESPONSES] | fields)["output"]
        self.assertEqual([block["text"], item["content"][0]["text"]], ["Hm.</think>Yes."] * 2)


if __name__ == "__main__":
    unittest.main()
