"""What a chat request sends to the scheduler: its ids, its images and its settings."""

import base64
import copy
import io
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import PIL.Image

from sgl_engram.entrypoints.dialects.anthropic_request import read_messages
from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.entrypoints.dialects.responses_request import read_response
from sgl_engram.frontend import images
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.lru import SharedLru
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.protocol.messages import Guidance
from testkit.chat import CAMERA, CASES, COLOURS, END_THINK, FULL, IMAGE, expected_ids, image, tool, user
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

HELLO = {"messages": [user("Hello")]}
GATES = ("north", "south")
RED, BLUE = COLOURS["red"], COLOURS["blue"]
NAMES = {
    PIL.Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).getpixel((0, 0)): name
    for name, url in COLOURS.items()
}


def colours(message):
    return [NAMES[tuple(picture.pixels[:3])] for picture in message.images]


def unexpanded(message):
    tokens = list(message.input_ids)
    for picture in reversed(message.images):
        span = slice(picture.start, picture.start + picture.length)
        assert tokens[span] == [IMAGE] * picture.length
        tokens[span] = [IMAGE]
    return tokens


class RenderingTest(FrontCase):
    async def assert_renders(self, body, name, **read):
        message = await self.submit(body, **read)
        self.assertEqual(unexpanded(message), expected_ids(CASES[name]))
        self.assertEqual(colours(message), CASES[name]["expected"]["images"])

    async def test_every_case(self):
        for role in ("system", "user"):
            self.start(developer_role=role)
            for name, case in CASES.items():
                if case["developer_role"] == role:
                    with self.subTest(name):
                        await self.assert_renders(case["request"], name)

    async def test_anthropics_spelling_of_a_tool_round(self):
        def result(key, text, url):
            source = {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}
            content = [{"type": "text", "text": text}, {"type": "image", "source": source}]
            return {"type": "tool_result", "tool_use_id": key, "content": content}

        uses = [{"type": "tool_use", "id": gate[0], "name": "camera", "input": {"gate": gate}} for gate in GATES]
        messages = [
            {"role": "user", "content": "Check both gates."},
            {"role": "assistant", "content": uses},
            {"role": "user", "content": [result("s", "south", BLUE), result("n", "north", RED)]},
        ]
        tools = [{"name": "camera", "description": "Take a photo at a gate.", "input_schema": CAMERA}]
        body = {"messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
        await self.assert_renders(body, "tool_images_reversed", read=read_messages)
        messages[1:2] = [{"role": "assistant", "content": [use]} for use in uses]
        await self.assert_renders(body, "tool_images_reversed", read=read_messages)

    async def test_anthropics_system_prompt_and_prefill(self):
        body = {"system": [{"type": "text", "text": "Answer in one line."}], "messages": [user("Name one knot.")]}
        await self.assert_renders(body, "system_thinking_off", read=read_messages)
        begun = [{"type": "thinking", "thinking": "Start at the bow."}, {"type": "text", "text": "1. Jib\n2."}]
        begun.insert(0, {"type": "redacted_thinking", "data": "c2VhbGVk"})
        messages = [user("List three sails."), {"role": "assistant", "content": begun}]
        body = {"messages": messages, "thinking": {"type": "enabled"}}
        await self.assert_renders(body, "prefix_continuation_thinking", read=read_messages)

    async def test_the_responses_spelling_of_a_tool_round(self):
        def output(key, text, url):
            parts = [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": url}]
            return {"type": "function_call_output", "call_id": key, "output": parts}

        items = [{"role": "user", "content": "Check both gates."}]
        items += [{"type": "function_call", "call_id": g[0], "name": "camera", "arguments": {"gate": g}} for g in GATES]
        items += [output("s", "south", BLUE), output("n", "north", RED)]
        tools = [{"type": "function", "name": "camera", "description": "Take a photo at a gate.", "parameters": CAMERA}]
        body = {"input": items, "tools": tools, "reasoning": {"effort": "high"}}
        await self.assert_renders(body, "tool_images_reversed", read=read_response)
        body = {"instructions": "Answer in one line.", "input": "Name one knot."}
        await self.assert_renders(body, "system_thinking_off", read=read_response)

    async def test_calls_that_share_an_id_take_as_many_results(self):
        made = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "camera"}}] * 2}
        first, second = ({"role": "tool", "tool_call_id": "a", "content": [image(url)]} for url in (RED, BLUE))
        self.assertEqual(colours(await self.submit({"messages": [user("x"), made, first, second]})), ["red", "blue"])
        await self.assert_refused({"messages": [user("x"), made, first, second, first]}, "no open call")

    async def test_nulls_and_letter_case(self):
        turn = {"role": "USER", "content": [{"type": "Text", "text": "Is 91 prime?"}], "tool_calls": None, "name": None}
        nulls = dict.fromkeys(["tools", "tool_choice", "response_format", "thinking", "stop", "n", "stream_options"])
        body = {"messages": [turn], "reasoning_effort": "LOW", "chat_template_kwargs": {"thinking": None}} | nulls
        await self.assert_renders(body, "effort_low")

    async def effort(self, **fields):
        """The number in the effort line, or None if the prompt does not think."""
        text = FULL.decode((await self.submit(HELLO | fields)).input_ids)
        self.assertEqual(text.endswith("<think>"), "Effort" in text)
        return int(text.split()[2]) if "Effort" in text else None

    async def test_the_thinking_switch_and_efforts(self):
        for fields, effort in [
            ({"reasoning_effort": "minimal"}, 50),
            ({"reasoning_effort": "medium"}, 75),
            ({"reasoning_effort": 7}, 7),
            ({"reasoning_effort": 0.29}, 29),
            ({"reasoning_effort": 0}, 1),
            ({"reasoning_effort": "max", "thinking": {"type": "disabled"}}, None),
            ({"thinking": {"type": "disabled"}, "chat_template_kwargs": {"thinking": True}}, 75),
            ({"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"}, 75),
            ({"output_config": {"effort": "max"}}, 100),
            ({"enable_thinking": True}, 75),
            ({"chat_template_kwargs": {"thinking_budget": 256}}, 75),
            ({"reasoning": {"max_tokens": 256}}, 75),
            ({"thinking_budget": 0}, None),
            ({"thinking_budget": 256, "reasoning_effort": "none"}, None),
            ({"reasoning": {"enabled": False, "effort": "low"}}, None),
        ]:
            self.assertEqual(await self.effort(**fields), effort, fields)
        self.start(default_thinking=True, default_reasoning_effort="12")
        self.assertEqual([await self.effort(), await self.effort(reasoning_effort="none")], [12, None])

    async def test_a_budget_applies_only_to_a_reply_that_begins_as_reasoning(self):
        message = await self.submit(HELLO | {"thinking": {"type": "enabled", "budget_tokens": 9}})
        self.assertEqual(message.guidance, Guidance(None, END_THINK, 9))
        message = await self.submit(HELLO | {"reasoning": {"enabled": True, "max_tokens": 7}})
        self.assertEqual(message.guidance, Guidance(None, END_THINK, 7))
        for name in ("system_thinking_off", "prefix_continuation_thinking"):
            self.assertIsNone((await self.submit(CASES[name]["request"] | {"thinking_budget": 9})).guidance)

    async def test_sampling_is_as_sent_even_when_thinking(self):
        shared = {"temperature": 0.2, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "frequency_penalty": 1}
        own = {"max_completion_tokens": 9, "max_tokens": 4, "min_tokens": 2, "seed": 5, "ignore_eos": True, "n": 2}
        message = await self.submit(HELLO | shared | own | {"reasoning_effort": "low", "top_logprobs": 30})
        expected = shared | {"max_new_tokens": 9, "min_new_tokens": 2, "seed": 5, "stop_token_ids": ()}
        self.assertEqual({name: getattr(message.sampling, name) for name in expected}, expected)
        self.assertEqual((len(self.sent), message.logprobs.top), (2, 30))
        message = await self.submit(HELLO)
        self.assertEqual(len(message.input_ids) + message.sampling.max_new_tokens, self.manager.config.context_len)

    async def test_every_protocol_takes_every_name_of_the_length_limit(self):
        for read in (read_chat_completion, read_response, read_messages):
            for name in ("max_completion_tokens", "max_output_tokens", "max_tokens"):
                message = await self.submit(HELLO | {"input": "Hello", name: 7}, read)
                self.assertEqual(message.sampling.max_new_tokens, 7, name)

    async def test_input_ids_replace_the_rendering_and_need_no_library(self):
        with mock.patch.dict(sys.modules, {"deepseek_recipe": None}):
            self.assertEqual((await self.submit({"input_ids": [5, 6]})).input_ids, [5, 6])
            await self.assert_refused(HELLO, "deepseek-recipe")

    async def test_refusals_name_the_cause(self):
        call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "camera", "arguments": "{}"}}]}
        result = {"role": "tool", "tool_call_id": "a", "content": "x"}
        deep = {}
        for _ in range(200):
            deep = {"items": deep}
        for fields, cause in [
            ({"messages": []}, "no messages"),
            ({"messages": [{"role": "bard", "content": "x"}]}, r"messages\[0\].role"),
            ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
            ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "neither an image nor"),
            ({"messages": [user("\ud800")]}, "surrogate"),
            ({"messages": [user("x"), user(RED) | {"role": "assistant"}, user("y")]}, "cannot hold an image"),
            ({"messages": [user("x"), result]}, "no open call"),
            ({"messages": [user("x"), call, result, result]}, "no open call"),
            ({"messages": [user("x"), call]}, "no results"),
            ({"continue_final_message": True}, "continued"),
            ({"reasoning_effort": 101}, "effort"),
            ({"reasoning_effort": 1.0}, "effort"),
            ({"thinking_budget": -1}, "thinking_budget"),
            ({"chat_template_kwargs": {"preserve": True}}, "preserve"),
            ({"chat_template_kwargs": {"drop_thinking": "no"}}, "drop_thinking"),
            ({"tools": [tool(), tool()]}, "Two tools"),
            ({"tools": [tool('a">')]}, "named"),
            ({"tools": [tool(parameters=deep)]}, "nesting"),
            ({"tools": [{"type": "custom"}]}, "custom"),
            ({"tool_choice": "required"}, "no `tools`"),
            ({"tools": [tool()], "tool_choice": tool("radio")}, "radio"),
            ({"functions": [{}]}, "functions"),
            ({"guided_json": CAMERA}, "guided_json"),
            ({"sampling_params": {"temperature": 0}}, "sampling_params"),
            ({"response_format": {"type": "json_schema"}}, "schema"),
            ({"response_format": {"type": "regex", "regex": "("}}, "regex"),
            ({"response_format": {"type": "regex", "regex": "a"}, "regex": "b"}, "not both"),
            ({"json_schema": {"description": "x" * 2**16}, "n": 1024}, "grammar in all"),
            ({"max_tokens": 10**6}, "context"),
            ({"messages": [user("x" * 10**6)]}, "characters cannot fit"),
            ({"logprob_start_len": 0}, "return_meta_info"),
        ]:
            await self.assert_refused(HELLO | fields, cause)
        await self.assert_refused({"input": "x", "conversation": "a"}, "conversation", read_response)
        await self.assert_refused(
            HELLO | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_", read_messages
        )
        for read in (read_response, read_messages):
            misplaced = {"input": "x", "response_format": {"type": "json_object"}}
            await self.assert_refused(HELLO | misplaced, "response_format", read)
        await self.assert_refused(HELLO | {"n": 2}, "`n`", read_messages)
        upload = {"role": "user", "content": [{"type": "container_upload"}]}
        await self.assert_refused({"messages": [upload]}, r"messages\[0\].content\[0\].type", read_messages)


class ImagesTest(FrontCase):
    async def generate(self, **body):
        self.sent.clear()
        await self.manager.submit(parse_generate(body).prompts)
        return list(self.sent)

    async def test_a_dropped_image_is_not_read(self):
        body = copy.deepcopy(CASES["developer_dropped_with_image"]["request"])
        body["messages"][0]["content"][1] = image("data:image/png;base64,AAAA")
        await self.assert_refused(body, "Image 0: .*PNG")
        self.start(developer_role="user")
        self.assertEqual(colours(await self.submit(body)), ["orange"])

    async def test_a_uuid_moves_with_its_image_and_stays_within_its_salt(self):
        body = copy.deepcopy(CASES["tool_images_reversed"]["request"]) | {"cache_salt": "mine"}
        south, north = (message["content"][1] for message in body["messages"][2:])
        south["uuid"], north["uuid"] = "s", "n"
        first = await self.submit(body)
        south["image_url"] = north["image_url"] = None
        self.assertEqual((await self.submit(body)).images, first.images)
        south["uuid"], north["uuid"] = "n", "s"
        self.assertEqual(colours(await self.submit(body)), ["blue", "red"])
        for other in ({"cache_salt": "theirs"}, {"extra_key": "k"}, {"cache_salt": "", "extra_key": "mine"}):
            await self.assert_refused(body | other, "uuid 's'")

    async def test_an_upload_is_kept_only_under_a_salt_or_a_key(self):
        upload, reference = ({"messages": [{"role": "user", "content": [image(url, uuid="a")]}]} for url in (RED, None))
        self.assertEqual(colours(await self.submit(upload)), ["red"])
        await self.assert_refused(reference, "needs a `cache_salt` or `extra_key`")
        await self.submit(upload | {"extra_key": "k"})
        self.assertEqual(colours(await self.submit(reference | {"extra_key": "k"})), ["red"])

    async def test_data_replaces_an_upload_even_for_a_reference_in_front_of_it(self):
        for name in ("red", "blue"):
            content = [image(None, uuid="a"), image(COLOURS[name], uuid="a")]
            body = {"messages": [{"role": "user", "content": content}], "cache_salt": "mine"}
            self.assertEqual(colours(await self.submit(body)), [name] * 2)

    def test_the_store_forgets_what_was_used_longest_ago(self):
        store = SharedLru(6, len)
        for key in "aab":
            store.put(key, b"rgb")
        store.get("a")
        store.put("c", b"rgb")
        self.assertEqual([key for key in "abc" if store.get(key)], ["a", "c"])

    async def test_generate_takes_one_image_or_several_for_one_prompt_or_several(self):
        (single,) = await self.generate(text="a<｜deepseek_image｜>", image_data=RED.split(",")[1])
        self.assertEqual(colours(single), ["red"])
        prompts = [[IMAGE, IMAGE, 5], [5], [6, IMAGE]]
        batch = await self.generate(input_ids=prompts, image_data=[[BLUE, {"url": RED}], None, RED])
        self.assertEqual(list(map(colours, batch)), [["blue", "red"], [], ["red"]])
        self.assertEqual(list(map(unexpanded, batch)), prompts)
        (again,) = await self.generate(input_ids=batch[0].input_ids, image_data=[BLUE, RED])
        self.assertEqual((again.input_ids, again.images), (batch[0].input_ids, batch[0].images))

    async def test_an_empty_string_is_no_image(self):
        batch = await self.generate(input_ids=[[5], [IMAGE]], image_data=["", RED])
        self.assertEqual(list(map(colours, batch)), [[], ["red"]])
        for empty in ([""], {}):
            with self.assertRaisesRegex(RequestError, "Image 0: It has neither data nor"):
                await self.generate(input_ids=[IMAGE], image_data=empty)

    async def test_placeholders_and_images_must_pair_up(self):
        for prompt in ([5], [IMAGE, IMAGE]):
            with self.assertRaisesRegex(RequestError, "placeholders, but 1 images"):
                await self.generate(input_ids=prompt, image_data=RED)

    async def test_a_local_file_needs_the_flag(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "a.png").write_bytes(base64.b64decode(RED.split(",")[1]))
        body = {"messages": [{"role": "user", "content": [image((folder / "a.png").as_uri())]}]}
        await self.assert_refused(body, "allowed-local-media-path")
        self.start(allowed_local_media_path=str(folder))
        self.assertEqual(colours(await self.submit(body)), ["red"])

    async def test_limits(self):
        one = {"messages": [user(RED)]}
        await self.assert_refused({"messages": [user(*[RED] * 257)]}, "256 images")
        size = len((await self.submit(one)).images[0].pixels)
        with mock.patch.object(images, "MAX_PIXEL_BYTES", 2 * size):
            await self.assert_refused(one | {"n": 3}, "bytes of pixels")
        with mock.patch.object(images, "READ_SECONDS", 0):
            await self.assert_refused(one, "within")
        self.start(context_length=20)
        await self.assert_refused({"messages": [user(*[RED] * 5)]}, "overflow the context")
        self.start(language_only=True)
        await self.assert_refused(one, "language-only")


if __name__ == "__main__":
    unittest.main()
