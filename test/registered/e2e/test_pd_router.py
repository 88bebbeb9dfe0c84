"""Behind SGLang's real router, a split request gets the single server's answer on either transport."""

import base64
import contextlib
import http.client
import json
import math
import unittest
from array import array
from concurrent.futures import ThreadPoolExecutor

from testkit import split_cases
from testkit.chat_goldens import chat_goldens
from testkit.fleet import MODEL, launch_router, start_together
from testkit.processes import wait_until
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import (
    PROMPT_LOGPROBS,
    assert_exact,
    check_alone,
    generate_with_retraction,
    greedy,
    request_for,
    serve,
    shortened,
)
from testkit.server import HOST
from testkit.split_cases import GOLDENS, needs

register_cpu_ci(est_time=35, suite="base-b-test-cpu")

HELLO = [{"role": "user", "content": "Hello"}]


@needs("nixl_cu12")
@nightly_on_cpu()
class TestNixl(split_cases.SplitCase):
    BACKEND = "nixl"


class TestTcp(split_cases.SplitCase):
    def test_batches_and_several_samples(self):
        goldens = [GOLDENS["len1"], GOLDENS["len17"]]
        request = greedy([golden.input_ids for golden in goldens], 4, **PROMPT_LOGPROBS)
        request["sampling_params"]["n"] = 2
        for index, reply in enumerate(replies := self.router.post("/generate", request)):
            assert_exact(reply, request, goldens[index // 2])
        self.assertEqual(len(replies), 4)

    def test_streams_with_and_without_logprobs(self):
        request = request_for(GOLDENS["len17"], **PROMPT_LOGPROBS)
        *_, last = self.router.stream("/generate", request)
        assert_exact(last, request, GOLDENS["len17"])
        *_, last = self.router.stream("/generate", request_for(GOLDENS["len17"], return_logprob=False))
        self.assertEqual(last["output_ids"], GOLDENS["len17"].greedy_ids)

    def test_sampled_logprobs_and_masks_follow_from_the_models_own_scores(self):
        """The first token's come from prefill, and the others from decode, with drafts."""
        prompt, vocabulary = GOLDENS["len17"].input_ids, 1024
        sampling = {"temperature": 0.7, "top_k": 5, "presence_penalty": 1.5, "logit_bias": {"200": 9}}
        sampling |= {"max_new_tokens": 8, "sampling_seed": 1, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "return_sampling_mask": True}
        reply = self.pair.post("/generate", body)
        tokens, info = reply["output_ids"], reply["meta_info"]
        scoring = greedy(prompt + tokens, 1, return_logprob=True, logprob_start_len=0, top_logprobs_num=vocabulary)
        rows = self.pair.post("/generate", scoring)["meta_info"]["input_top_logprobs"][len(prompt) :]
        for at, (token, row) in enumerate(zip(tokens, rows, strict=True)):
            scores = {t: (score + 9 * (t == 200) - 1.5 * (t in tokens[:at])) / 0.7 for score, t, _ in row}
            kept = sorted(sorted(scores, key=scores.get)[-5:])
            self.assertEqual(info["output_token_sampling_mask"][at], kept)
            reported = info["output_token_logprobs"][at][0], info["output_token_sampling_logprobs"][at]
            for logprob, among in zip(reported, (scores, kept)):
                self.assertAlmostEqual(logprob, scores[token] - math.log(sum(math.exp(scores[t]) for t in among)), 3)
        self.assertIn("spec_verify_ct", info)
        sampling["custom_params"] = {"return_top_p_token_ids": True}
        kept = base64.b64decode(self.pair.post("/generate", body)["meta_info"]["top_p_token_ids"])
        self.assertEqual(array("i", kept).tolist(), [t for mask in info["output_token_sampling_mask"] for t in mask])

    def test_the_other_routes(self):
        common = {"model": MODEL, "temperature": 0}
        for path, body, count, expected in [
            ("/v1/completions", {"prompt": ["a", "b"], "n": 2, "max_tokens": 2}, "completion_tokens", 8),
            ("/v1/chat/completions", {"messages": HELLO, "n": 3, "max_tokens": 2}, "completion_tokens", 6),
            ("/v1/messages", {"messages": HELLO, "max_tokens": 2}, "output_tokens", 2),
            ("/v1/responses", {"input": "Hello", "max_output_tokens": 2}, "output_tokens", 2),
        ]:
            self.assertEqual(self.router.post(path, common | body)["usage"][count], expected, path)

    def test_a_request_with_an_image_is_retracted_on_decode(self):
        golden, native, _ = chat_goldens("exact")["image1"]
        golden = shortened(golden, 12)
        request = self.pair.booked(request_for(golden) | native)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.prefill.post, "/generate", request)
            assert_exact(generate_with_retraction(self.decode, request, flush=True), request, golden)

    def test_a_refusal_on_one_side_is_the_others_answer_too(self):
        too_long_for_decode = greedy([5] * 2100, 1)
        for response in (
            *self.pair.both("/generate", too_long_for_decode),
            self.router.request("POST", "/generate", too_long_for_decode),
        ):
            self.assertEqual(response.status, 400)
            self.assertIn(b"holds only 2048", response.body)
        self.assertRegex(self.prefill.request("GET", "/metrics").body, rb"num_transfer_failed_reqs_total\S* [1-9]")

    def test_a_request_that_bypasses_the_router(self):
        for server in (self.prefill, self.decode):
            response = server.request("POST", "/v1/chat/completions", {"messages": HELLO})
            self.assertEqual((response.status, b"bootstrap_room" in response.body), (400, True))

    def test_a_client_that_leaves_frees_both_sides(self):
        self.prefill.post("/pause_generation", {"mode": "in_place"})
        with contextlib.closing(http.client.HTTPConnection(HOST, self.router.port)) as client:
            client.request("POST", "/generate", json.dumps(greedy([5, 6], 2)), {"Content-Type": "application/json"})
            wait_until(lambda: self.prefill.load()["num_handoffs"] == self.decode.load()["num_waiting_reqs"] == 1)
        wait_until(lambda: self.prefill.load()["num_handoffs"] == self.decode.load()["num_handoffs"] == 0)
        self.prefill.post("/continue_generation")

    def test_each_side_proves_its_health_alone(self):
        for server in (self.prefill, self.decode):
            steps = server.load()["num_steps"]
            server.get("/health_generate")
            self.assertGreater(server.load()["num_steps"], steps)
            self.assertRegex(server.request("GET", "/metrics").body, rb"queue_time_seconds_count\S* [1-9]")


@needs("smg")
class TestReplicas(unittest.TestCase):
    def test_whole_servers_take_turns(self):
        replicas = start_together(self.enterContext, serve(), serve())
        router = self.enterContext(launch_router("--worker-urls", *(server.url for server in replicas)))
        for _ in replicas:
            check_alone(router, GOLDENS["len17"], **PROMPT_LOGPROBS)
        self.assertTrue(all(server.load()["num_steps"] for server in replicas))


if __name__ == "__main__":
    unittest.main()
