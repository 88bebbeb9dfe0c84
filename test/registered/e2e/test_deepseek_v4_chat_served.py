"""The three chat protocols on the tiny DeepSeek-V4, with drafts. Its weights are random, so grammars do the talking."""

import json
import unittest

import anthropic
import openai
import tokenizers

from testkit.chat import D
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import serve
from testkit.tiny_v4 import v4_checkpoint

register_cpu_ci(est_time=20, suite="base-b-test-cpu")

HI = {"role": "user", "content": "Hi"}
GATE = {"type": "object", "properties": {"g": {"enum": ["n"]}}, "required": ["g"], "additionalProperties": False}
FUNCTION = {"name": "f", "parameters": GATE, "strict": True}
CALL = (
    f'\n\n<{D}tool_calls>\n<{D}invoke name="f">\n<{D}parameter name="g" string="true">n</{D}parameter>\n'
    f"</{D}invoke>\n</{D}tool_calls>"
)
EOS = "<｜end▁of▁sentence｜>"
THINK = {"thinking_budget": 3, "temperature": 0}


@nightly_on_cpu("test_responses", "test_messages")
class TestV4Chat(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve("--speculative-algorithm", "DSPARK", model=v4_checkpoint()))
        cls.openai = cls.enterClassContext(openai.OpenAI(base_url=f"{cls.server.url}/v1", api_key="none"))
        cls.tokenizer = tokenizers.Tokenizer.from_file(str(v4_checkpoint() / "tokenizer.json"))

    def test_chat_completions(self):
        def ask(*messages, **fields):
            tools, extra = [{"type": "function", "function": FUNCTION}], THINK | {"return_token_ids": True}
            create = self.openai.chat.completions.create
            return create(model="any", messages=messages, tools=tools, max_tokens=200, extra_body=extra, **fields)

        (called,) = ask(HI, tool_choice="required", parallel_tool_calls=False).choices
        (call,) = called.message.tool_calls
        self.assertEqual((called.finish_reason, call.function.arguments), ("tool_calls", '{"g": "n"}'))
        turn = f"{called.message.reasoning_content}</think>{CALL}{EOS}"
        said = self.tokenizer.decode(called.token_ids, skip_special_tokens=False)
        self.assertEqual(said.replace("\n\n</", "\n</"), turn)  # the grammar allows that empty line

        result = {"role": "tool", "tool_call_id": call.id, "content": "Shut."}
        as_json = {"type": "json_schema", "json_schema": {"name": "gate", "schema": {"const": 7}}}
        (answered,) = ask(HI, called.message, result, tool_choice="none", response_format=as_json).choices
        self.assertEqual(answered.message.content.strip(), "7")
        prompt = self.tokenizer.decode(answered.prompt_token_ids, skip_special_tokens=False)
        self.assertTrue(prompt.endswith(f"{CALL}{EOS}<｜User｜><tool_result>Shut.</tool_result><｜Assistant｜><think>"))

    def test_responses(self):
        tools, choice = [{"type": "function", **FUNCTION}], {"type": "function", "name": "f"}
        with self.openai.responses.stream(
            model="any", input="Hi", tools=tools, tool_choice=choice, max_output_tokens=200, extra_body=THINK
        ) as stream:
            thought, call = stream.get_final_response().output
        self.assertEqual((thought.type, call.name, json.loads(call.arguments)), ("reasoning", "f", {"g": "n"}))

    def test_messages(self):
        client = self.enterContext(anthropic.Anthropic(base_url=self.server.url, api_key="none"))
        tools, choice = [{"name": "f", "input_schema": GATE}], {"type": "tool", "name": "f"}
        with client.messages.stream(
            model="any", messages=[HI], tools=tools, tool_choice=choice, max_tokens=200, extra_body=THINK
        ) as stream:
            reply = stream.get_final_message()
        thought, call = reply.content
        self.assertEqual((reply.stop_reason, thought.type, call.input), ("tool_use", "thinking", {"g": "n"}))


if __name__ == "__main__":
    unittest.main()
