"""A trained Llama from the hub, served in float32, against transformers."""

import unittest

import torch
import transformers
from huggingface_hub import snapshot_download

from testkit.pair import Half, hand_off, request_for
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import PROMPT_LOGPROBS, fresh_salt, greedy, output_logprobs, prompt_logprobs
from testkit.server import launch_server
from testkit.transformers_oracle import assert_follows, golden_along

register_cpu_ci(est_time=15, suite="base-b-test-cpu")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE, NEW_TOKENS = 1e-3, 16
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Translate into English: « Où est la bibliothèque, s'il vous plaît ? »",
]


@nightly_on_cpu("test_alone")
class TestSmolLM2(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        try:
            cls.folder = snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
        except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
            raise unittest.SkipTest(f"{NAME} cannot be downloaded: {error}") from None
        cls.tokenizer = transformers.AutoTokenizer.from_pretrained(cls.folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(cls.folder, dtype=torch.float32)
        cls.goldens = []
        for question in QUESTIONS:
            turn = [{"role": "user", "content": question}]
            ids = cls.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
            whole = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=NEW_TOKENS)[0].tolist()
            cls.goldens.append(golden_along(model, ids, whole[len(ids) :]))
        flags = ("--device", "cpu", "--page-size", 8, "--chunked-prefill-size", 64, "--max-total-tokens", 1024)
        cls.server = cls.enterClassContext(launch_server(*flags, model=NAME))

    def check(self, goldens, **fields):
        """Send the prompts as one batch, and return how many tokens of each were cached."""
        requests = [greedy(golden.input_ids, len(golden.greedy_ids)) for golden in goldens]
        batch = {key: [request[key] for request in requests] for key in ("input_ids", "sampling_params")}
        replies = self.server.post("/generate", requests[0] | batch | fields)
        for reply, golden in zip(replies, goldens, strict=True):
            self.assertEqual(reply["output_ids"], golden.greedy_ids)
            self.assertLess(abs(output_logprobs(reply) - golden.greedy_logprobs).max(), TOLERANCE)
            if "logprob_start_len" in fields:
                self.assertLess(abs(prompt_logprobs(reply, golden.input_ids) - golden.next_logprobs).max(), TOLERANCE)
        return [reply["meta_info"]["cached_tokens"] for reply in replies]

    def test_alone(self):
        self.assertEqual(self.check(self.goldens[1:2], **fresh_salt()), [0])

    def test_batched_and_then_after_prefix_hits(self):
        salt = fresh_salt()
        self.check(self.goldens, **PROMPT_LOGPROBS, **salt)
        whole_pages = [(len(golden.input_ids) - 1) // 8 * 8 for golden in self.goldens]
        self.assertEqual(self.check(self.goldens, **salt), whole_pages)

    def test_it_chats_in_its_own_template_and_stops_by_itself(self):
        golden, turn = self.goldens[0], [{"role": "user", "content": QUESTIONS[0]}]
        reply = self.server.post("/v1/chat/completions", {"messages": turn, "temperature": 0, "max_tokens": 40})
        (choice,) = reply["choices"]
        self.assertEqual(choice["message"]["content"], self.tokenizer.decode(golden.greedy_ids[:-1]))
        self.assertIn("Paris", choice["message"]["content"])
        self.assertEqual((choice["finish_reason"], reply["usage"]["prompt_tokens"]), ("stop", len(golden.input_ids)))

    def test_through_a_hand_off(self):
        prefill, decode = (
            Half(mode, model=self.folder, device="cpu", max_total_tokens=512) for mode in ("prefill", "decode")
        )
        requests = [request_for(prefill, golden.input_ids, len(golden.greedy_ids)) for golden in self.goldens]
        for reply, golden in zip(hand_off(prefill, decode, *requests), self.goldens, strict=True):
            assert_follows(reply, golden, TOLERANCE)


if __name__ == "__main__":
    unittest.main()
