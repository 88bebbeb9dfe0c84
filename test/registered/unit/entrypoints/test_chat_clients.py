"""The chat routes through OpenAI's and Anthropic's own clients and through ours, with the parrot for a scheduler."""

import asyncio
import json
import os
import re
import subprocess
import sys
import unittest
from unittest import mock

import anthropic
import openai
import PIL.Image

from sgl_engram import Engine
from sgl_engram.entrypoints.dialects.chat_completions_request import FIELDS
from sgl_engram.frontend import images
from testkit.chat import CAMERA, CASES, COLOURS, FULL, IMAGE, calls, expected_ids, ids, image, invoke, say, tool, user
from testkit.fixtures import REPOSITORY, TINY_CHECKPOINT
from testkit.parrot_scheduler import ENVIRONMENT
from testkit.processes import wait_until
from testkit.registry import register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=12, suite="base-a-test-cpu")

KEY = "sesame"
ASKING = say("Hm.</think>Wait." + calls(invoke("camera", gate="nörth"), invoke("camera", gate="south")))
ANSWERING = say("Seen.</think>It is red.")
GATES = [{"gate": "nörth"}, {"gate": "south"}]
RED = COLOURS["red"]
HELLO = [{"role": "user", "content": "Hello"}]


class ClientsTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        flags = ("--api-key", KEY, "--enable-cache-report", "--enable-return-routed-experts")
        cls.server = server = cls.enterClassContext(launch_server(*flags, env=ENVIRONMENT))
        cls.openai = cls.enterClassContext(openai.OpenAI(base_url=server.url + "/v1", api_key=KEY, max_retries=0))
        cls.anthropic = cls.enterClassContext(anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0))
        # The second request of every protocol's round trip has to come to this.
        made = [{"id": g["gate"], "function": {"name": "camera", "arguments": g}} for g in GATES]
        messages = [*HELLO, {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": made}]
        messages += [{"role": "tool", "tool_call_id": g["gate"], "content": [image(RED)]} for g in GATES]
        body = {"messages": messages, "tools": [tool()], "reasoning_effort": "high", "max_tokens": 0}
        cls.second_prompt_tokens = cls.post("/v1/chat/completions", body).json()["usage"]["prompt_tokens"]

    @classmethod
    def post(cls, path, body):
        return cls.server.request("POST", path, body, {"x-api-key": KEY})

    def test_a_streamed_round_trip_of_chat_completions(self):
        def ask(messages, script):
            options = {"tools": [tool()], "reasoning_effort": "high", "stream_options": {"include_usage": True}}
            with self.openai.chat.completions.stream(model="m", messages=messages, extra_body=script, **options) as s:
                return s.get_final_completion()

        (choice,) = ask(HELLO, ASKING).choices
        made = choice.message.tool_calls
        self.assertEqual((choice.message.reasoning_content, choice.message.content), ("Hm.", "Wait."))
        self.assertEqual(
            ([json.loads(c.function.arguments) for c in made], choice.finish_reason), (GATES, "tool_calls")
        )
        results = [{"role": "tool", "tool_call_id": call.id, "content": [image(RED)]} for call in reversed(made)]
        reply = ask([*HELLO, choice.message, *results], ANSWERING)
        self.assertEqual((reply.choices[0].message.content, reply.choices[0].finish_reason), ("It is red.", "stop"))
        self.assertEqual(reply.usage.prompt_tokens, self.second_prompt_tokens)
        self.assertEqual(reply.usage.completion_tokens_details.reasoning_tokens, len(ids("Seen.</think>")))

    def test_a_streamed_round_trip_of_responses(self):
        def ask(items, script):
            tools = [{"type": "function", "name": "camera", "parameters": CAMERA}]
            options = {"tools": tools, "reasoning": {"effort": "high"}, "extra_body": script}
            with self.openai.responses.stream(model="m", input=items, **options) as stream:
                return stream.get_final_response()

        output = ask(HELLO, ASKING).output
        self.assertEqual([item.type for item in output], ["reasoning", "message", "function_call", "function_call"])
        self.assertEqual([json.loads(call.arguments) for call in output[2:]], GATES)
        seen = [{"type": "input_image", "image_url": RED}]
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": seen} for call in output[2:]]
        reply = ask([*HELLO, *output, *results], ANSWERING)
        self.assertEqual((reply.output_text, reply.status), ("It is red.", "completed"))
        self.assertEqual(reply.usage.input_tokens, self.second_prompt_tokens)

    def test_a_streamed_round_trip_of_messages(self):
        options = {
            "model": "m",
            "tools": [{"name": "camera", "input_schema": CAMERA}],
            "thinking": {"type": "adaptive"},
        }

        def ask(messages, script):
            with self.anthropic.messages.stream(messages=messages, max_tokens=999, extra_body=script, **options) as s:
                return s.get_final_message()

        first = ask(HELLO, ASKING)
        self.assertEqual([block.type for block in first.content], ["thinking", "text", "tool_use", "tool_use"])
        self.assertEqual(([block.input for block in first.content[2:]], first.stop_reason), (GATES, "tool_use"))
        seen = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED.split(",")[1]}}]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": seen} for use in first.content[2:]]
        messages = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        reply = ask(messages, ANSWERING)
        self.assertEqual((reply.content[1].text, reply.stop_reason), ("It is red.", "end_turn"))
        counted = self.anthropic.messages.count_tokens(messages=messages, **options).input_tokens
        self.assertEqual((counted, reply.usage.cache_read_input_tokens), (self.second_prompt_tokens, 1))
        self.assertEqual(reply.usage.input_tokens, counted - 1)

    def test_whole_replies_pass_the_clients_own_validation(self):
        reply = self.post("/v1/chat/completions", {"messages": HELLO, "tools": [tool()], "top_logprobs": 2} | ASKING)
        openai.types.chat.ChatCompletion.model_validate(reply.json())
        body = {"tools": [{"type": "function", "name": "camera"}], "reasoning_effort": 9, "top_logprobs": 2} | ASKING
        openai.types.responses.Response.model_validate(self.post("/v1/responses", body | {"input": "Hi"}).json())
        body = {"messages": HELLO, "tools": [{"name": "camera"}], "reasoning_effort": 9} | ASKING
        anthropic.types.Message.model_validate(self.post("/v1/messages", body).json())

    def test_how_each_protocol_says_that_a_reply_was_cut(self):
        script = {"model": "m", "extra_body": say("one two three")}
        reply = self.anthropic.messages.create(messages=HELLO, max_tokens=50, stop_sequences=[" tw"], **script)
        self.assertEqual(
            (reply.content[0].text, reply.stop_reason, reply.stop_sequence), ("one", "stop_sequence", " tw")
        )
        self.assertEqual(
            self.anthropic.messages.create(messages=HELLO, max_tokens=1, **script).stop_reason, "max_tokens"
        )
        reply = self.openai.responses.create(input="Hi", max_output_tokens=1, **script)
        self.assertEqual((reply.status, reply.incomplete_details.reason), ("incomplete", "max_output_tokens"))

    def test_several_choices_and_sglangs_extensions(self):
        options = {"model": "m", "messages": HELLO, "max_tokens": 3}
        extras = {"cache_salt": "say 5 6 7", "return_token_ids": True, "rid": "mine"}
        reply = self.openai.chat.completions.create(**options, n=2, extra_body=extras)
        self.assertEqual((reply.id, [choice.token_ids for choice in reply.choices]), ("mine", [[5, 6, 7], [6, 7, 5]]))
        self.assertEqual(
            (reply.usage.prompt_tokens, reply.usage.completion_tokens), (len(reply.choices[1].prompt_token_ids), 6)
        )
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = self.openai.chat.completions.create(**options, n=2, extra_body=extras, **stream)
        ends = [(choice.index, choice.finish_reason) for c in chunks for choice in c.choices if choice.finish_reason]
        self.assertEqual((sorted(ends), last.usage), ([(0, "length"), (1, "length")], reply.usage))
        asked = {"return_prompt_token_ids": True}
        opening, *_ = self.openai.chat.completions.create(**options, extra_body=asked, stream=True)
        self.assertEqual(opening.choices[0].prompt_token_ids, reply.choices[0].prompt_token_ids)
        routed = {"return_routed_experts": True}
        *_, last = self.openai.chat.completions.create(**options, extra_body=routed, stream=True)
        whole = self.openai.chat.completions.create(**options, extra_body=routed)
        self.assertEqual((last.choices, last.sglext), ([], whole.sglext))

    def test_tokenize_gives_each_cases_ids(self):
        for name, case in CASES.items():
            if case["developer_role"] == "system":
                self.assertEqual(self.post("/tokenize", case["request"]).json()["tokens"], expected_ids(case), name)

    def test_blank_fields_count_as_absent(self):
        for path, plain, blanks in [
            ("/tokenize", {"tools": [tool()]}, {"reasoning_effort": "", "tool_choice": "", "stop": ""}),
            ("/v1/messages/count_tokens", {}, {"tool_choice": {"type": None}, "stop_sequences": [""]}),
        ]:
            expected, reply = (self.post(path, {"messages": HELLO} | plain | more) for more in ({}, blanks))
            self.assertEqual((reply.status, reply.body), (200, expected.body))

    def test_errors_have_each_protocols_shape(self):
        failing = {"model": "m", "extra_body": {"cache_salt": "fail"}}
        for stream in (False, True):
            with self.assertRaisesRegex(openai.APIError, "parrot failed"):
                list(self.openai.chat.completions.create(messages=HELLO, stream=stream, **failing))
            with self.assertRaisesRegex(openai.APIError, "parrot failed"):
                list(self.openai.responses.create(input="Hi", stream=stream, **failing))
            with self.assertRaisesRegex(anthropic.APIStatusError, "parrot failed"):
                list(self.anthropic.messages.create(messages=HELLO, max_tokens=9, stream=stream, **failing))
        for reply, status, kind in [
            (self.server.request("POST", "/v1/messages", {}), 401, "authentication_error"),
            (self.post("/v1/messages", {"messages": HELLO, "cache_salt": "fail"}), 500, "api_error"),
            (self.post("/v1/messages/count_tokens", b"{"), 400, "invalid_request_error"),
        ]:
            self.assertEqual(
                (reply.status, reply.json()["type"], reply.json()["error"]["type"]), (status, "error", kind)
            )

    def test_deep_nesting_is_refused(self):
        deep = '{"type": "text", "content": [' * 505 + "]}" * 505
        call = '{"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": DEEP}}]}'
        for path, body in [
            ("/v1/responses", '{"input": "Hi", "metadata": DEEP}'),
            ("/v1/messages", '{"messages": [{"role": "user", "content": [DEEP]}]}'),
            ("/v1/chat/completions", f'{{"messages": [{call}]}}'),
            ("/v1/completions", '{"prompt": "Hi", "json_schema": DEEP}'),
        ]:
            self.assertEqual(self.post(path, body.replace("DEEP", deep).encode()).status, 400, path)

    def test_leaving_a_stream_aborts_it(self):
        def running():
            info = self.server.request("GET", "/server_info", headers={"x-api-key": KEY}).json()
            return info["internal_states"][0]["num_running_reqs"]

        with self.openai.responses.create(model="m", input="Hi", stream=True, extra_body={"cache_salt": "stall"}) as s:
            next(s)
            self.assertEqual(running(), 1)
        wait_until(lambda: running() == 0)

    def terminal(self, text, *flags, stdout=subprocess.PIPE):
        command = [sys.executable, "-m", "sgl_engram", "chat", "--url", self.server.url, *flags]
        return subprocess.run(
            command, input=text, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=60, check=False
        )

    def test_the_terminal_client_keeps_the_history_and_shows_the_speed(self):
        done = self.terminal("\ufeffone\x1b\r\n\ntwo\n/reset\nsix\n", "--api-key", KEY, "--max-tokens", "8")
        first, second, third = done.stdout.splitlines()  # the parrot repeats the beginning of each prompt
        self.assertEqual(
            [line[:11] for line in (first, second, third)], ["<｜User｜>one", "<｜User｜>one", "<｜User｜>six"]
        )
        self.assertNotIn("\x1b", done.stdout)
        self.assertEqual((done.returncode, len(re.findall(r"\[\d tokens, [\d.]+ tokens/s", done.stderr))), (0, 3))
        done = self.terminal("one\n")
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertIn("401 This route needs a valid API key", done.stderr)

    def test_the_terminal_client_survives_a_narrow_encoding_and_a_closed_pipe(self):
        with mock.patch.dict(os.environ, PYTHONIOENCODING="ascii"):
            done = self.terminal("é\n", "--api-key", KEY, "--max-tokens", "8")
        self.assertEqual((done.returncode, done.stdout[:10]), (0, "<?User?>?<"))
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "w") as closed:
            done = self.terminal("one\n", "--api-key", KEY, "--max-tokens", "8", stdout=closed)
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    def test_the_docs_list_every_field(self):
        docs = "".join((REPOSITORY / "docs" / name).read_text() for name in ("api.md", "chat.md"))
        self.assertEqual(FIELDS - set(re.findall(r"`(\w+)", docs)), set())


class EngineTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        with mock.patch.dict(os.environ, ENVIRONMENT):
            engine = Engine(model_path=TINY_CHECKPOINT, log_level="warning", developer_role="user")
        cls.engine = cls.enterClassContext(engine)

    def test_the_cases_through_the_sync_and_async_calls(self):
        for name, case in CASES.items():
            if case["developer_role"] == "user" or "developer" not in name:
                fields = case["request"] | {"max_tokens": 0, "return_token_ids": True}
                for reply in (self.engine.chat(**fields), asyncio.run(self.engine.async_chat(**fields))):
                    tokens = reply["choices"][0]["prompt_token_ids"]
                    single = [token for token, then in zip(tokens, [*tokens[1:], 0]) if not token == then == IMAGE]
                    self.assertEqual(single, expected_ids(case), name)

    def test_streams(self):
        async def collect():
            return [chunk async for chunk in await self.engine.async_chat(HELLO, stream=True, **say("wörld"))]

        for chunks in (self.engine.chat(HELLO, stream=True, **say("wörld")), asyncio.run(collect())):
            self.assertEqual("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks), "wörld")

    def test_errors(self):
        with self.assertRaisesRegex(TypeError, "max_token"):
            self.engine.chat(HELLO, max_token=1)
        for prompt in (b"Hello", ["Hi", b"Hello"]):
            with self.assertRaisesRegex(TypeError, "not bytes"):
                self.engine.generate(prompt)
        with self.assertRaisesRegex(RuntimeError, "parrot failed"):
            list(self.engine.chat(HELLO, stream=True, cache_salt="fail"))

    def test_pillows_images_stand_for_urls(self):
        picture = PIL.Image.new("RGB", (2, 2), "red")
        reply = self.engine.generate(FULL.id_to_token(IMAGE), {"max_new_tokens": 0}, image_data=picture)
        in_chat = self.engine.chat([{"role": "user", "content": [image(picture)]}], max_tokens=0)
        by_url = self.engine.chat([user(RED)], max_tokens=0)
        self.assertEqual(in_chat["usage"], by_url["usage"])
        self.assertEqual(reply["meta_info"]["prompt_tokens"], by_url["usage"]["prompt_tokens"] - 4)

    def test_a_pillow_image_of_16_bits_keeps_its_shade(self):
        for mode in ("I;16", "I"):
            with mock.patch.object(images, "prepare_image", wraps=images.prepare_image) as prepare:
                picture = PIL.Image.new(mode, (2, 2), 0x4000)
                self.engine.generate(
                    FULL.id_to_token(IMAGE), {"max_new_tokens": 0}, image_data=picture, cache_salt=mode
                )
            self.assertEqual(set(images.prepare_image(*prepare.call_args.args).pixels), {0x40})


if __name__ == "__main__":
    unittest.main()
