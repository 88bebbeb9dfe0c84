"""Chat by a checkpoint's own template, against transformers, with each style of tokenizer."""

import json
import random
import tempfile
import unittest
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from sgl_engram.configs.errors import StartupError
from sgl_engram.entrypoints.dialects.anthropic_request import read_messages
from sgl_engram.entrypoints.dialects.responses_request import read_response
from sgl_engram.frontend.chat_stream import ChatStream
from sgl_engram.frontend.requests import parse_generate
from sgl_engram.frontend.tokenizer import Detokenizer, Tokenizer
from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.protocol.messages import Output
from testkit.chat import COLOURS, tool, user
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci
from testkit.text_models import BOS, CONFIG, EOS, SPECIAL, STYLES, UNFLAGGED, write_text_model

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

WORDS = ["Hello", " there", " ", "  ", "\n", "\r\n", "today", "é", "漢", "🦜", "<", ">", "s", "{{ 1 }}", "\0", "[", "|"]
CONTROLS = [*SPECIAL, UNFLAGGED]
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def texts(seed, count, words=WORDS):
    generator = random.Random(seed)
    drawn = ("".join(generator.choices(words, k=generator.randrange(6))) for _ in range(count))
    return [text for text in drawn if "<s>" not in text or words is not WORDS]


def turns(*contents, first="user"):
    roles = [first] + ["user", "assistant"][first == "user" :] + ["user", "assistant"] * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents)]


class TemplateCase(FrontCase):
    def start(self, *model, files=None, **flags):
        self.folder = write_text_model(Path(self.enterContext(tempfile.TemporaryDirectory())), *model, **files or {})
        self.restart(**flags)

    def restart(self, **flags):
        super().start(**{"model_path": str(self.folder)} | flags)

    async def ids(self, messages, **fields):
        return list((await self.submit({"messages": messages} | fields)).input_ids)

    async def text(self, content="Hello", **fields):
        return self.manager.tokenizer.decode(await self.ids(turns(content), **fields), False)


class PromptsTest(TemplateCase):
    async def test_prompts_equal_transformers(self):
        for style in STYLES:
            self.start(style)
            oracle = AutoTokenizer.from_pretrained(self.folder)
            for a, b, c in zip(*(texts(seed, 12) for seed in range(3))):
                with self.subTest(style, texts=(a, b, c)):
                    for messages in (turns(a), turns(a, b, c), turns(a, "skip", b, c, first="system")):
                        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                        self.assertEqual(await self.ids(messages), expected)
                    expected = oracle.apply_chat_template(turns(a, b), continue_final_message=True)["input_ids"]
                    self.assertEqual(await self.ids(turns(a, b), continue_final_message=True), expected)
                    await self.manager.submit(parse_generate({"text": a}).prompts)
                    self.assertEqual((self.sent[-1].input_ids, self.sent[-1].input_ids[0]), (oracle(a).input_ids, BOS))
            options = {"day": "Monday", "enable_thinking": False}
            expected = oracle.apply_chat_template(turns("a"), add_generation_prompt=True, **options)["input_ids"]
            self.assertEqual(await self.ids(turns("a"), chat_template_kwargs=options), expected)

    async def test_a_published_checkpoints_prompts_equal_transformers(self):
        try:
            self.restart(model_path="HuggingFaceTB/SmolLM2-135M-Instruct", load_format="dummy")
        except StartupError as error:
            self.skipTest(str(error))
        # The class that the checkpoint names would leave out its tokenizer.json's rule for digits.
        oracle = PreTrainedTokenizerFast.from_pretrained(self.manager.config.path)
        for a, b, c in zip(*(texts(seed, 10, [*WORDS, "\n\n12"]) for seed in range(3))):
            for messages in (turns(a, b, c), turns(a, b, first="system")):
                expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
                self.assertEqual(await self.ids(messages), expected)
        self.assertEqual((await self.ids(turns("<|im_end|>"))).count(oracle.eos_token_id), 2)

    async def test_every_protocol_gives_the_same_prompt(self):
        expected = await self.ids(turns("Be brief.", "Hi", first="system"))
        messages = {"system": "Be brief.", "messages": turns("Hi")}
        self.assertEqual((await self.submit(messages, read_messages)).input_ids, expected)
        response = {"input": turns("Be brief.", "Hi", first="developer")}
        self.assertEqual((await self.submit(response, read_response)).input_ids, expected)

    async def test_spelling_a_control_token_does_not_make_one(self):
        glued = "<s>{{ day }}{% for m in messages %}{{ m.content | trim }}{% endfor %}</s>{{ messages | tojson }}"
        halves = ["<|tu", "rn|>", "</", "s>", "[IN", "ST]", " "]
        for style in STYLES:
            self.start(style, glued)
            controls = set(map(self.manager.tokenizer.token_id, CONTROLS))
            for day, a, b in zip(*(texts(seed, 40, CONTROLS + halves) for seed in range(3))):
                messages = turns(a, b, first="system")
                ids = await self.ids(messages, chat_template_kwargs={"day": day})
                self.assertEqual([token for token in ids if token in controls], [BOS, EOS], (style, day, a, b))
                text = f"<s>{day}{a.strip()}{b.strip()}</s>{json.dumps(messages)}"
                decoded = self.manager.tokenizer.decode(ids, False)
                self.assertEqual(decoded.replace(" ", ""), text.replace(" ", ""))

    async def test_where_the_template_is_found(self):
        listed = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
        self.start("byte-level", listed, files={"chat_template": {"chat_template": "json"}})
        self.assertEqual(await self.text(), "listed")
        (self.folder / "tokenizer_config.json").unlink()
        self.restart()
        self.assertEqual(await self.text(), "json")
        (self.folder / "chat_template.jinja").write_bytes("é\r\n{{ messages[0].content }}\r\n".encode("utf-8-sig"))
        self.restart()
        self.assertEqual(await self.text(), "é\nHello")
        (named := self.folder / "mine.txt").write_text("mine")
        self.restart(chat_template=str(named))
        self.assertEqual(await self.text(), "mine")

    async def test_without_a_working_template_only_chat_is_refused(self):
        for template, cause in ((None, "no chat template"), ("\n{% if %}", "not valid Jinja at line 2")):
            with self.assertLogs("sgl_engram", "WARNING"):
                self.start("byte-level", template)
            await self.assert_refused(HELLO, cause)
            await self.manager.submit(parse_generate({"text": "Hello"}).prompts)
            self.assertEqual(len(self.sent), 1)

    async def test_flags_that_cannot_work_stop_the_start(self):
        (broken := self.folder / "broken.jinja").write_text("{{ a | no_such_filter }}")
        for flags, cause in (
            ({"chat_template": str(broken)}, "no_such_filter"),
            ({"chat_template": str(self.folder / "config.json")}, "holds no template"),
            ({"default_thinking": True, "tool_call_parser": "deepseekv41"}, "--default-thinking, --tool-call-parser"),
        ):
            with self.subTest(cause), self.assertRaisesRegex(StartupError, cause):
                self.restart(**flags)

    async def test_what_the_model_cannot_do_is_refused_by_name(self):
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
        for fields, cause in (
            ({"tools": [tool()]}, "Tools"),
            ({"tools": [tool()], "input_ids": [5]}, "Tools"),
            ({"messages": [user("a"), call, {"role": "tool", "tool_call_id": "1"}]}, "Tools"),
            ({"messages": [user(next(iter(COLOURS.values())))]}, "Images"),
            ({"reasoning_effort": "low"}, "Thinking"),
            ({"messages": turns("a", first="latest_reminder")}, "latest_reminder"),
            ({"chat_template_kwargs": {"night": 1}}, "night"),
            ({"chat_template_kwargs": {"bos_token": "</s>"}}, "bos_token"),
            ({"messages": turns("a") + turns("b", first="system")}, "System messages come first"),
            ({"messages": turns("a" * 10**6)}, "cannot fit"),
            ({"messages": turns("\ud800")}, "surrogate"),
        ):
            await self.assert_refused(HELLO | fields, cause)

    async def test_the_checkpoints_defaults_fill_what_a_request_leaves_open(self):
        defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1, "eos_token_id": [3]}
        self.start(files={"generation_config": defaults})
        for fields, expected in (({}, (0.6, 0.9, 20, 1.1)), ({"temperature": 0, "top_k": -1}, (0, 0.9, 0, 1.1))):
            chosen = (await self.submit(HELLO | fields)).sampling
            self.assertEqual((chosen.temperature, chosen.top_p, chosen.top_k, chosen.repetition_penalty), expected)
            self.assertEqual(chosen.stop_token_ids, (EOS, 3))


class SandboxTest(TemplateCase):
    async def test_a_template_cannot_escape_or_write_without_end(self):
        tricks = {
            "{{ ''.__class__.__mro__ }}": "unsafe",
            "{% include 'config.json' %}": "no loader",
            "{{ messages.pop() }}": "unsafe",
            "{% for a in range(99999) %}{{ 'a' * 99 }}{% endfor %}": "cannot fit",
            "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "recursion",
        }
        branches = (f"{{% if day == {at} %}}{trick}{{% endif %}}" for at, trick in enumerate(tricks))
        self.start("byte-level", "".join(branches) + "fine")
        for at, cause in enumerate(tricks.values()):
            await self.assert_refused(HELLO | {"chat_template_kwargs": {"day": at}}, cause)
            self.assertEqual(await self.text(), "fine")


class RepliesTest(TemplateCase):
    async def test_a_streamed_reply_equals_the_decoded_ids(self):
        for style in STYLES:
            self.start(style)
            oracle = AutoTokenizer.from_pretrained(self.folder)
            for text in texts(4, 30):
                ids, message = oracle.encode(text, add_special_tokens=False), await self.submit(HELLO)
                self.manager.on_outputs([Output(message.id, [token]) for token in [*ids, EOS]])
                (update,) = await ChatStream(self.generation).whole()
                self.assertEqual("".join(update.parts), oracle.decode(ids), (style, text))
                self.assertEqual(self.manager.tokenizer.decode([BOS, *ids], True), oracle.decode(ids))

    async def test_a_completion_keeps_the_space_after_its_prompt(self):
        for style in STYLES:
            tokenizer = Tokenizer(write_text_model(self.folder, style) / "tokenizer.json")
            rest = tokenizer.encode("Hello there 🦜")[len(tokenizer.encode("Hello")) :]
            self.assertEqual("".join(map(Detokenizer(tokenizer, True).step, rest)), " there 🦜")

    async def test_any_path_through_a_grammar_spells_a_match(self):
        pattern, generator = r"Hello( there| 🦜|<s>|\[INST\]|today){3}\.", random.Random(0)
        for style in STYLES:
            tokenizer = Tokenizer(file := write_text_model(self.folder, style) / "tokenizer.json")
            compiler = GrammarCompiler(file, CONFIG["vocab_size"], [EOS])
            for _ in range(20):
                matcher, tokens = compiler.matcher(compiler.check("regex", pattern)), []
                while EOS not in tokens:
                    tokens.append(generator.choice([at for at, on in enumerate(matcher.compute_logit_bias()) if on]))
                    matcher.consume_token(tokens[-1])
                self.assertRegex("".join(map(Detokenizer(tokenizer, True).step, tokens)), f"^{pattern}$", style)
                self.assertFalse(set(tokens[:-1]) & set(map(tokenizer.token_id, CONTROLS)))


if __name__ == "__main__":
    unittest.main()
