"""/v1/completions through OpenAI's own client, with the parrot for a scheduler."""

import base64
import unittest

import openai

from testkit.parrot_scheduler import ENVIRONMENT
from testkit.registry import register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

PROMPT = "hello wörld"
TOKENS = ["hello", " w", r"bytes:\xc3", r"bytes:\xb6", "r", "ld"]


class CompletionsTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        flags = ("--served-model-name", "polly", "--enable-cache-report", "--enable-return-routed-experts")
        server = cls.enterClassContext(launch_server(*flags, env=ENVIRONMENT))
        cls.client = cls.enterClassContext(openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0))

    def create(self, prompt=PROMPT, **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def test_models(self):
        self.assertEqual([model.id for model in self.client.models.list()], ["polly"])

    def test_stops_and_the_default_length(self):
        (choice,) = self.create(stop=["ör"]).choices
        self.assertEqual((choice.text, choice.finish_reason, choice.matched_stop), ("hello w", "stop", "ör"))
        reply = self.create(max_tokens=None, stop=None, seed=None, suffix=None)
        self.assertEqual((reply.choices[0].finish_reason, reply.usage.completion_tokens), ("length", 16))

    def test_a_batch_with_n_counts_each_prompt_once(self):
        reply = self.create([[5, 6], [7, 8, 9]], n=2, max_tokens=2, extra_body={"return_token_ids": True})
        choices = [(choice.index, choice.token_ids) for choice in reply.choices]
        self.assertEqual(choices, list(enumerate([[5, 6], [6, 5], [7, 8], [8, 9]])))
        usage = reply.usage
        self.assertEqual((usage.prompt_tokens, usage.completion_tokens, usage.total_tokens), (5, 8, 13))
        self.assertEqual(usage.prompt_tokens_details.cached_tokens, 2)

    def test_echo_scores_the_prompt(self):
        for count in (0, 2):
            (choice,) = self.create(echo=True, logprobs=2, max_tokens=count).choices
            self.assertEqual(choice.text, PROMPT + "".join(TOKENS[:count]))
            self.assertEqual(choice.logprobs.tokens, TOKENS + TOKENS[:count])
            self.assertEqual(choice.logprobs.token_logprobs, [None, *range(-1, -6 - count, -1)])
            self.assertEqual(choice.logprobs.text_offset, [0, 5, 7, 7, 8, 9, 11, 16][: 6 + count])
            self.assertEqual(choice.logprobs.top_logprobs[:2], [None, {"(": -1 - 10 / 1024, ")": -1 - 11 / 1024}])

    def test_a_stream_adds_up_to_the_whole_reply(self):
        options = {"n": 2, "echo": True, "logprobs": 0, "max_tokens": 60}
        whole = self.create(**options)
        *chunks, last = self.create(**options, stream=True, stream_options={"include_usage": True})
        self.assertEqual((last.choices, last.usage), ([], whole.usage))
        for choice in whole.choices:
            parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            self.assertEqual("".join(part.text for part in parts), choice.text)
            self.assertEqual([part.finish_reason for part in parts], [None] * (len(parts) - 1) + ["length"])
            for name, values in choice.logprobs:
                self.assertEqual([value for part in parts for value in getattr(part.logprobs, name)], values)

    def test_sglangs_extensions(self):
        extras = {"rid": "mine", "stop_regex": "w.r", "no_stop_trim": True, "return_routed_experts": True}
        reply = self.create(extra_body=extras | {"min_tokens": 6})
        self.assertEqual((reply.id, reply.choices[0].text), ("mine", PROMPT + "hello wör"))
        rows, row_bytes = 6 + 11 - 1, 12 * 3 * 4  # of 12 layers that choose 3 experts each
        self.assertEqual(len(base64.b64decode(reply.sglext["routed_experts"])), rows * row_bytes)
        *_, last = self.create(extra_body=extras | {"min_tokens": 6}, stream=True)
        self.assertEqual((last.choices, last.sglext), ([], reply.sglext))

    def test_chats_name_for_the_length_limit(self):
        self.assertEqual(self.create(extra_body={"max_completion_tokens": 2}).usage.completion_tokens, 2)

    def test_refusals_name_the_clients_field(self):
        for name, value in {
            "max_tokens": -1,
            "temperature": -1,
            "suffix": "x",
            "best_of": 3,
            "logprobs": True,
            "regex": 1,
            "image_data": "x",
            "response_format": "json_object",
        }.items():
            with self.subTest(name), self.assertRaisesRegex(openai.BadRequestError, f"`{name}`"):
                self.create(extra_body={name: value})
        with self.assertRaisesRegex(openai.BadRequestError, "one choice"):
            self.create(n=2, extra_body={"return_routed_experts": True})

    def test_a_failure_raises_in_the_client(self):
        for stream in (False, True):
            with self.assertRaisesRegex(openai.APIError, "parrot failed"):
                list(self.create(stream=stream, extra_body={"cache_salt": "fail"}))


if __name__ == "__main__":
    unittest.main()
