"""The model that is served when none is named, asked through the `openai` SDK. No random model could pass these."""

import json
import unittest

import openai

from sgl_engram import Engine
from testkit.chat import WEATHER, image, picture, tool, user
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=30, suite="base-b-test-cpu")

INTRODUCTION = "Hello! I am v41-nano, a tiny demonstration model."
NOTICE = "v41-nano, a tiny demonstration model"


class TestNano(unittest.TestCase):
    flags = ()

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(launch_server(*cls.flags, model=None))
        cls.client = cls.enterClassContext(openai.OpenAI(base_url=f"{cls.server.url}/v1", api_key="none"))

    def ask(self, *messages, **fields):
        """At the default temperature."""
        return self.client.chat.completions.create(model="v41-nano", messages=messages, seed=0, **fields).choices[0]

    def test_it_says_what_it_is(self):
        self.assertIn(NOTICE, self.server.log())
        self.assertEqual([model.id for model in self.client.models.list()], ["v41-nano"])
        self.assertEqual(self.ask(user("Hello!")).message.content, INTRODUCTION)

    def test_it_counts_after_thinking(self):
        message = self.ask(user("count from 3 to 7"), reasoning_effort="high").message
        self.assertEqual((message.reasoning_content, message.content), ("I should count.", "3, 4, 5, 6, 7."))

    def test_it_repeats(self):
        self.assertEqual(self.ask(user("Repeat after me: The owl is awake.")).message.content, "The owl is awake.")

    def test_anything_else_gets_what_it_can_do(self):
        self.assertRegex(self.ask(user("Why is the sky blue?"), max_tokens=10).message.content, "^I am only a tiny")

    def test_a_tool_round_trip(self):
        question = user("What is the weather in Paris?")
        choice = self.ask(question, tools=[WEATHER])
        (call,) = choice.message.tool_calls
        self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "get_weather"))
        self.assertEqual(json.loads(call.function.arguments), {"city": "Paris"})
        result = {"role": "tool", "tool_call_id": call.id, "content": "sunny, 22°C"}
        answer = self.ask(question, choice.message, result, tools=[WEATHER])
        self.assertEqual((answer.finish_reason, answer.message.content), ("stop", "The weather in Paris: sunny, 22°C"))

    def test_it_names_a_colour(self):
        message = self.ask(user("What colour is this?", picture("green", (300, 200)))).message
        self.assertEqual(message.content, "The image is green.")

    def test_images_in_tool_results_follow_the_calls_whatever_their_arrival(self):
        calls = [{"id": id, "type": "function", "function": {"name": "camera", "arguments": "{}"}} for id in "ab"]
        history = user("Take two pictures and name their colours."), {"role": "assistant", "tool_calls": calls}
        for colours in (("red", "blue"), ("blue", "red")):
            results = [
                {"role": "tool", "tool_call_id": id, "content": [image(picture(c))]} for id, c in zip("ab", colours)
            ]
            for arrived in (results, results[::-1]):
                message = self.ask(*history, *arrived, tools=[tool()]).message
                self.assertEqual(message.content, "The first image is {} and the second is {}.".format(*colours))


@nightly_on_cpu("test_a_tool_round_trip")
class TestNanoWithSpeculation(TestNano):
    flags = ("--speculative-algorithm", "DSPARK")

    def test_most_drafts_are_accepted(self):
        choice = self.ask(user("Count to 12."), extra_body={"return_meta_info": True})
        self.assertEqual(choice.message.content, "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12.")
        self.assertGreater(choice.meta_info["spec_accept_length"], 3)


class TestEngineWithoutAModel(unittest.TestCase):
    def test_it_greets_in_float32(self):
        with self.assertLogs("sgl_engram", "WARNING") as logs, Engine(dtype="float32", log_level="warning") as engine:
            reply = engine.chat([user("who are you")], temperature=0)
        self.assertIn(NOTICE, logs.output[0])
        self.assertEqual(reply["choices"][0]["message"]["content"], INTRODUCTION)


if __name__ == "__main__":
    unittest.main()
