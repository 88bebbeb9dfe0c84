"""In bfloat16, the prompts with a chat template and with images meet the released tier's limits."""

import importlib.util
import unittest

import numpy as np

from testkit.chat import IMAGE
from testkit.chat_goldens import chat_as_generate, chat_goldens
from testkit.fixtures import tolerances
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import (
    PROMPT_LOGPROBS,
    ROUTING,
    check_until_fork,
    fresh_salt,
    prompt_logprobs,
    request_for,
    routed_experts,
    serve,
)

register_cpu_ci(est_time=70, suite="base-b-test-cpu", nightly=True)
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

GOLDENS = chat_goldens("released")
LIMITS = tolerances("released")


class TestChatReleasedTier(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        flags = ("--chunked-prefill-size", 32, "--page-size", 8, "--enable-return-routed-experts")
        cls.server = cls.enterClassContext(serve(*flags, dtype="bfloat16"))

    def check(self, ask):
        """`ask(name, request)` answers a /generate body whose ids are the golden's."""
        errors, same_experts = {"short": [], "image": []}, []
        for name, (golden, *_) in GOLDENS.items():
            salt = fresh_salt()
            reply = ask(name, request_for(golden, **PROMPT_LOGPROBS, **ROUTING, **salt))
            errors[golden.group].extend(np.abs(prompt_logprobs(reply, golden.input_ids) - golden.next_logprobs))
            spans = np.flatnonzero(np.equal(golden.input_ids, IMAGE))
            same_experts.extend((routed_experts(reply, golden) == golden.routed_experts).all(-1)[spans])
            check_until_fork(reply, golden)
            cached = ask(name, request_for(golden, **salt))
            self.assertEqual(cached["meta_info"]["cached_tokens"], (len(golden.input_ids) - 1) // 8 * 8)
            check_until_fork(cached, golden)
        for group, values in errors.items():
            self.assertLessEqual(np.mean(values), LIMITS[group], group)
        self.assertGreaterEqual(np.mean(same_experts), LIMITS["image_experts"])

    def test_generate_with_image_data(self):
        self.check(lambda name, request: self.server.post("/generate", request | GOLDENS[name][1]))

    @unittest.skipUnless(importlib.util.find_spec("deepseek_recipe"), "chat needs deepseek-recipe")
    def test_chat_completions(self):
        self.check(lambda name, request: chat_as_generate(self.server, GOLDENS[name][2], request))


if __name__ == "__main__":
    unittest.main()
