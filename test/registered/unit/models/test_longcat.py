"""Tiny random LongCats, served in float32, against transformers' backbone and a naive n-gram embedding."""

import tempfile
import unittest

import numpy as np
import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor.plan_command import plan_for
from testkit.in_process import InProcess
from testkit.pair import Half, hand_off, request_for
from testkit.plain_ngrams import CONFIG, EOS, LITE, NGRAMS, VOCABULARY
from testkit.registry import register_cpu_ci
from testkit.replies import PROMPT_LOGPROBS, check_together, serve
from testkit.tables import CONFIGS
from testkit.tiny_longcat import goldens_of, prompt, write_config, write_longcat
from testkit.transformers_oracle import assert_follows, check_batch, golden_along, golden_from

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

PLAIN = dict.fromkeys(NGRAMS) | {"architectures": ["LongcatFlashForCausalLM"]}
VARIANTS = {
    "no n-grams": PLAIN,
    "bigrams alone": {"emb_neighbor_num": 2, "emb_split_num": 3, "ngram_vocab_size_ratio": 2},
    "several ends": {"eos_token_id": [prompt(150)[9], EOS]},
    "tied, with biases": {"tie_word_embeddings": True, "attention_bias": True},
    "no zero experts or scaled rotation": {"zero_expert_num": 0, "rope_scaling": None, "num_layers": 1},
    "two mscales": {"rope_scaling": CONFIG["rope_scaling"] | {"mscale": 2.0, "mscale_all_dim": 0.5}},
}


def stale(server):
    """As if other requests had been there."""
    server.poison_free_memory()
    if server.runner.pools.tokens is not None:
        server.runner.pools.tokens.random_(VOCABULARY)
    return server


def start(folder, **flags):
    return stale(InProcess(folder, **{"device": "cpu", "page_size": 8} | flags))


class TestConfigs(unittest.TestCase):
    def setUp(self):
        self.folder = self.enterContext(tempfile.TemporaryDirectory())

    def load(self, config, **flags):
        write_config(self.folder, config)
        return ModelConfig.load(ServerArgs(model_path=self.folder, load_format="dummy", **flags))

    def test_each_variant_agrees_with_transformers(self):
        for name, changes in VARIANTS.items():
            with self.subTest(name):
                golden = golden_from(write_longcat(self.folder, **changes), prompt(150, ends=[70]), 3)
                server = start(self.folder)
                check_batch(server, [golden], prompt_start=0)
                self.assertEqual(server.runner.ngram.enabled, changes is not PLAIN)

    def test_the_older_names_of_the_ngram_fields(self):
        older = PLAIN | {"oe_neighbor_num": 4, "oe_split_num": 2, "oe_vocab_size_ratio": 0.7}
        config = self.load(CONFIG | older)
        self.assertEqual(config.family, self.load(CONFIG).family)
        self.assertEqual((config.use_ngram_embedding, config.use_engram, config.ngram_embedding_n), (True, False, 4))

    def test_unscaled_latents(self):
        family = self.load(
            CONFIG | {"mla_scale_q_lora": False, "mla_scale_kv_lora": False, "rope_scaling": None}
        ).family
        self.assertAlmostEqual(family.softmax_scale, 40**-0.5)
        self.assertEqual(family.latent_scale, 1)

    def test_what_is_not_served_is_refused_by_name(self):
        for pattern, changes in {
            "emb_neighbor_num": dict.fromkeys(NGRAMS),
            "emb_split_num": {"emb_split_num": None},
            "15 n-gram tables must divide hidden_size": {"emb_split_num": 5},
            "moe_topk": {"moe_topk": 10},
            "norm_topk_prob": {"norm_topk_prob": True},
            "router_bias": {"router_bias": True},
            "zero_expert_type": {"zero_expert_type": "zero"},
            "attention_method": {"attention_method": "LSA"},
            "quantization_config": {"quantization_config": {"quant_method": "fp8"}},
            "num_layers": {"num_layers": None},
        }.items():
            with self.subTest(pattern), self.assertRaisesRegex(StartupError, pattern):
                self.load(CONFIG | changes)
        with self.assertRaisesRegex(StartupError, r"--tp-size of \[1, 2, 4\]"):
            self.load(CONFIG, tp_size=3)

    def test_the_plan_of_the_published_model(self):
        write_config(self.folder, LITE)
        args = ServerArgs(model_path=self.folder, engram_config=CONFIGS["shared"], max_running_requests=7)
        plan = plan_for(args, 141 * 10**9)
        self.assertEqual(plan.host_bytes["tables"], sum(78 * 131072 + 2 * index + 1 for index in range(12)) * 512)
        self.assertAlmostEqual((plan.device_bytes["weights"] + plan.host_bytes["tables"]) / 2e9, 68.5, delta=0.2)
        self.assertEqual(plan.device_bytes["KV"], (plan.sizes.pages + 1) * plan.sizes.page_size * 28 * 576 * 2)
        self.assertGreater(plan.device_bytes["requests"], 8 * 4 * (131072 + 327680))


class TestServingModes(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        cls.model = write_longcat(cls.folder)
        cls.goldens = goldens_of(cls.model, 12)

    def test_chunks_and_pages_of_any_size(self):
        for chunk, page_size, scored in [(1, 1, None), (7, 16, 0), (-1, 256, 0)]:
            with self.subTest(chunk=chunk, page_size=page_size):
                server = start(self.folder, chunked_prefill_size=chunk, page_size=page_size)
                check_batch(server, self.goldens, prompt_start=scored)

    def test_a_drawn_eos_ends_the_ngrams_too(self):
        server = start(self.folder)  # a bias would force the draw too, but would show in the logprobs
        server.runner.ops.sample = lambda logits, draws: torch.full((len(logits),), EOS, dtype=torch.int32)
        reply = server.generate(prompt(9), 4)
        self.assertEqual(reply.tokens, [EOS] * 4)
        assert_follows(reply, golden_along(self.model, prompt(9), reply.tokens))

    def test_hits_look_back_into_the_cached_tokens(self):
        server, first = start(self.folder), self.goldens[-1]
        check_batch(server, [first])
        for shared, cached in [(16, 16), (34, 32), (41, 40), (70, 64)]:  # an EOS ends the second, and is in the third
            golden = golden_from(self.model, (first.input_ids + first.greedy_ids)[:shared] + prompt(2), 3)
            (reply,) = check_batch(stale(server), [golden])
            self.assertEqual(reply.cached_tokens, cached)

    def test_retraction(self):
        for flags in ({}, {"disable_radix_cache": True}):
            with self.subTest(flags):
                replies = check_batch(start(self.folder, max_total_tokens=144, **flags), self.goldens)
                self.assertGreater(sum(reply.retractions for reply in replies), 0)

    def test_a_request_may_fill_the_context(self):
        check_batch(start(self.folder, context_length=72), self.goldens[-1:])

    def test_the_token_table_holds_neither_padding_nor_a_draw_from_half_a_prompt(self):
        server, golden = start(self.folder, chunked_prefill_size=25), self.goldens[-1]
        table = server.runner.ngram.table.fill_(-5)
        server.submit(golden.input_ids, 12)
        server.step()
        self.assertEqual(table[table != -5].tolist(), golden.input_ids[:25])
        server.drain()
        self.assertEqual(table[table != -5].tolist(), golden.input_ids + golden.greedy_ids)

    def test_every_placement(self):
        for placement, config in CONFIGS.items():
            with self.subTest(placement), self.assertLogs("sgl_engram") as logs:
                check_batch(start(self.folder, engram_config=config), self.goldens)
                self.assertRegex("\n".join(logs.output), f"N-gram tables .* placement {placement}:")

    def test_routed_experts(self):
        golden = self.goldens[-1]
        server = start(self.folder, enable_return_routed_experts=True, chunked_prefill_size=25)
        check_batch(server, [golden])
        (reply,) = check_batch(server, [golden], routing_start=0)
        expected = self.model.routing(golden.input_ids + golden.greedy_ids[:-1])
        np.testing.assert_array_equal(reply.routing_rows(2, 3), expected)
        self.assertEqual(set(expected.flat), set(range(9)))

    def test_a_hand_off(self):
        prefill = Half("prefill", model=self.folder, device="cpu", chunked_prefill_size=40)
        decode = Half("decode", model=self.folder, device="cpu", page_size=16)
        for _ in range(2):  # the second round hits both caches
            requests = [request_for(prefill, golden.input_ids, 12) for golden in self.goldens]
            for reply, golden in zip(hand_off(stale(prefill), stale(decode), *requests), self.goldens, strict=True):
                assert_follows(reply, golden)

    def test_an_update_from_disk_reaches_the_tables_wherever_they_are(self):
        with tempfile.TemporaryDirectory() as folder:
            golden = golden_from(write_longcat(folder, seed=1), prompt(20), 2)
            for placement, config in CONFIGS.items():
                with self.subTest(placement):
                    server = start(self.folder, engram_config=config)
                    server.runner.updater.from_disk(folder)
                    check_batch(server, [golden], prompt_start=0)

    def test_bfloat16_stays_near(self):
        golden = self.goldens[-1]
        reply = start(self.folder, dtype="bfloat16").generate(golden.input_ids, 1, prompt_start=0)
        self.assertLess((torch.tensor(reply.prompt_logprobs) - torch.tensor(golden.next_logprobs)).abs().mean(), 0.1)

    def test_two_ranks_divide_the_heads_the_experts_and_the_tables(self):
        with serve("--tp-size", 2, "--ep-size", 2, "--page-size", 8, model=self.folder) as server:
            check_together(server, self.goldens, **PROMPT_LOGPROBS)
            self.assertEqual(check_together(server, self.goldens)[-1]["cached_tokens"], 56)


if __name__ == "__main__":
    unittest.main()
