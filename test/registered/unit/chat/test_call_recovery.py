"""What the parser makes of a model's slips."""

import json
import random
import unittest

from sgl_engram.chat.conversation import CallRules, Reasoning, Tool, ToolCall
from sgl_engram.chat.deepseek.template import DeepseekTemplate
from sgl_engram.chat.template import ReplyStyle
from sgl_engram.frontend.tokenizer import Detokenizer, Tokenizer
from sgl_engram.grammar.compiler import GrammarCompiler
from testkit.chat import D, calls, invoke, parameter
from testkit.fixtures import REPOSITORY
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

FILE = REPOSITORY / "python/sgl_engram/data/v41-nano/tokenizer.json"
TOKENIZER = Tokenizer(FILE)
TEMPLATE = DeepseekTemplate(TOKENIZER, None, "system")
PROPERTIES = {"text": {"$ref": "#/$defs/text"}, "copies": {"type": "integer"}, "loud": {"type": "boolean"}}
PROPERTIES["note"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
SCHEMA = {"properties": PROPERTIES, "required": ["text"], "$defs": {"text": {"type": "string"}}}
RULES = CallRules((Tool("jot", "", SCHEMA), Tool("rest", "", {})))
JOT, END, END_PARAMETER = f'<{D} invoke name="jot">\n', f"</{D} invoke>\n", f"</{D} parameter>"
SEED, REST = ("jot", {"text": "seed"}), ("rest", {})
WHOLE = invoke("jot", text="seed")
BOX = "<｜ref｜>owl<｜/ref｜><｜box｜>[[1,2,3,4]]<｜/box｜><｜point｜><｜/point｜><｜polygon｜><｜/polygon｜>"


def parts_of(text, is_complete=True, **style):
    parser, detokenizer = TEMPLATE.parser(ReplyStyle(**{"rules": RULES} | style)), Detokenizer(TOKENIZER, True)
    parts = [part for token in TOKENIZER.encode(text, False) for part in parser.feed(token, detokenizer.step(token))]
    return parts + parser.finish("", is_complete), parser.dropped_calls


def read(text, **options):
    """The reasoning, the answer, the calls and how many were lost."""
    parts, dropped = parts_of(text, **options)
    return (
        "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "".join(part for part in parts if isinstance(part, str)),
        [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)],
        dropped,
    )


def written(name, value, attribute=""):
    return f'<{D} parameter name="{name}"{attribute}>{value}{END_PARAMETER}\n'


class RecoveryTest(unittest.TestCase):
    def test_slips_in_tags(self):
        both = ("jot", {"text": "seed", "copies": 2})
        unclosed = parameter("text", "seed").replace(END_PARAMETER, "")
        for markup, expected in [
            (f'<{D} invoke name="rest"/>\n', REST),
            (f'<{D} invoke name="rest" />{END}', REST),
            (f"<{D}invoke name='rest' ></{D}invoke>", REST),
            (f'<{D} invoke name="rest"\n{END}', REST),
            (JOT + f'<{D} parameter string="True" name="text">seed{END_PARAMETER}' + END, SEED),
            (JOT + f'<{D} parameter name="text" string="true"/>' + END, ("jot", {"text": ""})),
            (JOT + unclosed + parameter("copies", 2) + END, both),
            (JOT + unclosed.rstrip() + parameter("copies", 2) + END, both),
            (JOT + unclosed + END, SEED),
            (JOT + parameter("text", "seed"), SEED),
            (WHOLE.replace(END_PARAMETER, f"</{D} param>"), SEED),
            (WHOLE.replace(f"{END_PARAMETER}\n", f"</{D} parameter"), SEED),
            (WHOLE + END, SEED),
            (WHOLE.replace('"jot">', '"jot"/>'), SEED),
            (f'<{D} invoke name="jot" id="1" text="seed" copies="2"/>', both),
            (JOT + f'<{D} parameter name="text" value="seed"/>' + END, SEED),
        ]:
            with self.subTest(markup):
                self.assertEqual(read("Hi" + calls(markup, WHOLE)), ("", "Hi", [expected, SEED], 0))
                self.assertEqual(read(calls(WHOLE, markup)), ("", "", [SEED, expected], 0))
        for wrapper in ("tool_calls", "function_calls", "toolcall"):
            self.assertEqual(read(calls(WHOLE).replace(" calls", f" {wrapper}")), ("", "", [SEED], 0))

    def test_slips_in_values(self):
        as_json = ' string="false"'
        for name, text, attribute, value in [
            ("text", "buy seed", "", "buy seed"),
            ("text", "12", "", "12"),
            ("copies", "12", "", 12),
            ("note", "12", "", "12"),
            ("note", "null", "", None),
            ("note", "None", "", "None"),
            ("note", "None", as_json, None),
            ("other", '{"a": [1]}', "", {"a": [1]}),
            ("other", "{{ a }}", "", "{{ a }}"),
            ("text", "Paris", as_json, "Paris"),
            ("text", "2031-01-02", as_json, "2031-01-02"),
            ("text", "True", as_json, "True"),
            ("loud", "True", as_json, True),
        ]:
            with self.subTest(text):
                self.assertEqual(read(calls(JOT + written(name, text, attribute) + END))[2], [("jot", {name: value})])

    def test_a_call_left_open_needs_the_models_own_stop_and_its_required_arguments(self):
        text = calls(WHOLE).partition(END)[0]
        self.assertEqual(read(text), ("", "", [SEED], 0))
        self.assertEqual(read(text, is_complete=False), ("", "", [], 1))
        self.assertEqual(read(text.partition(END_PARAMETER)[0]), ("", "", [], 1))
        self.assertEqual(read(JOT + parameter("copies", 2)), ("", "", [], 1))
        self.assertEqual(read(f"\n\n<{D} calls>\n{WHOLE}</{D} ca", is_complete=False), ("", "", [SEED], 0))

    def test_a_cut_sends_only_the_calls_that_had_ended(self):
        made = [f'<{D} invoke name="rest"/>', WHOLE.rstrip(), f'<{D} invoke name="rest"/>']
        text = calls(*made)
        ends = [text.index("".join(made[:count])) + len("".join(made[:count])) for count in (1, 2, 3)]
        for cut in (cut for cut in range(len(text)) if text[:cut].count("｜") % 2 == 0):
            sent = [REST, SEED, REST][: sum(end <= cut for end in ends)]
            self.assertEqual(read(text[:cut], is_complete=False)[2], sent, text[:cut])

    def test_a_stray_tag_does_not_swallow_the_answer(self):
        for stray in (END, END_PARAMETER, f"</{D} calls>", f"<{D} calls>\n", f"<{D} foo>", f"<{D}", calls(), D):
            with self.subTest(stray):
                self.assertEqual(
                    read(stray + "Three owls, no mice.\nDone."), ("", "Three owls, no mice.\nDone.", [], 0)
                )
                self.assertEqual(read(f"{stray}One owl, two." + calls(WHOLE)), ("", "One owl, two.", [SEED], 0))
        self.assertEqual(read(f'<{D} parameter name="a">Three owls.'), ("", "Three owls.", [], 0))
        self.assertEqual(read(f"<{D}Owls"), ("", "Owls", [], 0))
        self.assertEqual(read(JOT + "Three owls."), ("", "Three owls.", [], 1))

    def test_a_final_bracket_is_delivered(self):
        for text in ("less is <", "a </", "a\n\n<", "<"):
            self.assertEqual(read(text)[1], text)
        self.assertEqual([read(text, is_complete=False)[1] for text in ("less is <", "a\n\n<")], ["less is <", "a\n\n"])

    def test_calls_that_end_the_reasoning(self):
        markup = calls(WHOLE, invoke("rest"))
        for text, expected in [
            (f"hm{markup}</think>", ("hm", "", [SEED, REST])),
            (f"hm{markup}\n</think>\n\n", ("hm", "", [SEED, REST])),
            (f"hm\n{WHOLE}</think>", ("hm", "", [SEED])),
            (f"hm{markup}</think>Noted.", ("hm", "Noted.", [SEED, REST])),
            (f"use {JOT}so{markup}</think>", (f"use {JOT}so", "", [SEED, REST])),
            (f"hm{markup} or not</think>", (f"hm{markup} or not", "", [])),
            (f"hm{markup}</think>{calls(WHOLE)}", (f"hm{markup}", "", [SEED])),
            (f"hm{markup}</think>So:{calls(WHOLE)}", ("hm", "So:", [SEED])),
        ]:
            with self.subTest(text):
                self.assertEqual(read(text, reasoning=True), (*expected, 0))
        joined = read(f"hm{markup}</think>", reasoning=True, separate_reasoning=False)
        self.assertEqual(joined, ("", "hm</think>", [SEED, REST], 0))

    def test_calls_in_the_reasoning_never_get_around_a_grammar(self):
        text = "hm" + calls(WHOLE, WHOLE)
        strict = CallRules((Tool("jot", "", SCHEMA, strict=True),))
        for rules in (strict, CallRules(RULES.tools, parallel=False), CallRules(RULES.tools, True), CallRules()):
            self.assertEqual(read(text + "</think>", reasoning=True, rules=rules), (text, "", [], 0))
            self.assertEqual(read(text, reasoning=True, rules=rules, is_complete=False), (text, "", [], 0))

    def test_grounding_markers_stay_though_they_are_special(self):
        self.assertEqual(TOKENIZER.decode(TOKENIZER.encode(BOX), True), "owl[[1,2,3,4]]")
        text = f"{BOX}</think>{BOX}" + calls(invoke("jot", text=BOX))
        self.assertEqual(read(text, reasoning=True), (BOX, BOX, [("jot", {"text": BOX})], 0))
        grammar = TEMPLATE.call_grammar(CallRules(RULES.tools, parallel=False), None, False)
        matcher = GrammarCompiler(FILE, None, [1]).matcher(grammar)
        self.assertTrue(matcher.consume_tokens(TOKENIZER.encode(f"An {BOX}." + calls(WHOLE), False)))

    def test_any_jumble_gives_parts_in_order_and_leaks_no_markup(self):
        rng = random.Random(0)
        pieces = [WHOLE, JOT, END, END_PARAMETER, calls(WHOLE), f"<{D} calls>", f'<{D} parameter name="text">']
        pieces += ["</think>", "<think>", D, "<", "</", ">", '"', "\n", "owl", " ", "é"]
        for _ in range(1500):
            text = "".join(rng.choices(pieces, k=rng.randrange(9)))
            parts, _ = parts_of(text, is_complete=rng.random() < 0.7, reasoning=rng.random() < 0.5)
            order = [(Reasoning, str, ToolCall).index(type(part)) for part in parts]
            self.assertEqual(order, sorted(order), text)
            made = [part for part in parts if isinstance(part, ToolCall)]
            self.assertEqual(made, sorted(made, key=lambda call: call.id))
            self.assertNotIn(D, str([json.loads(call.arguments) for call in made]), text)
            self.assertNotIn(D, "".join(part for part in parts if isinstance(part, str)), text)


if __name__ == "__main__":
    unittest.main()
