"""Sampling depends on the request alone, and each control does to the plain model's logits what it promises."""

import base64
import collections
import itertools
import math
import unittest

import numpy as np
import torch

from testkit.fixtures import text_goldens
from testkit.oracle import tiny_model
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import assert_close, generate_with_retraction, output_logprobs, serve

register_cpu_ci(est_time=45, suite="base-b-test-cpu")
register_cuda_ci(est_time=40, stage="base-b", runner_config="1-gpu-small")

GOLDENS = text_goldens()
PROMPT = GOLDENS["len17"].input_ids
EOS = 1
# Random weights seldom repeat a token, so penalties need a bias to bite on. The first of these is in the prompt.
FAVOURED = {PROMPT[5]: 12.0, 200: 11.0, 300: 10.0}


def request(prompt=PROMPT, **sampling):
    sampling = {"max_new_tokens": 24, "ignore_eos": True, **sampling}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


def logits_along(output_ids):
    """[generated tokens, vocab]: what each token of a reply to PROMPT was drawn from."""
    return tiny_model().run(PROMPT + output_ids[:-1]).logits[len(PROMPT) - 1 :]


def controlled(logits, generated, logit_bias=None, repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0):
    logits = logits.tolist()
    for token, count in collections.Counter(generated).items():
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
        logits[token] -= frequency_penalty * count + presence_penalty
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    return torch.tensor(logits)


def distribution(logits, temperature, top_k=None, top_p=1.0, min_p=0.0):
    """For one filter at a time, so that their order does not matter."""
    probs, order = (logits.double() / temperature).softmax(-1).sort(descending=True)
    kept = (torch.arange(len(probs)) < (top_k or len(probs))) & (probs.cumsum(0) - probs < top_p)
    probs = probs * (kept & (probs >= min_p * probs[0]))
    return (probs / probs.sum())[order.argsort()]


class TestSampling(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve("--page-size", 8, "--chunked-prefill-size", 256, slots=32))

    def generate(self, **sampling):
        return self.server.post("/generate", request(**sampling))

    def test_a_seeded_reply_is_the_same_alone_and_in_a_crowd(self):
        seeded = request(temperature=0.9, top_p=0.95, frequency_penalty=0.3, sampling_seed=11)
        alone = self.server.post("/generate", seeded)
        prompts = [golden.input_ids[:40] for golden in GOLDENS.values()]
        for size in (1, 7, 31):
            with self.subTest(others=size):
                crowd = [
                    request(prompts[i % 11], temperature=i % 3, top_k=5 + i, max_new_tokens=9 + i) for i in range(size)
                ]
                crowd.insert(size // 2, seeded)
                reply = self.server.post_together("/generate", crowd)[size // 2]
                self.assertEqual(reply["output_ids"], alone["output_ids"])
                assert_close(output_logprobs(reply), output_logprobs(alone), "output logprobs")

    def test_a_seeded_and_penalised_reply_survives_a_retraction(self):
        seeded = request(sampling_seed=3, logit_bias=FAVOURED, frequency_penalty=0.7, max_new_tokens=40)
        undisturbed = self.server.post("/generate", seeded)
        retracted = generate_with_retraction(self.server, seeded, flush=True)
        self.assertEqual(retracted["output_ids"], undisturbed["output_ids"])

    def test_other_seeds_and_no_seed_give_other_replies(self):
        requests = [request(sampling_seed=seed, max_new_tokens=8) for seed in (0, 1, 2**32, None, None)]
        replies = self.server.post_together("/generate", requests)
        self.assertEqual(len({tuple(reply["output_ids"]) for reply in replies}), len(requests))

    def test_first_tokens_follow_the_filtered_distribution(self):
        logits, samples = tiny_model().run(PROMPT).logits[-1], 128
        for controls in (
            {"temperature": 0.4},
            {"temperature": 1.5, "top_k": 4},
            {"temperature": 0.8, "top_p": 0.3},
            {"temperature": 1.0, "min_p": 0.4},
        ):
            with self.subTest(**controls):
                replies = self.generate(**controls, n=samples, max_new_tokens=1, sampling_seed=5)
                drawn = torch.tensor([reply["output_ids"][0] for reply in replies]).bincount(minlength=len(logits))
                probs = distribution(logits, **controls)
                self.assertEqual(drawn[probs == 0].sum(), 0)
                allowed = 4 * (samples * probs * (1 - probs)).sqrt() + 2  # four standard deviations
                self.assertTrue(((drawn - samples * probs).abs() <= allowed).all())

    def test_penalties_and_bias_choose_the_plain_models_tokens(self):
        cases = [
            {},
            {"logit_bias": {GOLDENS["len17"].greedy_ids[2]: -100.0}},
            {"logit_bias": FAVOURED},
            {"logit_bias": FAVOURED, "frequency_penalty": 1.3},
            {"logit_bias": FAVOURED, "frequency_penalty": -0.8},
            {"logit_bias": FAVOURED | {400: 9.5, 500: 9.0}, "presence_penalty": 2.0},
            {"logit_bias": FAVOURED, "repetition_penalty": 1.9},
            {"logit_bias": FAVOURED, "repetition_penalty": 0.6, "frequency_penalty": 0.5, "presence_penalty": -1.0},
        ]
        replies = self.server.post_together("/generate", [request(temperature=0, **case) for case in cases])
        for case, reply in zip(cases, replies):
            with self.subTest(str(case)):
                ids = reply["output_ids"]
                logits = logits_along(ids)
                logits = torch.stack([controlled(logits[i], ids[:i], **case) for i in range(24)])
                self.assertEqual(ids, logits.argmax(-1).tolist())
                expected = logits.double().log_softmax(-1)[range(24), ids].numpy()
                assert_close(output_logprobs(reply), expected, "logprobs, which follow penalties and bias")
        self.assertEqual(len({tuple(reply["output_ids"]) for reply in replies}), len(cases), "a control did nothing")

    def test_min_new_tokens_holds_back_every_stop_token(self):
        greedy_ids = GOLDENS["len17"].greedy_ids
        for stop, least in ((EOS, 0), (EOS, 5), (200, 1), (200, 4)):
            with self.subTest(stop=stop, least=least):
                controls = {"logit_bias": {stop: 100}, "stop_token_ids": [200], "min_new_tokens": least}
                reply = self.generate(temperature=0, ignore_eos=False, **controls)
                self.assertEqual(reply["output_ids"], [*greedy_ids[:least], stop])
                self.assertEqual(reply["meta_info"]["finish_reason"], {"type": "stop", "matched": stop})

    def test_top_logprobs_are_the_plain_models(self):
        reply = self.server.post("/generate", request(sampling_seed=1, temperature=1.7) | {"top_logprobs_num": 5})
        expected, expected_ids = (logits_along(reply["output_ids"]).double() / 1.7).log_softmax(-1).topk(5)
        rows = reply["meta_info"]["output_top_logprobs"]
        self.assertEqual([[entry[1] for entry in row] for row in rows], expected_ids.tolist())
        assert_close([[entry[0] for entry in row] for row in rows], expected.numpy(), "top logprobs")

    def test_temperature_scales_output_logprobs_before_the_filters_and_not_the_prompts(self):
        cases = [{"temperature": 0.5, "top_k": 1}, {"temperature": 2.0, "top_p": 0.2}, {"temperature": 0}]
        bodies = [request(max_new_tokens=4, **case) | {"logprob_start_len": 0} for case in cases]
        for case, reply in zip(cases, self.server.post_together("/generate", bodies)):
            ids = reply["output_ids"]
            expected = (logits_along(ids).double() / (case["temperature"] or 1)).log_softmax(-1)[range(4), ids]
            assert_close(output_logprobs(reply), expected.numpy(), "output logprobs")
            prompt = [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
            assert_close(prompt, GOLDENS["len17"].next_logprobs, "prompt logprobs")

    def test_logprobs_under_a_grammar_are_among_the_allowed_tokens(self):
        reply = self.server.post("/generate", request(regex="[qz]", max_new_tokens=1) | {"top_logprobs_num": 3})
        (row,) = reply["meta_info"]["output_top_logprobs"]
        self.assertAlmostEqual(sum(math.exp(entry[0]) for entry in row), 1, 5)

    def test_sampling_masks_hold_what_the_filters_kept(self):
        cases = [{"top_p": 0.3}, {"top_k": 4}, {"min_p": 0.4}, {}]
        for case in ({"temperature": 0.7} | case for case in cases):
            with self.subTest(**case):
                body = request(max_new_tokens=5, sampling_seed=1, **case)
                reply = self.server.post("/generate", body | {"return_sampling_mask": True})
                ids, meta_info = reply["output_ids"], reply["meta_info"]
                rows = [distribution(logits, **case) for logits in logits_along(ids)]
                kept, among_kept = (
                    [row.nonzero()[:, 0].tolist() for row in rows],
                    [r[t].log() for r, t in zip(rows, ids)],
                )
                self.assertEqual(meta_info["output_token_sampling_mask"], kept)
                assert_close(meta_info["output_token_sampling_logprobs"], among_kept, "logprobs among the kept")
                assert_close(output_logprobs(reply), output_logprobs(self.server.post("/generate", body)), "logprobs")

                body["sampling_params"]["custom_params"] = {"return_top_p_token_ids": True}
                reply = self.server.post("/generate", body)
                flat, offsets = (
                    np.frombuffer(base64.b64decode(reply["meta_info"][f"top_p_token_{name}"]), "<i4").tolist()
                    for name in ("ids", "offsets")
                )
                self.assertEqual([flat[start:end] for start, end in itertools.pairwise(offsets)], kept)
                assert_close(output_logprobs(reply), among_kept, "slime's logprobs")
        greedy = self.server.post("/generate", request(temperature=0) | {"return_sampling_mask": True})
        self.assertEqual(greedy["meta_info"]["output_token_sampling_mask"], [[token] for token in greedy["output_ids"]])


if __name__ == "__main__":
    unittest.main()
