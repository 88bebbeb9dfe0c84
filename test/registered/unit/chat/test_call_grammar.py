"""Which replies the grammar of a request lets through."""

import json
import random
import unittest

import numpy as np

from sgl_engram.frontend.chat_stream import ChatStream
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.protocol.messages import Finish, Output
from testkit.chat import END_THINK, EOS, FULL, D, calls, ids, invoke, tool, user
from testkit.fixtures import TINY_CHECKPOINT
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

COMPILER = GrammarCompiler(TINY_CHECKPOINT / "tokenizer.json", FULL.get_vocab_size(), [EOS])
BERTH = {
    "type": "object",
    "properties": {
        "boat": {"type": "string", "description": "Its name."},
        "side": {"type": "string", "enum": ["port", "starboard"]},
        "metres": {"type": "integer", "minimum": 1, "maximum": 30},
        "note": {"type": ["string", "null"]},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/sailor"}, "maxItems": 2},
    },
    "required": ["boat", "metres"],
    "additionalProperties": False,
    "$defs": {"sailor": {"type": "object", "properties": {"age": {"enum": [7, 8]}}, "additionalProperties": False}},
}
NORTH, BOAT = invoke("camera", gate="north"), invoke("berth", boat="a", metres=3)
TOOLS = [tool(), tool("berth", BERTH, strict=True)]


class GrammarTest(FrontCase):
    async def guidance(self, **fields):
        return (await self.submit({"messages": [user("Go")], "tools": TOOLS} | fields)).guidance

    def assert_language(self, guidance, allowed, forbidden):
        for text in (*allowed, *forbidden):
            with self.subTest(text):
                matcher = COMPILER.matcher(guidance.grammar)
                passes = all(matcher.compute_logit_bias()[t] and matcher.consume_token(t) for t in [*ids(text), EOS])
                self.assertEqual(passes, text in allowed)

    async def test_free_calls_need_no_grammar(self):
        self.assertIsNone(await self.guidance(tools=[tool()]))
        self.assertIsNone(await self.guidance(tool_choice="none"))

    async def test_a_strict_tool_binds_its_own_calls_only(self):
        full = {"boat": 'Étoile "du" </Nord>\n<', "side": "port", "metres": 9, "note": None, "crew": [{"age": 7}, {}]}
        coded = calls(invoke("berth", boat="a", metres=3, code="AB"))
        self.assert_language(
            await self.guidance(),
            allowed=[
                "",
                "No call, as 1 < 2.",
                "Booking." + calls(invoke("berth", **full), invoke("camera", anything=[1], other="")),
                calls(invoke("berth", boat="", metres=1, note="hi")),
                coded,
            ],
            forbidden=[
                calls(invoke("berth", boat="a")),
                calls(invoke("berth", **full | {"metres": 31})),
                calls(invoke("berth", **full | {"side": "bow"})),
                calls(invoke("berth", **full | {"crew": [{"age": 9}]})),
                calls(invoke("berth", **full | {"extra": 1})),
                calls(invoke("berth", boat=f"a{D}", metres=1)),
                coded.replace("AB", "AZ"),
                calls(invoke("radio")),
                calls(BOAT) + "More.",
                f"a {D} b",
            ],
        )

    async def test_required_named_and_single_calls(self):
        guidance = await self.guidance(tool_choice="required", reasoning_effort="low", thinking_budget=4)
        self.assertEqual((guidance.reasoning_end, guidance.reasoning_budget), (END_THINK, 4))
        self.assert_language(guidance, [calls(NORTH), calls(BOAT, NORTH)], ["", "Hi", calls(), calls(invoke("camera"))])
        self.assert_language(
            await self.guidance(tool_choice=tool()), [calls(NORTH)], [calls(BOAT), calls(NORTH, NORTH)]
        )
        single = await self.guidance(tools=[tool()], parallel_tool_calls=False)
        self.assert_language(single, ["Hi", "Hi" + calls(NORTH)], [calls(NORTH, NORTH)])

    async def test_only_a_strict_tool_is_refused_for_its_schema(self):
        vast = {"properties": {f"p{k}": {"$ref": "#"} for k in range(900)}}
        for schema in ({"oneOf": [{}, {}]}, {"properties": {"a": {"type": "knot"}}}, {"required": 1}, vast):
            guidance = await self.guidance(tools=[tool(parameters=schema)], tool_choice="required")
            self.assert_language(guidance, [calls(NORTH)], ["Hi"])
            await self.assert_refused({"messages": [user("Go")], "tools": [tool("x", schema, strict=True)]}, "tool")

    async def test_a_format_binds_the_answer_and_leaves_room_for_calls(self):
        wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
        self.assert_language(
            await self.guidance(response_format=wanted), ["12", calls(NORTH)], ["Hi", "1" + calls(NORTH)]
        )
        guidance = await self.guidance(tools=None, response_format={"type": "json_object"})
        self.assert_language(guidance, ['{"a": 1}'], ["[]", calls(NORTH)])
        self.assert_language(await self.guidance(tools=None, ebnf='root ::= "a" | "b"'), ["b"], ["c"])
        await self.assert_refused({"messages": [user("Go")], "tools": TOOLS, "regex": "a"}, "no room")

    async def test_a_raw_prompt_that_opens_reasoning_delays_its_grammar(self):
        for text, end in (("Hi<think>", END_THINK), ("<think>Hi</think>", None)):
            await self.manager.submit(parse_generate({"text": text, "sampling_params": {"regex": "a+"}}).prompts)
            self.assertEqual(self.sent[-1].guidance.reasoning_end, end)
            self.assert_language(self.sent[-1].guidance, ["aa"], ["b"])

    async def test_whatever_the_grammar_allows_is_read_as_valid_calls(self):
        rng, closers = random.Random(0), [*ids(f'</{D}"]}}'), EOS]
        for _ in range(25):
            guidance = await self.guidance(tool_choice="required")
            matcher, tokens = COMPILER.matcher(guidance.grammar), []
            while EOS not in tokens:
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
                ways_out = [token for token in closers if token in allowed]
                tokens.append(rng.choice(ways_out if ways_out and rng.random() < 0.7 else allowed))
                self.assertTrue(matcher.consume_token(tokens[-1]))
            self.manager.on_outputs([Output(self.sent[0].id, tokens, finish=Finish("stop"))])
            (update,) = await ChatStream(self.generation).whole()
            self.assertEqual((update.finish, update.sample.dropped_calls), ("tool_calls", 0), FULL.decode(tokens))
            for call in update.parts:
                arguments = json.loads(call.arguments)
                self.assertIsInstance(arguments["gate" if call.name == "camera" else "boat"], str)
                self.assertIn(arguments.get("metres", 1), range(1, 31))


if __name__ == "__main__":
    unittest.main()
