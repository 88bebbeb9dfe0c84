"""Tiny random Llamas, served in float32, against transformers."""

import re
import tempfile
import unittest
from pathlib import Path

import safetensors.torch
import torch
from tokenizers import Tokenizer

from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.protocol.messages import Guidance
from testkit.in_process import InProcess
from testkit.pair import Half, hand_off, request_for
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import PROMPT_LOGPROBS, check_together, serve
from testkit.tiny_llama import LLAMA3_ROPE, VOCABULARY, prompt, write_llama
from testkit.transformers_oracle import assert_follows, check_batch, golden_from

register_cpu_ci(est_time=35, suite="base-a-test-cpu")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
NEW_SPELLING = {"rope_theta": None, "rope_scaling": None}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "defaults": dict.fromkeys(["num_key_value_heads", "head_dim", "max_position_embeddings", *NEW_SPELLING]),
    "one KV head": {"num_key_value_heads": 1, "rms_norm_eps": 0.01},
    "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "yarn": {"rope_scaling": YARN},
    "yarn over the whole context": {"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 0.8}},
    "yarn with mscale": {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "yarn untruncated": {"rope_scaling": YARN | {"truncate": False, "beta_fast": 8.0, "beta_slow": 2.0}},
    "new llama3": NEW_SPELLING | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 900.0}},
    "new default": NEW_SPELLING | {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}},
    "bfloat16": {"stored": torch.bfloat16},
    "float16": {"stored": torch.float16},
}


def start(folder, **flags):
    server = InProcess(folder, **{"device": "cpu", "page_size": 8} | flags)
    server.poison_free_memory()
    return server


class TestVariants(unittest.TestCase):
    def test_each_agrees_with_transformers(self):
        for name, changes in VARIANTS.items():
            with self.subTest(name), tempfile.TemporaryDirectory() as folder:
                golden = golden_from(write_llama(folder, **changes), prompt(150), 4)
                (reply,) = check_batch(start(folder), [golden], prompt_start=0)
                self.assertEqual(len(reply.prompt_logprobs), 149)

    def test_a_table_placement_costs_one_warning(self):
        with tempfile.TemporaryDirectory() as folder:
            golden = golden_from(write_llama(folder), prompt(9), 2)
            for placement in ("cpu", "disk"):
                with self.assertLogs("sgl_engram", "WARNING") as logs:
                    check_batch(start(folder, engram_config=f'{{"placement": "{placement}"}}'), [golden])
                (warning,) = logs.output
                self.assertRegex(warning, "--engram-config and .*HOST_TABLE have no effect")

    def test_tensors_that_older_checkpoints_repeat_are_ignored(self):
        with tempfile.TemporaryDirectory() as folder:
            golden = golden_from(write_llama(folder, tie_word_embeddings=True), prompt(9), 2)
            tensors = safetensors.torch.load((file := Path(folder, "model.safetensors")).read_bytes())
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors["model.layers.1.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
            file.unlink()
            safetensors.torch.save_file(tensors, file)
            check_batch(start(folder), [golden])


class TestServingModes(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        cls.model = write_llama(cls.folder)
        cls.goldens = [golden_from(cls.model, prompt(length), 24) for length in (1, 8, 33, 100)]

    def test_chunks_and_pages_of_any_size(self):
        for chunk, page_size in [(1, 1), (7, 16), (64, 8), (-1, 256)]:
            for scored in (None, 0):
                with self.subTest(chunk=chunk, page_size=page_size, scored=scored):
                    server = start(self.folder, chunked_prefill_size=chunk, page_size=page_size)
                    check_batch(server, self.goldens, prompt_start=scored)

    def test_a_hit_runs_only_new_rows_and_the_last_layer_only_one(self):
        rows = []

        def counting(ops):
            attend = ops.paged_attend
            ops.paged_attend = lambda q, *rest: rows.append(len(q)) or attend(q, *rest)
            return ops

        server, first = start(self.folder, wrap_ops=counting), self.goldens[-1]
        check_batch(server, [first])
        second = golden_from(self.model, first.input_ids + first.greedy_ids + prompt(5), 3)
        rows.clear()
        (reply,) = check_batch(server, [second])
        self.assertEqual((reply.cached_tokens, rows[:3]), (120, [9, 9, 1]))

    def test_cached_rows_are_scored_again_without_being_written(self):
        server, golden = start(self.folder, chunked_prefill_size=13), self.goldens[-1]
        check_batch(server, [golden])
        server.poison_free_memory()
        (reply,) = check_batch(server, [golden], prompt_start=50)
        self.assertEqual((reply.cached_tokens, len(reply.prompt_logprobs)), (50, 49))

    def test_retraction(self):
        for flags in ({}, {"disable_radix_cache": True}, {"decoder_replay": "bounded"}, {"decoder_replay": "off"}):
            with self.subTest(flags):
                replies = check_batch(start(self.folder, max_total_tokens=208, **flags), self.goldens)
                self.assertGreater(sum(reply.retractions for reply in replies), 0)

    def test_a_grammar_takes_the_best_token_that_it_allows(self):
        file, ids = Path(self.folder, "tokenizer.json"), prompt(20)
        grammar = GrammarCompiler(file, VOCABULARY, (1,)).check("regex", "[a-z]{200}")
        reply = start(self.folder).generate(ids, 8, guidance=Guidance(grammar), stop_token_ids=(1,))
        vocabulary = Tokenizer.from_file(str(file)).get_vocab()
        allowed = torch.tensor([token for text, token in vocabulary.items() if re.fullmatch("[a-z]+", text)])
        logits = self.model(torch.tensor([ids + reply.tokens])).logits[0, 19:27]
        self.assertEqual(reply.tokens, allowed[logits[:, allowed].argmax(1)].tolist())
        self.assertNotEqual(reply.tokens, logits.argmax(1).tolist())

    def test_a_hand_off(self):
        prefill = Half("prefill", model=self.folder, device="cpu", chunked_prefill_size=40)
        decode = Half("decode", model=self.folder, device="cpu", page_size=16)
        for _ in range(2):  # the second round hits both caches
            requests = [request_for(prefill, golden.input_ids, 24) for golden in self.goldens]
            for reply, golden in zip(hand_off(prefill, decode, *requests), self.goldens, strict=True):
                assert_follows(reply, golden)

    def test_bfloat16_stays_near(self):
        golden = self.goldens[-1]
        server = start(self.folder, dtype="bfloat16")
        reply = server.generate(golden.input_ids, 1, prompt_start=0)
        errors = (torch.tensor(reply.prompt_logprobs) - torch.tensor(golden.next_logprobs)).abs()
        self.assertEqual({paged.pool.dtype for paged in server.runner.pools.paged.values()}, {torch.bfloat16})
        self.assertLess(errors.mean(), 0.1)


@nightly_on_cpu("test_four_ranks_repeat_two_kv_heads_and_an_odd_head")
class TestRanks(unittest.TestCase):
    def check(self, *flags, **changes):
        with tempfile.TemporaryDirectory() as folder:
            model = write_llama(folder, **changes)
            goldens = [golden_from(model, prompt(length), 6) for length in (3, 70, 71)]
            with serve("--chunked-prefill-size", 48, "--page-size", 8, *flags, model=folder) as server:
                check_together(server, goldens, **PROMPT_LOGPROBS)
                self.assertEqual(check_together(server, goldens)[1]["cached_tokens"], 64)

    def test_two_ranks_divide_the_kv_heads_and_a_tied_head(self):
        self.check("--tp-size", 2, num_key_value_heads=4, tie_word_embeddings=True, attention_bias=True, mlp_bias=True)

    def test_four_ranks_repeat_two_kv_heads_and_an_odd_head(self):
        self.check("--tp-size", 4, vocab_size=VOCABULARY + 1)


if __name__ == "__main__":
    unittest.main()
