"""A strict tool's grammar against a JSON Schema validator, on calls as DeepSeek's encoder writes them.

With V41_TOKENIZER naming the folder of the published tokenizer, the same runs on that too, with more schemas.
"""

import contextlib
import copy
import itertools
import json
import os
import random
import unittest
from pathlib import Path

import jsonschema

from sgl_engram.chat.conversation import CallRules, ChatError, Conversation, Message, Tool, ToolCall
from sgl_engram.chat.deepseek.template import DeepseekTemplate
from sgl_engram.chat.template import ReplyStyle
from sgl_engram.frontend.tokenizer import Detokenizer, Tokenizer
from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.schema import objects
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

EOS = 1
STRINGS = [
    *["", "a", "ab", "abc", "b", "Paris", "12", "true", "null", " a ", "a\nb", "é漢🦜", "<", "</", "a</b>", '"', "\\"],
    *['{"x": 1}', "<think>", "｜DSML｜", "x/y", "A-1", "2024-02-29", "2023-02-29", "10.0.0.1", "::1", "1::2::3"],
    *["123e4567-e89b-12d3-a456-426614174000", "The quick brown fox, and the lazy dog."],
]
NUMBERS = [0, 1, 2, 7, -3, 100, 1234567, 0.5, -1.25, 99.9, 1.0, 7.0, -3.0, 0.0, 3e20, -1e16, 4.5e-120]
NESTED = [[], [1], [1, 2, 3], ["a"], ["ab", "é\n"], [{"x": 1}], {}, {"x": 1}, {"x": "a"}, {"x": 2, "y": "ab"}]
VALUES = [*STRINGS, *NUMBERS, 1e-05, -2.5e-07, True, False, None, *NESTED, {"x": {"x": {}}}, "a\x7f\x01"]
PATTERNS = [
    *["^[a-z]+$", "b", "^a", "c$", "^a$|^b$", "^(a|ab)$", r"^\d+$", r"^[\w-]{2,3}$", "(^a)|(s$)", "/", r"^\S*$"],
    *["^(?!a)[a-z]*$", r"^(?=.*\d).{3}$", r"[|$^(]", r"\.$", "^$", "^(?:a|b)+", r"\\"],
    *["(^a|y)b", "^a(b|$)", "(^|/)[xy](/|$)", r"\Ab", "(?i)^PAR"],
]
NAMES = ["a", "ab", "b c", "é", "$ref", "type", "x>y", "-n"]
GOOD_AND_BAD = {
    "date": (["2000-02-29", "1999-12-31"], ["1900-02-29", "2021-04-31", "21-01-01"]),
    "time": (["23:59:60Z", "08:30:06.28+02:00"], ["24:00:00Z", "08:30:06"]),
    "date-time": (["2031-01-02T03:04:05Z"], ["2031-01-02", "2031-01-02 03:04:05Z"]),
    "duration": (["P3W", "P1Y2DT4H", "PT0S"], ["P", "PT", "P1H"]),
    "email": (["o.w+l@barn.example"], ["owl", "a..b@c", "a@"]),
    "hostname": (["barn-1.example"], ["-barn", "a_b"]),
    "ipv6": (["::", "1::", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4", "1:2:3:4:5:6::8"], ["1:2", "1:2:3:4:5:6:7::8"]),
    "uri": (["https://barn.example/a%20b?c=d#e", "urn:x"], ["barn/a", "https://a b"]),
    "a-format-of-their-own": (["anything"], []),
}


def value_schema(rng, definitions, depth=0):
    def inner():
        return value_schema(rng, definitions, depth + 1)

    def reference():
        target = inner()
        definitions[name := f"d/{len(definitions)}"] = target
        return {"$ref": "#/$defs/" + name.replace("/", "~1")}

    def string():
        rules = {
            "minLength": rng.randrange(3),
            "maxLength": rng.choice([2, 3, 40]),
            "pattern": rng.choice(PATTERNS),
            "format": rng.choice(["date", "ipv4", "ipv6", "uuid", "path"]),
            "enum": rng.sample(STRINGS, 6),
        }
        return {"type": "string", "title": "T"} | dict(rng.sample(list(rules.items()), rng.randrange(3)))

    leaves = [
        string,
        string,
        string,
        lambda: {"type": ["string", "null"], "maxLength": 3},
        lambda: {"type": "integer", "minimum": rng.choice([-3, 1])},
        lambda: {"type": "number", rng.choice(["minimum", "exclusiveMaximum"]): rng.choice([0, 1])},
        lambda: {"type": "boolean"},
        lambda: {"enum": rng.sample([*STRINGS[:6], 1.5, 7, None, ["a"]], 3)},
        lambda: {"const": rng.choice(STRINGS)},
        lambda: rng.choice([{}, True, {"description": "Anything."}, {"minLength": 2}, {"$ref": "#/$defs/tree"}]),
    ]
    composites = [
        reference,
        lambda: reference() | {"maxLength": 2},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"allOf": [string(), string()]},
        lambda: {"oneOf": [string(), string()]},
        lambda: {"oneOf": [{"const": text} for text in rng.choices(STRINGS[:5], k=3)]},
        lambda: {"type": "string", "not": string()},
        lambda: {"type": "string", "if": string(), "then": string(), "else": string()},
        lambda: {"type": "array", "items": {"type": rng.choice(["integer", "string", "object"])}, "maxItems": 2},
        lambda: {"type": "object", "properties": {"x": {}, "y": {"$ref": "#/$defs/word"}}, "required": ["x"]},
        lambda: {"enum": [{"x": 1, "y": [2, "a"]}, [1, {}], True]},
    ]
    return rng.choice(leaves + composites * (depth < 2))()


def nested_schema(rng, depth=0):
    """Of what lies inside an array or object, where strings are JSON too."""

    def inner():
        return nested_schema(rng, depth + 1)

    def members(**fixed):
        properties = {name: inner() for name in rng.sample(["x", "y", 'q"\n'], rng.randrange(4))} | fixed
        required = [name for name in properties if name in fixed or rng.random() < 0.4]
        others = rng.choice([{}, {"additionalProperties": False}, {"additionalProperties": inner()}])
        return {"type": "object", "properties": properties, "required": required} | others

    def count():
        return {rng.choice(["minItems", "maxItems"]): rng.randrange(4) for _ in range(rng.randrange(3))}

    bound = {rng.choice(["minimum", "maximum", "exclusiveMinimum"]): rng.choice([0, 1, 7, -2.5e-7, 2e-5])}
    leaves = [
        {"type": "string"},
        {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        {"type": "string", "pattern": "^[a-z]+$"},
        {"type": rng.choice(["integer", "number", "boolean"])},
        {"type": rng.choice(["integer", "number"])} | bound,
        {"enum": rng.sample(VALUES, 4)},
        {},
    ]
    composites = [
        members,
        members,
        lambda: {"type": "array", "items": inner()} | count(),
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": rng.choice([False, inner()])} | count(),
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"oneOf": [members(kind={"const": kind}) for kind in ("a", 1, True)]},
        lambda: members() | {"oneOf": [{"required": ["x"]}, {"required": ["y", "z"]}]},
    ]
    return rng.choice(composites)() if depth == 0 or (depth < 3 and rng.random() < 0.4) else rng.choice(leaves)


def near_value(rng, schema):
    """A value that is likely to be valid, with its members in any order."""
    if not isinstance(schema, dict) or rng.random() < 0.04:
        return rng.choice(VALUES)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        rest = {name: value for name, value in schema.items() if not name.endswith("Of")}
        return near_value(rng, (option := rng.choice(options)) | rest | {"also": option.get("required", [])})
    if schema.get("type") == "array":
        items = schema.get("prefixItems", []) + [schema["items"]] * 4
        return [near_value(rng, item) for item in items[: rng.randrange(5)]]
    if schema.get("type") == "object":
        needed = [*schema["required"], *schema.get("also", [])]
        names = sorted({*needed, *(name for name in [*schema["properties"], "z"] if rng.random() < 0.4)})
        schemas = {name: schema["properties"].get(name, schema.get("additionalProperties")) for name in names}
        return {name: near_value(rng, schemas[name]) for name in rng.sample(names, len(names))}
    return rng.choice([*filter(jsonschema.Draft202012Validator(schema).is_valid, rng.sample(VALUES, 25))] or VALUES)


def tool_schema(rng):
    """And its parameters' names, in order."""
    definitions = {
        "word": {"type": "string", "minLength": 2},
        "tree": {"type": "object", "properties": {"x": {"$ref": "#/$defs/tree"}}, "additionalProperties": False},
    }
    names = rng.sample(NAMES, rng.randrange(1, 4))
    body = {
        "type": "object",
        "properties": {name: value_schema(rng, definitions) for name in names},
        "required": [name for name in names if rng.random() < 0.5],
    }
    if (others := rng.choice([None, False, False, True, {"type": "string", "maxLength": 2}])) is not None:
        body["additionalProperties"] = others
    definitions["body"] = body
    top = rng.choice([body, body, {"$ref": "#/$defs/body"}, {"allOf": [body, {"required": names[:1]}]}])
    return top | {"$defs": definitions}, names


class CallSchemasTest(unittest.TestCase):
    folder, schemas = TINY_CHECKPOINT, 200

    @classmethod
    def setUpClass(cls):
        cls.tokenizer = Tokenizer(file := Path(cls.folder) / "tokenizer.json")
        cls.template = DeepseekTemplate(cls.tokenizer, None, "system")
        cls.compiler = GrammarCompiler(file, None, [EOS])

    def matcher(self, schema, strict=True):
        rules = CallRules((Tool("f", "", schema, strict),), required=True)
        return self.compiler.matcher(self.compiler.check("lark", self.template.call_grammar(rules, None, True)))

    def encoded(self, arguments):
        call = Message("assistant", calls=(ToolCall("1", "f", json.dumps(arguments)),))
        messages = (Message("user", ("Go",)), call, Message("tool", ("Done",), call_id="1"))
        ids = list(self.template.render(Conversation(messages), 10**6, "").input_ids)
        return ids[ids.index(self.template.reasoning_end) + 1 : ids.index(EOS) + 1]

    def passes(self, matcher, arguments):
        matcher, ids = matcher.deep_copy(), self.encoded(arguments)
        if not all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in ids):
            return False
        parser = self.template.parser(ReplyStyle(rules=CallRules((Tool("f", "", {}),))))
        text = Detokenizer(self.tokenizer, True)
        parts = [part for token in ids[:-1] for part in parser.feed(token, text.step(token))]
        (call,) = parts + parser.finish("", True)
        self.assertEqual(call.arguments, json.dumps(arguments, ensure_ascii=False))
        return True

    def test_exactly_the_valid_calls_pass_and_they_parse_back(self):
        rng, verdicts = random.Random(0), []
        for _ in range(self.schemas):
            schema, names = tool_schema(rng)
            validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
            properties = schema["$defs"]["body"]["properties"]
            fitting = {name: list(filter(validator.evolve(schema=properties[name]).is_valid, VALUES)) for name in names}
            try:
                matcher = self.matcher(schema)
            except ValueError as error:
                self.assertRegex(str(error), "allows no value", schema)
                continue
            for _ in range(12):
                arguments = {
                    name: rng.choice(fitting[name] if fitting[name] and rng.random() < 0.7 else VALUES)
                    for name in rng.sample(names, len(names))
                    if rng.random() < 0.85
                } | ({"other": rng.choice(VALUES)} if rng.random() < 0.2 else {})
                verdicts.append(validator.is_valid(arguments))
                self.assertEqual(self.passes(matcher, arguments), verdicts[-1], (arguments, schema))
        self.assertGreater(min(verdicts.count(True), verdicts.count(False)), 3 * self.schemas)
        self.assertGreater(len(verdicts), 0.9 * 12 * self.schemas)

    def test_nested_values_and_unions_at_the_top(self):
        rng, verdicts = random.Random(2), []
        for _ in range(self.schemas // 2):
            schema = nested_schema(rng)
            if "oneOf" not in schema or 'q\\"' in json.dumps(schema):
                schema = {"type": "object", "properties": {"a": schema}, "required": []}
            validator = jsonschema.Draft202012Validator(schema)
            try:
                matcher = self.matcher(schema)
            except ChatError as error:
                self.assertRegex(str(error), "allows no value", schema)
                continue
            for arguments in (
                near_value(rng, schema | {"required": ["a"]} if "oneOf" not in schema else schema) for _ in range(12)
            ):
                if isinstance(arguments, dict):
                    verdicts.append(validator.is_valid(arguments))
                    self.assertEqual(self.passes(matcher, arguments), verdicts[-1], (arguments, schema))
        self.assertGreater(min(verdicts.count(True), verdicts.count(False)), self.schemas)

    def test_long_and_wide_values(self):
        names = [f"p{at}" for at in range(70)]
        wide = self.matcher({"properties": {"a": {"required": names}}})
        self.assertTrue(self.passes(wide, {"a": dict.fromkeys(names[63:] + names[62::-1], 1)}))
        self.assertFalse(self.passes(wide, {"a": dict.fromkeys(names[:-1], 1)}))
        links = {f"d{at}": {"properties": {"k": {"$ref": f"#/$defs/d{(at + 1) % 100}"}}} for at in range(100)}
        self.assertTrue(self.passes(self.matcher({"$ref": "#/$defs/d0", "$defs": links}), {"k": {"k": 1}}))
        table = self.matcher({"properties": {"a": {"properties": {"x": {}}}, "b": {"maxItems": 10**6}}})
        ids = self.encoded({"a": {f"k{at}": at for at in range(2500)}, "b": [0] * 2500})
        self.assertTrue(table.consume_tokens(ids), table.get_error())

    def test_patterns_and_formats(self):
        for pattern in PATTERNS:
            schema = {"properties": {"a": {"type": "string", "pattern": pattern}}}
            matcher, validator = self.matcher(schema), jsonschema.Draft202012Validator(schema)
            for arguments in ({"a": text} for text in STRINGS[:23]):
                self.assertEqual(self.passes(matcher, arguments), validator.is_valid(arguments), (pattern, arguments))
        for name, (good, bad) in GOOD_AND_BAD.items():
            matcher = self.matcher({"properties": {"a": {"type": "string", "format": name}}})
            self.assertEqual([text for text in good + bad if self.passes(matcher, {"a": text})], good)

    def test_patterns_of_nested_strings_and_of_keys(self):
        texts = [*STRINGS[:23], "a\x7f\x01", "\n\n1", "n", "\t1"]
        for pattern in [*PATTERNS, "n", r"^[^a]+$", r"\x22|\u0009"]:
            rule = {"patternProperties": {pattern: {"type": "integer"}, "^.$": {"minimum": 1}}}
            for inner, values in [
                ({"items": {"pattern": pattern, "maxLength": 4}}, [[text] for text in texts]),
                ({"items": {"pattern": pattern, "enum": texts[::2]}}, [[text] for text in texts[:8]]),
                (rule | {"properties": {"ab": {}}}, [{text: value} for text in texts for value in (0, None)]),
            ]:
                schema = {"properties": {"a": inner}}
                matcher, validator = self.matcher(schema), jsonschema.Draft202012Validator(schema)
                for arguments in ({"a": value} for value in values):
                    self.assertEqual(self.passes(matcher, arguments), validator.is_valid(arguments), (inner, arguments))
        for name, (good, bad) in GOOD_AND_BAD.items():
            matcher = self.matcher({"properties": {"a": {"items": {"format": name}}}})
            self.assertEqual([text for text in good + bad if self.passes(matcher, {"a": [text]})], good)

    def test_key_patterns_and_counts_leave_the_order_free(self):
        pair, closed = {"properties": {"x": {"type": "integer"}, "y": {}}}, {"additionalProperties": False}
        objects = [dict.fromkeys(keys, 1.0) for size in range(4) for keys in itertools.permutations("xyz", size)]
        for conditions in [
            pair | {"patternProperties": {"^[yz]$": {"type": "integer"}}} | closed,
            pair | {"minProperties": 1},
            pair | {"maxProperties": 2} | closed,
            {"minProperties": 1, "maxProperties": 2},
            {"maxProperties": 0},
        ]:
            for schema, values in [
                (conditions, objects),
                ({"properties": {"a": conditions}}, [{"a": o} for o in objects]),
            ]:
                matcher, validator = self.matcher(schema), jsonschema.Draft202012Validator(schema)
                for arguments in values:
                    self.assertEqual(
                        self.passes(matcher, arguments), validator.is_valid(arguments), (schema, arguments)
                    )

    def test_a_long_string_keeps_its_bound(self):
        matcher = self.matcher({"properties": {"a": {"type": "string", "maxLength": 600}}})
        text = "Ünïcode </ and plain words. " * 30
        self.assertEqual([self.passes(matcher, {"a": text[:length]}) for length in (600, 601)], [True, False])
        pairs = self.matcher({"properties": {"a": {"type": "string", "maxLength": 5, "pattern": "^(..)*$"}}})
        self.assertEqual([size for size in range(7) if self.passes(pairs, {"a": "a" * size})], [0, 2, 4])

    def test_a_bounded_number_may_have_an_exponent(self):
        matcher = self.matcher({"properties": {"a": {"type": "number", "exclusiveMinimum": 1e-7, "maximum": 1e-5}}})
        numbers = [1e-8, 1e-7, 1e-6, 9.5e-6, 1e-5, 1.5e-5, -1e-6, 1e20]
        self.assertEqual([number for number in numbers if self.passes(matcher, {"a": number})], [1e-6, 9.5e-6, 1e-5])
        sizes = [1e-9, 2e-6, 2.09e-6, 2.1e-6, 2.11e-6, 2.2e-6, 9.9e-6, 1e-5, 1, 1e16, 3.5e20, 3.51e20, 1e300]
        numbers = sizes + [-size for size in sizes]
        for name, bound in itertools.product(("minimum", "maximum", "exclusiveMinimum"), (2.1e-6, -2.1e-6, 1e-5)):
            schema = {"properties": {"a": {"type": "number", name: bound}}}
            matcher, validator = self.matcher(schema), jsonschema.Draft202012Validator(schema)
            for arguments in ({"a": number} for number in numbers):
                self.assertEqual(self.passes(matcher, arguments), validator.is_valid(arguments), (schema, arguments))

    def test_a_union_at_the_top(self):
        one = {"properties": {"kind": {"const": "one"}, "a": {"type": "integer"}}, "required": ["kind", "a"]}
        two = {"properties": {"kind": {"const": "two"}, "a": {"type": "array"}}, "required": ["kind"]}
        matcher = self.matcher({"anyOf": [one, two]})
        candidates = [{"kind": kind} | rest for kind in ("one", "two") for rest in ({}, {"a": 1}, {"a": []})]
        self.assertEqual([at for at, each in enumerate(candidates) if self.passes(matcher, each)], [1, 3, 5])

    def test_a_forced_call_of_a_tool_that_is_not_strict_takes_any_order(self):
        values = {"a": 1, "b": "x", "c": [1, 2]}
        properties = {"a": {"type": "integer"}, "b": {"type": "string"}, "c": {"type": "array", "uniqueItems": True}}
        matcher = self.matcher({"properties": properties, "required": ["b"]}, strict=False)
        for names in itertools.chain.from_iterable(itertools.permutations("abc", size) for size in range(4)):
            self.assertEqual(self.passes(matcher, {name: values[name] for name in names}), "b" in names, names)
        self.assertFalse(self.passes(matcher, {"b": "x", "a": "1"}))
        many = self.matcher({"properties": {f"p{at}": {} for at in range(70)}, "required": ["p69"]}, strict=False)
        self.assertEqual([self.passes(many, {"p68": 1, name: 1, "p0": 1}) for name in ("p69", "p5")], [True, False])

    def test_a_malformed_schema_is_refused_and_never_crashes(self):
        rng = random.Random(1)
        keywords = "type enum const $ref allOf anyOf oneOf not if pattern format minLength minimum properties required"
        for _ in range(2 * self.schemas):
            schema, _ = tool_schema(rng)
            junk = rng.choice([*VALUES, "#", "#a", "#/$defs/tree/type/0", "(", ")|", "(?=", "[", "\\", 10**400])
            rng.choice(list(objects(schema)))[rng.choice(keywords.split())] = copy.deepcopy(junk)
            with contextlib.suppress(ChatError, GrammarError):
                self.matcher(schema, strict=rng.random() < 0.5)

    def test_what_cannot_be_enforced_is_named(self):
        doubling = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(40)} | {"d40": {}}
        for schema, cause in (
            ({"$ref": "#/$defs/gone"}, "'#/\\$defs/gone' points to nothing"),
            ({"$ref": "#"}, "refers only to itself"),
            ({"$ref": "#/$defs/d0", "$defs": doubling}, "expand to over"),
            ({"minProperties": 2}, "`minProperties` at the top"),
            ({"oneOf": [{}, {"type": "object"}]}, "`oneOf` at the top, whose options may overlap"),
            ({"properties": {"a": {"items": {"pattern": "[a]" * 20_000}}}}, "over 1000000 characters"),
            ({"type": "string"}, "allows no object"),
            ({"properties": {"a": {"maxLength": "3"}}}, "`maxLength` cannot be"),
            ({"properties": {"a": False}, "required": ["a"]}, "allows no value"),
        ):
            with self.subTest(cause), self.assertRaisesRegex(ChatError, f"the tool f .*{cause}"):
                self.matcher(schema)


@unittest.skipUnless(os.environ.get("V41_TOKENIZER"), "V41_TOKENIZER is not set")
class PublishedTokenizerTest(CallSchemasTest):
    folder, schemas = os.environ.get("V41_TOKENIZER"), 1000


if __name__ == "__main__":
    unittest.main()
