"""A costly grammar is refused before it is compiled, and a slow one holds up no other request."""

import asyncio
import json
import threading
import unittest
from unittest import mock

from sgl_engram.grammar.compiler import GrammarCompiler
from testkit.chat import COLOURS, tool, user
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

HELLO = {"messages": [user("Hello")]}


def properties(count, prefix="p", required=False):
    names = [f"{prefix}{at}" for at in range(count)]
    return {"type": "object", "properties": {name: {} for name in names}, "required": names * required}


class CostlyGrammarsTest(FrontCase):
    async def test_refusals_name_the_limit_and_never_reach_the_compiler(self):
        wide = properties(5500)
        halves = {"allOf": [{"$ref": "#/$defs/a"}, properties(300)], "$defs": {"a": properties(300, "q")}}
        with mock.patch.object(GrammarCompiler, "matcher", side_effect=AssertionError("compiled")):
            for fields, cause in (
                ({"json_schema": wide}, "over 480 optional properties in one object"),
                ({"json_schema": {"items": halves} | {"$defs": halves["$defs"]}}, "over 480 optional"),
                ({"ebnf": f"start: %json {json.dumps(wide)}"}, "over 480 optional"),
                ({"tools": [tool(parameters={"properties": {"a": wide}}, strict=True)]}, "over 480 optional"),
                ({"tools": [tool(parameters=wide, strict=True)]}, "over 480 optional"),
                ({"json_schema": properties(5001, required=True)}, "over 5000 properties in one object"),
                ({"json_schema": {"anyOf": [properties(400)] * 26}}, "over 10000 properties"),
                ({"json_schema": {"patternProperties": properties(101)["properties"]}}, "over 100 `patternProp"),
                ({"ebnf": "".join(f'r{at} ::= "a"\n' for at in range(1001))}, "over 1000 rules"),
            ):
                await self.assert_refused(HELLO | fields, cause)

    async def test_a_schema_at_the_limit_compiles(self):
        for fields in ({"json_schema": properties(480)}, {"tools": [tool(parameters=properties(480), strict=True)]}):
            self.assertTrue((await self.submit(HELLO | fields)).guidance.grammar)

    async def test_slow_grammars_hold_up_neither_grammars_nor_images(self):
        release, compile_grammar = threading.Event(), GrammarCompiler.matcher
        self.addCleanup(release.set)
        picture = {"messages": [user(COLOURS["red"])]}

        def slowly(compiler, grammar):
            return ("slow" not in grammar or release.wait()) and compile_grammar(compiler, grammar)

        with mock.patch.object(GrammarCompiler, "matcher", slowly):
            slow = [asyncio.create_task(self.submit(picture | {"regex": f"slow{at}"})) for at in range(40)]
            await asyncio.sleep(0)
            for body in (HELLO | {"json_schema": {}}, picture, HELLO):
                await asyncio.wait_for(self.submit(body), 60)
            self.assertFalse(any(task.done() for task in slow))
            release.set()
            await asyncio.gather(*slow)


if __name__ == "__main__":
    unittest.main()
