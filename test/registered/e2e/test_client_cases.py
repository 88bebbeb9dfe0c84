"""The requests of `fixtures/clients/cases.json`, each of which a client or a trainer needs, streamed and not."""

import base64
import io
import json
import math
import tempfile
import unittest

import numpy as np
import PIL.Image
import PIL.ImageOps

from sgl_engram.grammar.compiler import GrammarCompiler
from testkit.agent_scheduler import Script
from testkit.chat import EOS, FULL, data_url, ids
from testkit.chat_client import ask, events
from testkit.fixtures import REPOSITORY, TINY_CHECKPOINT
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci
from testkit.replies import fresh_salt, serve
from testkit.server import launch_server

register_cpu_ci(est_time=40, suite="base-b-test-cpu")

FILE = REPOSITORY / "test" / "fixtures" / "clients" / "cases.json"
CASES = {case["name"]: case for case in json.loads(FILE.read_text(encoding="utf-8"))}
NOTE = ("jot", {"text": "buy seed"})


class CasesCase(unittest.TestCase):
    """A case's test is named after it, and runs once for each value of `self.stream`."""

    def run_case(self, check):
        self.case = CASES[check.__name__.removeprefix("test_").replace("_", "-")]
        for self.stream in (False, True):
            with self.subTest(stream=self.stream):
                check(self)

    def ask(self, **fields):
        return ask(self.server, self.case["route"], self.case["body"] | fields, self.stream)

    def refusal(self):
        response = self.server.request("POST", self.case["route"], self.case["body"] | {"stream": self.stream})
        self.assertEqual(response.status, 400)
        return response.json()["error"]


def case(check):
    return lambda self: self.run_case(check)


class ScriptedTest(CasesCase):
    """The cases about prompts, streams and the parsing of a given reply."""

    @classmethod
    def setUpClass(cls):
        cls.script = Script(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.server = cls.enterClassContext(launch_server(env=cls.script.environment))

    def ask(self, output=None, **fields):
        self.script.begin(["", output or self.case.get("model_output", "Fine.")])
        return super().ask(**fields)

    def prompt(self, **fields):
        self.ask(**fields)
        return self.script.latest_prompt()

    def assert_calls(self, *expected):
        reply = self.ask()
        self.assertEqual((reply.calls, reply.dropped), (list(expected), 0))

    def call_item(self, name, parameter, value):
        output = f'<｜DSML｜ invoke name="{name}">\n<｜DSML｜ parameter name="{parameter}" string="true">{value}'
        (item,) = self.ask(f"{output}</｜DSML｜ parameter>\n</｜DSML｜ invoke>", max_output_tokens=999).raw["output"]
        return {field: value for field, value in item.items() if field not in ("id", "call_id", "status")}

    @case
    def test_responses_web_search_declared(self):
        self.assertEqual(self.prompt(), self.prompt(tools=self.case["body"]["tools"][:1]))

    @case
    def test_responses_namespace_tool(self):
        self.assertIn('{"name": "diary::jot", "description": "Diary tools.\\nA tool."', self.prompt())
        call = {"type": "function_call", "namespace": "diary", "name": "jot", "arguments": '{"text": "x"}'}
        self.assertEqual(self.call_item("diary::jot", "text", "x"), call)

    @case
    def test_responses_custom_patch_tool(self):
        self.assertRegex(self.prompt(), r'{"name": "apply_patch", .*"required": \["input"\]')
        call = {"type": "custom_tool_call", "name": "apply_patch", "input": '+"a"\n'}
        self.assertEqual(self.call_item("apply_patch", "input", '+"a"\n'), call)

    @case
    def test_responses_custom_call_history(self):
        call = r'invoke name="apply_patch">\n.*name="input" string="true">swap two lines<'
        self.assertRegex(self.prompt(), f"(?s){call}.*<tool_result>changed</tool_result>")

    @case
    def test_responses_tool_search(self):
        self.assertIn('{"name": "tool_search", "description": "Find tools."', self.prompt())
        call = {"type": "tool_search_call", "execution": "client", "arguments": {"query": "owl"}}
        self.assertEqual(self.call_item("tool_search", "query", "owl"), call)

    @case
    def test_responses_item_reference(self):
        (item,) = self.ask("Hoot.", input="Hi", max_output_tokens=99).raw["output"]
        first, reference, last = self.case["body"]["input"]
        prompt = self.prompt(input=[first, reference | {"id": item["id"]}, last])
        self.assertIn("Hi<｜Assistant｜></think>Hoot.<｜end▁of▁sentence｜><｜User｜>Hi", prompt)

    @case
    def test_responses_input_tokens(self):
        count = len(ids("<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"))
        reply = self.server.post(self.case["route"], self.case["body"] | {"stream": self.stream})
        self.assertEqual(reply, {"object": "response.input_tokens", "input_tokens": count})

    @case
    def test_empty_reasoning_item(self):
        self.assertEqual(self.prompt(), self.case["expected"].partition("converter: ")[2])

    @case
    def test_tool_reference_result(self):
        opening, _, after = self.prompt().partition("<tool_result>feed</tool_result>")
        self.assertEqual([tool in opening for tool in ('"name": "seek"', '"name": "feed"')], [True, False])
        self.assertIn('"name": "feed"', after)

    @case
    def test_document_in_result(self):
        self.assertIn("leaflet.\n\n[Unsupported document type: application/pdf]</tool_result>", self.prompt())

    @case
    def test_overflow_by_reply_budget(self):
        error = self.refusal()
        self.assertEqual(error["code"], "context_length_exceeded")
        self.assertRegex(error["message"], "^This model's maximum context length is 16384 tokens")

    def assert_keeps_reasoning(self):
        hello = self.case["body"]["messages"]
        past = {"role": "assistant", "content": "Hi.", "reasoning_content": "A greeting."}
        self.assertIn("<think>A greeting.</think>Hi.", self.prompt(messages=[*hello, past, *hello]))

    @case
    def test_keep_past_reasoning_option(self):
        self.assert_keeps_reasoning()

    @case
    def test_foreign_template_option(self):
        self.assert_keeps_reasoning()

    @case
    def test_self_closed_call(self):
        self.assert_calls(("rest", {}))

    @case
    def test_no_string_attribute(self):
        self.assert_calls(NOTE)

    @case
    def test_parameter_left_open(self):
        self.assert_calls(("jot", {"text": "buy seed", "copies": 2}))

    @case
    def test_call_then_end_of_think(self):
        self.assert_calls(NOTE)

    @case
    def test_older_wrapper_name(self):
        self.assert_calls(("rest", {}))

    @case
    def test_stray_closing_tag(self):
        self.assertEqual(self.ask().text.strip(), "The barn has three owls.")

    @case
    def test_answer_ends_with_less_than(self):
        self.assertEqual(self.ask().text, "The sign for less than is <")

    def test_silent_while_waiting(self):
        """Nothing can be generated until the keep-alive events have come."""
        body = CASES["silent-while-waiting"]["body"] | {"input": "Hi"}
        self.script.begin()
        self.server.post("/pause_generation", {"mode": "in_place"})
        self.addCleanup(self.server.post, "/continue_generation")
        routes = ("/v1/messages", "/v1/responses", "/v1/chat/completions")
        messages, responses, chunks = streams = [events(self.server, route, body) for route in routes]
        first = [next(stream) for stream in streams]
        completions = events(self.server, "/v1/completions", {"prompt": "Hi"})
        self.assertEqual(next(completions)["choices"][0]["text"], "")
        native = self.server.stream("/generate", {"text": "Hi"}, keep_alives=True)
        self.assertEqual(next(native)["output_ids"], [])
        native.close()
        self.assertEqual([first[0]["type"], next(messages)["type"]], ["message_start", "ping"])
        kinds = [event["type"] for event in (first[1], next(responses), next(responses))]
        self.assertEqual(kinds, ["response.created", "response.in_progress", "response.in_progress"])
        deltas = [chunk["choices"][0]["delta"] for chunk in (first[2], next(chunks))]
        self.assertEqual(deltas, [{"role": "assistant", "content": ""}, {}])
        self.server.post("/continue_generation")
        self.assertEqual([list(s)[-1]["type"] for s in (messages, responses)], ["message_stop", "response.completed"])
        self.assertEqual("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks), "Fine.")
        self.assertEqual("".join(chunk["choices"][0]["text"] for chunk in completions), "Fine.")

    def test_comments_only_during_long_call(self):
        case = CASES["comments-only-during-long-call"]
        self.script.begin(["", case["model_output"], len(ids(case["model_output"])) / 6])  # 6 s or more
        stream = list(events(self.server, case["route"], case["body"]))
        kinds = [event["type"].removeprefix("response.") for event in stream]
        self.assertEqual(kinds[:3], ["created", "in_progress", "in_progress"])
        self.assertEqual(kinds[-2:], ["output_item.done", "completed"])
        self.assertEqual([event["sequence_number"] for event in stream], list(range(len(stream))))


class NanoTest(CasesCase):
    """The cases that need a model, a grammar or the cache."""

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve("--enable-cache-report", model=None))

    @case
    def test_forced_call_max_length(self):
        self.assertEqual(self.ask().calls, [("get_weather", {"city": "Paris"})])

    @case
    def test_billing_block_messages(self):
        billing, ledger = self.case["body"]["system"]
        for value in ("1a1a1", f"2b2b{self.stream:d}"):
            usage = self.ask(system=[billing | {"text": billing["text"].replace("1a1a1", value)}, ledger]).raw["usage"]
        self.assertGreater(usage["cache_read_input_tokens"], 3 * usage["input_tokens"])

    @case
    def test_budget_without_switch(self):
        reply = self.ask()
        self.assertEqual((reply.reasoning, reply.text), ("I should count.", "1, 2, 3, 4, 5."))

    @case
    def test_grounding_box(self):
        self.assertEqual(self.ask().text, "<｜ref｜>owl<｜/ref｜><｜box｜>[[10,20,30,40]]<｜/box｜>")

    @case
    def test_blue_disc_on_clear(self):
        self.assertEqual(self.ask().text, "The image is blue.")

    @case
    def test_exif_quarter_turn(self):
        image, question = self.case["body"]["messages"][0]["content"]
        stored = PIL.Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].split(",")[1])))

        def logprobs(url):
            content = [{"type": "image_url", "image_url": {"url": url}}, question]
            return self.ask(messages=[{"role": "user", "content": content}], max_tokens=2, **fresh_salt()).logprobs

        upright = data_url(PIL.Image.fromarray(np.rot90(np.asarray(stored), -1)))
        self.assertEqual(logprobs(image["image_url"]["url"]), logprobs(upright))
        self.assertNotEqual(logprobs(upright), logprobs(data_url(PIL.Image.fromarray(np.asarray(stored)))))

    def meta_info(self, body):
        if self.stream:
            return list(self.server.stream("/generate", body))[-1]["meta_info"]
        return self.server.post("/generate", body)["meta_info"]

    @case
    def test_generate_logprob_temperature(self):
        body = self.case["body"]
        plain = body | {"sampling_params": {"max_new_tokens": 1, "temperature": 0}, "top_logprobs_num": 1000}
        scaled = [entry[0] / 0.5 for entry in self.meta_info(plain)["output_top_logprobs"][0]]
        expected = scaled[0] - math.log(sum(map(math.exp, scaled)))
        self.assertAlmostEqual(self.meta_info(body)["output_token_logprobs"][0][0], expected, places=3)

    @case
    def test_generate_top_p_mask(self):
        meta_info = self.meta_info(self.case["body"])
        kept, offsets = (
            np.frombuffer(base64.b64decode(meta_info[f"top_p_token_{n}"]), np.int32) for n in ("ids", "offsets")
        )
        self.assertEqual(len(offsets), meta_info["completion_tokens"] + 1)
        for (_, token, _), start, end in zip(meta_info["output_token_logprobs"], offsets, offsets[1:]):
            self.assertIn(token, kept[start:end])

    @case
    def test_generate_indexer_topk(self):
        self.assertIn("return_indexer_topk", self.refusal()["message"])


class GrammarTest(FrontCase):
    async def test_optional_after_required(self):
        case = CASES["optional-after-required"]
        compiler = GrammarCompiler(TINY_CHECKPOINT / "tokenizer.json", FULL.get_vocab_size(), [EOS])
        matcher = compiler.matcher((await self.submit(case["body"])).guidance.grammar)
        for token in [*ids(case["model_output"]), EOS]:
            self.assertTrue(matcher.compute_logit_bias()[token] and matcher.consume_token(token))


class CoverageTest(unittest.TestCase):
    def test_every_case_has_a_test(self):
        tests = {*dir(ScriptedTest), *dir(NanoTest), *dir(GrammarTest)}
        self.assertEqual([name for name in CASES if f"test_{name.replace('-', '_')}" not in tests], [])


if __name__ == "__main__":
    unittest.main()
