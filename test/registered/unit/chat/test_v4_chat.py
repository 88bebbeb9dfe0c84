"""DeepSeek-V4's prompts against deepseek-recipe's, and its spelling of calls in grammars and replies."""

import json
import shutil
import tempfile
import unittest
from pathlib import Path

import deepseek_recipe as recipe
import tokenizers

from sgl_engram.configs.errors import StartupError
from sgl_engram.entrypoints.dialects.anthropic_request import read_messages
from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.entrypoints.dialects.responses_request import read_response
from sgl_engram.grammar.compiler import GrammarCompiler
from testkit import random_chats
from testkit.chat import CAMERA, COLOURS, D, calls, invoke, tool, user
from testkit.front_case import FrontCase
from testkit.registry import register_cpu_ci
from testkit.server import launch_server, scheduler_env
from testkit.tiny_v4 import v4_checkpoint

register_cpu_ci(est_time=12, suite="base-a-test-cpu")

TOKENIZER_FILE = v4_checkpoint() / "tokenizer.json"
TOKENIZER = tokenizers.Tokenizer.from_file(str(TOKENIZER_FILE))
EOS = TOKENIZER.token_to_id("<｜end▁of▁sentence｜>")
OPTIONS = recipe.ConversionOptions(default_thinking_mode=False, messages_web_search=recipe.WebSearchBehavior.Drop)
ENCODING = recipe.DeepseekV4Encoding().with_tokenizer(recipe.Tokenizer.from_file(str(TOKENIZER_FILE)))
HI = {"role": "user", "content": "Hi"}
HIGH, MAX = "Reasoning Effort: Absolute maximum", "Reasoning Effort: Beyond maximum"
CALL = (
    f'\n\n<{D}tool_calls>\n<{D}invoke name="camera">\n<{D}parameter name="gate" string="true">north</{D}parameter>\n'
    f"</{D}invoke>\n</{D}tool_calls>"
)


def reply_ids(text):
    return [*TOKENIZER.encode(text, add_special_tokens=False).ids, EOS]


class WithoutImages:
    def image(self):
        return {"type": "text", "text": self.text()}

    def other_part(self):
        return {"type": "input_file", "file_id": "f"}


class V4ChatTest(FrontCase):
    def start(self, **flags):
        super().start(**{"model_path": str(v4_checkpoint())} | flags)

    def read(self, body, read):
        return read(body, self.args, *[self.manager.inputs.chat_version] * (read is not read_chat_completion))

    def prompt(self, body, read=read_chat_completion):
        ids = self.manager.chat_processor.render(self.read(body, read)[0]).input_ids
        return TOKENIZER.decode(ids, skip_special_tokens=False)

    def test_each_protocol_renders_as_in_the_library(self):
        for generator, request_type, read in [
            (random_chats.ChatCompletions, recipe.ChatCompletionRequest, read_chat_completion),
            (random_chats.Responses, recipe.ResponsesRequest, read_response),
            (random_chats.Messages, recipe.MessagesRequest, read_messages),
        ]:
            compared = 0
            for seed in range(200):
                body = type("Chats", (WithoutImages, generator), {})(seed).body() | {"model": "DeepSeek-V4-Pro"}
                ours = self.manager.chat_processor.render(self.read(body, read)[0]).input_ids
                try:
                    theirs = request_type(body).convert(OPTIONS).conversation
                except recipe.ConversionError:  # for a notice between two results, which we put after them
                    continue
                about, expected = f"seed {seed}: {json.dumps(body)}", ENCODING.render_conversation(theirs).prompt
                self.assertEqual(TOKENIZER.decode(ours, skip_special_tokens=False), expected, about)
                self.assertEqual(ours, ENCODING.encode(theirs), about)
                compared += 1
            self.assertGreater(compared, 160)

    async def test_efforts_in_a_release_and_in_a_preview(self):
        def paragraphs():
            prompts = [self.prompt({"messages": [HI], "reasoning_effort": e}) for e in ("low", 30, "high", 80, "max")]
            return [next((text for text in (HIGH, MAX) if text in prompt), None) for prompt in prompts]

        self.assertEqual(paragraphs(), [None, None, HIGH, HIGH, MAX])
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        config = json.loads((v4_checkpoint() / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if "dspark" not in k}))
        shutil.copy(TOKENIZER_FILE, folder)
        self.start(model_path=str(folder))
        self.assertEqual(paragraphs(), [None, None, None, None, HIGH])

    def test_past_reasoning_can_be_kept_without_tools(self):
        past = {"role": "assistant", "content": "4", "reasoning_content": "Two pairs."}
        for opening in ([], [{"role": "system", "content": "Be brief."}]):
            body = {"messages": [*opening, HI, past, HI], "enable_thinking": True}
            expected = self.prompt(body).replace("</think>4", "<think>Two pairs.</think>4")
            self.assertEqual(self.prompt(body | {"chat_template_kwargs": {"drop_thinking": False}}), expected)

    async def test_a_developer_is_a_user_unless_the_flag_says_otherwise(self):
        messages = [{"role": "developer", "content": "Early."}, HI]
        for role, opening in [(None, "<｜User｜>Early.\n\nHi"), ("system", "｜>Early.<｜User｜>Hi")]:
            self.start(developer_role=role)
            self.assertIn(opening, self.prompt({"messages": messages}))
            self.assertEqual(self.prompt({"input": messages}, read_response), self.prompt({"messages": messages}))

    def test_a_tool_in_a_namespace_can_be_chosen(self):
        tools = [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}]
        choice = {"type": "function", "name": "f", "namespace": "n"}
        chat, options = self.read({"input": "Hi", "tools": tools, "tool_choice": choice}, read_response)
        self.assertEqual([each.name for each in chat.rules.tools], ["n__f"])
        self.assertEqual(options.call_fields["n__f"], choice | {"type": "function_call"})

    def test_images_are_refused(self):
        block = {"type": "image", "source": {"type": "url", "url": COLOURS["red"]}}
        for body, read in [
            ({"messages": [user(COLOURS["red"])]}, read_chat_completion),
            ({"messages": [HI, {"role": "system", "content": [block]}]}, read_messages),
        ]:
            with self.assertRaisesRegex(ValueError, "takes no images"):
                self.prompt(body, read)

    async def test_a_grammar_takes_only_its_own_spelling(self):
        compiler = GrammarCompiler(TOKENIZER_FILE, TOKENIZER.get_vocab_size(), [EOS])
        for fields in ({"tools": [tool(strict=True)]}, {"tools": [tool()], "tool_choice": "required"}):
            grammar = (await self.submit({"messages": [HI]} | fields)).guidance.grammar
            for text in (CALL, CALL.replace("gate", "door"), calls(invoke("camera", gate="north"))):
                matcher = compiler.matcher(grammar)
                passes = all(matcher.compute_logit_bias()[t] and matcher.consume_token(t) for t in reply_ids(text))
                self.assertEqual(passes, text == CALL, text)

    async def test_the_parser_flags_name_this_model(self):
        self.start(reasoning_parser="deepseek-v4", tool_call_parser="deepseekv4")
        with self.assertRaisesRegex(StartupError, "--tool-call-parser deepseekv41 is for another model"):
            self.start(tool_call_parser="deepseekv41")


class V4RoutesTest(unittest.TestCase):
    def test_reasoning_text_and_a_call_on_every_route(self):
        script = {"cache_salt": "say " + " ".join(map(str, reply_ids(f"Hm.</think>Look.{CALL}")))}
        script |= {"reasoning_effort": "low", "max_tokens": 200}
        inner = {"type": "function", "name": "camera", "parameters": CAMERA}
        with launch_server(model=v4_checkpoint(), env=scheduler_env("parrot_scheduler")) as server:
            chat = server.post("/v1/chat/completions", {"messages": [HI], "tools": [tool()]} | script)
            responses = server.post("/v1/responses", {"input": "Hi", "tools": [inner]} | script)
            tools = [{"name": "camera", "input_schema": CAMERA, "defer_loading": True}, {"name": "search"}]
            messages = server.post("/v1/messages", {"messages": [HI], "tools": tools} | script)
            shown = server.post("/v1/messages/count_tokens", {"messages": [HI], "tools": tools[1:]} | script)
        message, (thought, text, call) = chat["choices"][0]["message"], responses["output"]
        said = [
            (message["reasoning_content"], message["content"], message["tool_calls"][0]["function"]["arguments"]),
            (thought["content"][0]["text"], text["content"][0]["text"], call["arguments"]),
        ]
        thought, text, call = messages["content"]
        said.append((thought["thinking"], text["text"], json.dumps(call["input"])))
        self.assertEqual(said, [("Hm.", "Look.", '{"gate": "north"}')] * 3)
        self.assertGreater(messages["usage"]["input_tokens"], shown["input_tokens"])  # V4 defers no tool


if __name__ == "__main__":
    unittest.main()
