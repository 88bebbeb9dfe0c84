"""The HTTP routes with the real scheduler and model behind them, against the goldens."""

import base64
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import tokenizers

from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.processes import wait_until
from testkit.registry import register_cpu_ci
from testkit.replies import assert_close
from testkit.server import launch_server

register_cpu_ci(est_time=15, suite="base-b-test-cpu")

GOLDENS = text_goldens()
GOLDEN = GOLDENS["len17"]
TOKENIZER = tokenizers.Tokenizer.from_file(str(TINY_CHECKPOINT / "tokenizer.json"))
FLAGS = ["--device", "cpu", "--dtype", "float32", "--page-size", 8, "--max-total-tokens", 8192]
FLAGS += ["--enable-return-routed-experts", "--enable-cache-report"]


def request(tokens, golden=GOLDEN, **options):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True} | options
    return {"input_ids": golden.input_ids, "sampling_params": sampling}


class HttpApiTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(launch_server(*FLAGS))
        cls.client = cls.enterClassContext(openai.OpenAI(base_url=cls.server.url + "/v1", api_key="-", max_retries=0))

    def tearDown(self):
        wait_until(lambda: self.unfinished() == 0)
        self.assertEqual(self.server.load()["num_used_tokens"], 0)

    def unfinished(self):
        load = self.server.load()
        return load["num_running_reqs"] + load["num_waiting_reqs"]

    def generate(self, body):
        return self.server.post("/generate", body)

    def test_text_in_gives_the_golden_text_out(self):
        golden = GOLDENS["chat"]
        text = TOKENIZER.decode(golden.input_ids, skip_special_tokens=False)
        *_, reply = self.server.stream("/generate", request(8) | {"input_ids": None, "text": text})
        self.assertEqual(reply["output_ids"], golden.greedy_ids[:8])
        self.assertEqual(reply["text"], TOKENIZER.decode(golden.greedy_ids[:8]))

    def test_every_logprob_field(self):
        asked = [GOLDEN.input_ids[5], GOLDEN.greedy_ids[1]]
        scoring = {"return_logprob": True, "logprob_start_len": 3, "top_logprobs_num": 2, "token_ids_logprob": asked}
        meta = self.generate(request(3) | scoring)["meta_info"]
        self.assertEqual([entry[1] for entry in meta["input_token_logprobs"]], GOLDEN.input_ids[3:])
        assert_close([entry[0] for entry in meta["input_token_logprobs"][1:]], GOLDEN.next_logprobs[3:])
        assert_close([entry[0] for entry in meta["output_token_logprobs"]], GOLDEN.greedy_logprobs[:3])
        self.assertEqual([top[0][1] for top in meta["output_top_logprobs"]], GOLDEN.greedy_ids[:3])
        self.assertEqual([len(top or ()) for top in meta["input_top_logprobs"]], [0] + [2] * 13)
        assert_close(meta["input_token_ids_logprobs"][2][0][0], GOLDEN.next_logprobs[4])
        assert_close(meta["output_token_ids_logprobs"][1][1][0], GOLDEN.greedy_logprobs[1])

    def test_a_stop_string_cuts_the_routing_too(self):
        texts = [TOKENIZER.decode(GOLDEN.greedy_ids[:count]) for count in range(33)]
        stop = next(text[-3:] for text in texts[4:] if text[-3:].isascii())
        count = next(count for count, text in enumerate(texts) if stop in text)
        reply = self.generate(request(32, stop=stop) | {"return_routed_experts": True, "routed_experts_start_len": 2})
        self.assertEqual(reply["text"], texts[count].partition(stop)[0])
        self.assertEqual(reply["output_ids"], GOLDEN.greedy_ids[:count])
        expected = np.array(GOLDEN.routed_experts[2 : 17 + count - 1])
        routing = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
        np.testing.assert_array_equal(np.sort(routing.reshape(expected.shape)), expected)

    def test_sampling_controls(self):
        best = GOLDEN.greedy_ids
        options = [
            {"temperature": 5, "top_k": 1},
            {"temperature": 5, "top_p": 1e-30},
            {"temperature": 5, "min_p": 1},
            {"stop_token_ids": [best[1]]},
            {"logit_bias": {"7": 100}},
            {"logit_bias": {"1": 100}, "ignore_eos": False, "min_new_tokens": 2},
            {"max_new_tokens": 0},
        ]
        sampling = [request(3, **each)["sampling_params"] for each in options]
        replies = self.generate({"input_ids": [GOLDEN.input_ids] * len(options), "sampling_params": sampling})
        expected = [best[:3], best[:3], best[:3], best[:2], [7, 7, 7], [*best[:2], 1], []]
        self.assertEqual([reply["output_ids"] for reply in replies], expected)

    def test_samples_differ_and_a_seed_repeats_them(self):
        def draw(n, seed):
            return [reply["output_ids"] for reply in self.generate(request(5, temperature=2, n=n, sampling_seed=seed))]

        samples = draw(3, seed=1)
        self.assertEqual(draw(2, seed=1), samples[:2])
        self.assertEqual(len({tuple(sample) for sample in samples + draw(2, seed=None)}), 5)

    def test_salts_separate_the_cache_and_a_flush_empties_it(self):
        def cached(**fields):
            return self.generate(request(1) | fields)["meta_info"]["cached_tokens"]

        salted = {"cache_salt": "mine"}
        self.assertEqual([cached(**salted), cached(**salted), cached(**salted, extra_key="x")], [0, 16, 0])
        self.server.post("/flush_cache")
        self.assertEqual(cached(**salted), 0)

    def test_a_disconnect_stops_the_work(self):
        stream = self.server.stream("/generate", request(8000))
        next(stream)
        self.assertEqual(self.server.request("POST", "/flush_cache").status, 400)
        stream.close()
        wait_until(lambda: self.unfinished() == 0, seconds=20)

    def test_a_retracting_pause_allows_a_flush_and_changes_nothing(self):
        stream = self.server.stream("/generate", request(32))
        next(stream)
        self.server.post("/pause_generation", {"mode": "retract"})
        self.server.post("/flush_cache")
        self.server.get("/health_generate")
        self.server.post("/continue_generation")
        self.assertEqual(list(stream)[-1]["output_ids"], GOLDEN.greedy_ids)

    def test_an_abort_leaves_a_neighbour_alone(self):
        with ThreadPoolExecutor(1) as pool:
            doomed = pool.submit(self.generate, request(8000) | {"rid": "doomed"})
            wait_until(self.unfinished)
            neighbour = self.server.stream("/generate", request(12))
            next(neighbour)
            self.server.post("/abort_request", {"rid": "doomed"})
        self.assertEqual(doomed.result()["meta_info"]["finish_reason"]["type"], "abort")
        self.assertEqual(list(neighbour)[-1]["output_ids"], GOLDEN.greedy_ids[:12])

    def test_a_request_larger_than_the_pool_is_refused(self):
        response = self.server.request("POST", "/generate", request(9000))
        self.assertEqual(response.status, 400)
        self.assertRegex(response.json()["error"]["message"], "17.*9000.*KV pool")

    def test_health_generate(self):
        steps = self.server.load()["num_steps"]
        self.server.get("/health_generate")
        self.assertGreater(self.server.load()["num_steps"], steps)

    def test_the_openai_client(self):
        model = self.client.models.list().data[0].id
        options = {"model": model, "prompt": GOLDEN.input_ids, "temperature": 0}
        scored = self.client.completions.create(**options, max_tokens=0, echo=True, logprobs=1).choices[0]
        assert_close(scored.logprobs.token_logprobs[1:], GOLDEN.next_logprobs)
        *chunks, last = self.client.completions.create(
            **options, max_tokens=6, logprobs=0, stream=True, stream_options={"include_usage": True}
        )
        choices = [chunk.choices[0] for chunk in chunks]
        self.assertEqual("".join(choice.text for choice in choices), TOKENIZER.decode(GOLDEN.greedy_ids[:6]))
        assert_close([x for choice in choices for x in choice.logprobs.token_logprobs], GOLDEN.greedy_logprobs[:6])
        self.assertEqual((last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens), (23, 16))


if __name__ == "__main__":
    unittest.main()
