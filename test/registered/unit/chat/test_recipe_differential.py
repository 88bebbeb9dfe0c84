"""Our prompts against those of deepseek-recipe's own converters, and the requests that only we take."""

import json
import unittest
from unittest import mock

import deepseek_recipe as recipe

from sgl_engram.entrypoints.dialects import history
from sgl_engram.entrypoints.dialects.anthropic_request import read_messages
from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.entrypoints.dialects.responses_request import read_response, seal_reasoning
from testkit import random_chats
from testkit.chat import CAMERA, FULL, tool
from testkit.fixtures import TINY_CHECKPOINT
from testkit.front_case import FrontCase
from testkit.random_chats import BILLING
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

SEEDS = 300
TOKENS = recipe.SpecialTokens(image="<｜deepseek_image｜>")
OPTIONS = recipe.ConversionOptions(default_thinking_mode=False, messages_web_search=recipe.WebSearchBehavior.Drop)
ENCODING = recipe.DeepseekV41Encoding().with_special_tokens(TOKENS)
ENCODING = ENCODING.with_tokenizer(recipe.Tokenizer.from_file(str(TINY_CHECKPOINT / "tokenizer.json")))
HI = {"role": "user", "content": "Hi"}


class PromptCase(FrontCase):
    def render(self, body, read):
        return self.manager.chat_processor.render(read(body, self.args)[0])

    def prompt(self, body, read=read_chat_completion):
        return FULL.decode(self.render(body, read).input_ids, skip_special_tokens=False)


class DifferentialTest(PromptCase):
    def assert_alike(self, generator, request_type, read, seeds=SEEDS):
        for seed in range(seeds):
            body = generator(seed).body()
            theirs = request_type(body).convert(OPTIONS.with_special_tokens(TOKENS)).conversation
            expected, ours = ENCODING.render_conversation(theirs), self.render(body, read)
            about = f"seed {seed}: {json.dumps(body, ensure_ascii=False)}"
            self.assertEqual(FULL.decode(ours.input_ids, skip_special_tokens=False), expected.prompt, about)
            self.assertEqual(ours.input_ids, ENCODING.encode(theirs), about)
            sources = [source.url or source.data_url for source in expected.image_sources]
            self.assertEqual([image.source for image in ours.images], sources, about)

    def test_chat_completions(self):
        self.assert_alike(random_chats.ChatCompletions, recipe.ChatCompletionRequest, read_chat_completion)

    def test_responses(self):
        self.assert_alike(random_chats.Responses, recipe.ResponsesRequest, read_response)

    def test_messages(self):
        self.assert_alike(random_chats.Messages, recipe.MessagesRequest, read_messages)

    def test_a_history_that_is_converted_in_slices(self):
        with mock.patch.object(history, "SLICE_ENTRIES", 1):
            self.assert_alike(random_chats.Messages, recipe.MessagesRequest, read_messages, 100)
            self.assert_alike(random_chats.Responses, recipe.ResponsesRequest, read_response, 100)


def two_spellings(*turns, tools=()):
    """One conversation in Responses and in Messages. A turn is (role, text), ("call", id) or ("result", id)."""
    items, messages = [], []
    for kind, value in turns:
        if kind == "call":
            items.append({"type": "function_call", "call_id": value, "name": "a.b", "arguments": ""})
            messages.append({"role": "assistant", "content": [{"type": "tool_use", "id": value, "name": "a.b"}]})
        elif kind == "result":
            items.append({"type": "function_call_output", "call_id": value, "output": value})
            messages.append(
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": value, "content": value}]}
            )
        else:
            items.append({"role": kind, "content": value})
            messages.append({"role": kind, "content": value})
    return [
        (
            {"input": items, "tools": [{"type": "function", "name": n, "parameters": p} for n, p in tools]},
            read_response,
        ),
        ({"messages": messages, "tools": [{"name": n, "input_schema": p} for n, p in tools]}, read_messages),
    ]


def called(*ids, content=""):
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"id": i, "function": {"name": "a.b"}} for i in ids],
    }


def result(key):
    return {"role": "tool", "tool_call_id": key, "content": key}


class BeyondTheConvertersTest(PromptCase):
    """Chat Completions is read without a converter, so it says what the other two should give."""

    def assert_renders_as(self, turns, messages, tools=()):
        expected = self.prompt({"messages": [HI, *messages], "tools": [tool(*entry) for entry in tools]})
        for body, read in two_spellings(("user", "Hi"), *turns, tools=tools):
            self.assertEqual(self.prompt(body, read), expected, read.__name__)

    def test_histories_out_of_order(self):
        notice, then = {"role": "system", "content": "Approved."}, {"role": "user", "content": "Stop."}
        a, b = ("call", "a"), ("call", "b")
        for turns, messages in [
            ([a, ("system", "Approved."), ("result", "a")], [called("a"), result("a"), notice]),
            ([a, b, ("result", "b"), ("user", "Stop.")], [called("a", "b"), result("b"), then]),
            ([a, ("user", "Stop."), b, ("result", "b")], [called("a"), then, called("b"), result("b")]),
            ([a, ("assistant", "Wait."), ("result", "a")], [called("a", content="Wait."), result("a")]),
            ([a, ("result", "a")] * 2, [called("a"), result("a")] * 2),
            ([a, a, ("result", "a"), ("result", "a")], [called("a", "a"), result("a"), result("a")]),
        ]:
            self.assert_renders_as(turns, messages)

    async def test_results_and_calls_that_do_not_pair_up(self):
        for turns, cause in [([("result", "a")], "'a' answers no open call"), ([("call", "a")], "no results follow")]:
            for body, read in two_spellings(("user", "Hi"), *turns):
                await self.assert_refused(body, cause, read)

    def test_unusual_names_and_schemas(self):
        tools = [("a.b", {"properties": {"x": {"required": True}}}), ("é" * 200, {"$ref": "#/$defs/x"})]
        self.assert_renders_as([("call", "a"), ("result", "a")], [called("a"), result("a")], tools)

    def test_a_strict_schema_is_shown_as_written(self):
        schema = {"type": "object", "properties": {"gate": {"type": "string", "maxLength": 9}}}
        declared = {"type": "function", "name": "camera", "parameters": schema, "strict": True}
        chat, _ = read_response({"input": "Hi", "tools": [declared]}, self.args)
        self.assertEqual([(t.parameters, t.strict) for t in chat.rules.tools], [(schema, True)])

    def test_the_billing_line_is_dropped_on_every_route(self):
        expected = self.prompt({"messages": [{"role": "system", "content": "Be brief."}, HI]})
        text = f"{BILLING}\nBe brief."
        blocks = [{"type": "text", "text": BILLING}, {"type": "text", "text": "Be brief."}]
        for system in (text, blocks):
            for body, read in [
                ({"messages": [{"role": "developer", "content": system}, HI]}, read_chat_completion),
                ({"input": [{"role": "developer", "content": system}, HI]}, read_response),
                ({"system": system, "messages": [HI]}, read_messages),
            ]:
                self.assertEqual(self.prompt(body, read), expected)
        self.assertEqual(self.prompt({"instructions": text, "input": "Hi"}, read_response), expected)
        self.assertIn(BILLING, self.prompt({"messages": [{"role": "user", "content": text}]}))

    def test_any_custom_tool_takes_one_string(self):
        form = {"type": "grammar", "syntax": "lark", "definition": "start: /x+/"}
        run = {"type": "custom", "name": "run", "description": "Runs.", "format": form}
        chat, options = read_response(
            {"input": "Hi", "tools": [run, {"type": "namespace", "name": "n", "tools": [run]}]}, self.args
        )
        self.assertEqual(
            [(t.name, t.parameters["required"]) for t in chat.rules.tools], [("run", ["input"]), ("n::run", ["input"])]
        )
        self.assertIn("start: /x+/", chat.rules.tools[0].parameters["properties"]["input"]["description"])
        self.assertEqual(options.call_fields["n::run"], {"type": "custom_tool_call", "name": "run", "namespace": "n"})

    def test_tools_may_be_declared_in_an_item(self):
        tools = [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}]
        in_item = {"input": [{"type": "additional_tools", "role": "developer", "tools": tools}, HI]}
        self.assertEqual(
            self.prompt(in_item, read_response), self.prompt({"input": [HI], "tools": tools}, read_response)
        )

    def test_a_deferred_tool_that_nothing_could_find_is_shown(self):
        deferred = {"name": "camera", "input_schema": CAMERA, "defer_loading": True}
        search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
        for others, is_shown in [([], True), ([{"name": "a"}, search], True), ([{"name": "a"}], False)]:
            self.assertEqual(
                "camera" in self.prompt({"messages": [HI], "tools": [deferred, *others]}, read_messages), is_shown
            )

    def test_a_reference_to_a_tool_that_has_gone_is_its_name(self):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search"}]}
        found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "f"}]}
        prompt = self.prompt({"messages": [HI, call, {"role": "user", "content": [found]}]}, read_messages)
        self.assertIn("<tool_result>f</tool_result><｜Assistant｜>", prompt)

    def test_tools_are_read_beside_input_ids(self):
        for body, read in two_spellings(tools=[("f", CAMERA)]):
            chat, _ = read(body | {"input_ids": [5]}, self.args)
            self.assertEqual(([t.name for t in chat.rules.tools], chat.conversation.messages), (["f"], ()))

    def test_a_search_may_find_a_tool_again(self):
        camera = {"type": "function", "name": "camera", "parameters": CAMERA}
        search = [{"type": "tool_search_call", "call_id": "s", "arguments": {}}]
        search += [{"type": "tool_search_output", "call_id": "s", "tools": [camera]}]
        self.assertEqual(self.prompt({"input": [HI, *search * 2]}, read_response).count("Updated Tool Schemas"), 2)

    def test_reasoning_comes_back_from_encrypted_content(self):
        def prompt(**reasoning):
            items = [HI, {"type": "reasoning"} | reasoning, {"role": "assistant", "content": "Yes."}, HI]
            return self.prompt(
                {"input": items, "tools": [{"type": "function", "name": "f"}], "enable_thinking": True}, read_response
            )

        self.assertIn("<think>Hé.</think>Yes.", prompt(encrypted_content=seal_reasoning("Hé.")))
        self.assertIn("<think></think>Yes.", prompt(encrypted_content=seal_reasoning("Hé.")[:-1] + "é"))

    async def test_a_developer_message_as_a_users(self):
        self.start(developer_role="user")
        messages = [{"role": "developer", "content": "Early."}, HI, {"role": "developer", "content": "Late."}]
        for thinks in (False, True):
            expected = self.prompt({"messages": messages, "enable_thinking": thinks})
            self.assertEqual(self.prompt({"input": messages, "enable_thinking": thinks}, read_response), expected)
            self.assertEqual(("Early." in expected, "Hi\n\nLate." in expected), (not thinks, True))

    def test_past_reasoning_can_be_kept_without_tools(self):
        past = {"role": "assistant", "content": "4", "reasoning_content": "Two <｜ref｜>pairs."}
        for opening in ([], [{"role": "system", "content": "Be brief."}]):
            body = {
                "messages": [*opening, HI, past, HI],
                "enable_thinking": True,
                "response_format": {"type": "json_object"},
            }
            expected = self.prompt(body).replace("</think>4", "<think>Two <｜ref｜>pairs.</think>4")
            for options in ({"drop_thinking": False}, {"preserve_thinking": True}):
                self.assertEqual(self.prompt(body | {"chat_template_kwargs": options}), expected)
            for options in ({"drop_thinking": True}, {"preserve_thinking": False}):
                self.assertNotIn("pairs", self.prompt(body | {"chat_template_kwargs": options}))

    async def test_repeats_cannot_multiply_a_small_body(self):
        inner = [{"type": "function", "name": f"f{number}"} for number in range(1000)]
        namespace = {"type": "namespace", "name": "n", "description": "x" * 10**5, "tools": inner}
        await self.assert_refused({"input": "Hi", "tools": [namespace]}, "characters", read_response)
        await self.assert_refused({"input": "Hi", "tools": [namespace] * 2}, "1024 tools", read_response)
        addition = {"type": "tool_addition", "tool": {"name": "f"}}
        for count, cause in ((100, "schemas of a request"), (9000, "references")):
            body = {"tools": [{"name": "f", "input_schema": {"title": "x" * 10**5}}]}
            body["messages"] = [HI, {"role": "system", "content": [addition] * count}]
            await self.assert_refused(body, cause, read_messages)


if __name__ == "__main__":
    unittest.main()
