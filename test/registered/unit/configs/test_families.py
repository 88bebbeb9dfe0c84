"""What a family's config lets a server do, and what it refuses."""

import contextlib
import io
import json
import re
import tempfile
import unittest
from pathlib import Path

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.generation import SamplingDefaults
from sgl_engram.configs.model_config import FAMILIES, ModelConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor import plan_command
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "eos_token_id": 7,
}
V41 = json.loads((TINY_CHECKPOINT / "config.json").read_text())


class TestFamilies(unittest.TestCase):
    def write(self, config, generation=None):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (folder / "generation_config.json").write_text(json.dumps(generation), encoding="utf-8-sig")
        return str(folder)

    def load(self, config=LLAMA_8B, generation=None, **flags):
        return ModelConfig.load(ServerArgs(model_path=self.write(config, generation), **flags), config_only=True)

    def test_an_unknown_architecture_is_told_the_known_ones(self):
        with self.assertRaises(StartupError) as refusal:
            self.load(LLAMA_8B | {"architectures": ["GPT2LMHeadModel"]})
        for name in ("GPT2LMHeadModel", "LlamaForCausalLM", *FAMILIES):
            self.assertIn(name, str(refusal.exception))

    def test_fields_that_cannot_be_honoured_are_named(self):
        cases = {
            "'dynamic' is not one of default, linear, llama3, yarn": {"rope_scaling": {"type": "dynamic", "factor": 2}},
            "'longrope'": {"rope_parameters": {"rope_type": "longrope"}},
            "low_freq_factor": {"rope_scaling": {"rope_type": "llama3", "factor": 8}},
            "factor": {"rope_scaling": {"rope_type": "linear", "factor": 0}},
            "rope_scaling": {"rope_scaling": "yarn"},
            "partial_rotary_factor": {"partial_rotary_factor": 0.5},
            "rope_interleaved": {"rope_interleaved": True},
            "eos_token_id": {"eos_token_id": "end"},
            "hidden_act": {"hidden_act": "gelu"},
            r"quantization_config .*awq": {"quantization_config": {"quant_method": "awq"}},
            "num_key_value_heads must divide": {"num_key_value_heads": 5},
            "num_attention_heads": {"num_attention_heads": 0},
            "intermediate_size": {"intermediate_size": None},
        }
        for message, change in cases.items():
            with self.subTest(message), self.assertRaisesRegex(StartupError, f"config.json: .*{message}"):
                self.load(LLAMA_8B | change)

    def test_numbers_may_be_spelt_loosely_but_must_be_finite(self):
        self.assertEqual(self.load(LLAMA_8B | {"eos_token_id": ["2", 3.0]}).eos_token_ids, (2, 3))
        with self.assertRaisesRegex(StartupError, "config.json: .*rms_norm_eps"):
            self.load(LLAMA_8B | {"rms_norm_eps": float("inf")})
        self.assertEqual(self.load(LLAMA_8B | {"unused": float("inf")}).vocab_size, LLAMA_8B["vocab_size"])
        with self.assertRaisesRegex(StartupError, "Mamba2ForCausalLM.* is not one of .*LlamaForCausalLM"):
            self.load({"architectures": ["Mamba2ForCausalLM"], "time_step_limit": [0.0, float("inf")]})

    def test_flags_for_parts_that_the_model_lacks_are_named(self):
        cases = {
            "--speculative-algorithm .* draft": {"speculative_algorithm": "dspark"},
            "--enable-return-routed-experts .* experts": {"enable_return_routed_experts": True},
            "--ep-size .* experts": {"tp_size": 2, "ep_size": 2},
            "--kv-cache-dtype .* FP8": {"kv_cache_dtype": "fp8_e4m3"},
            r"--tp-size of \[1, 2, 4, 8, 16, 32\]": {"tp_size": 3},
        }
        for message, flags in cases.items():
            with self.subTest(message), self.assertRaisesRegex(StartupError, message):
                self.load(**flags)

    def test_generation_defaults(self):
        given = {"eos_token_id": [9, 7, -1, 128256], "temperature": 0.6, "top_p": 0.9, "top_k": 0, "min_p": None}
        config = self.load(generation=given)
        self.assertEqual(config.eos_token_ids, (7, 9))
        self.assertEqual(config.sampling_defaults, SamplingDefaults(temperature=0.6, top_p=0.9))
        self.assertEqual(self.load(generation=given | {"do_sample": False}).sampling_defaults.temperature, 0)
        self.assertEqual(self.load().sampling_defaults, SamplingDefaults())
        self.assertEqual(self.load(V41, given).sampling_defaults, SamplingDefaults())
        with self.assertRaisesRegex(StartupError, "generation_config.json: .*top_p"):
            self.load(generation={"top_p": 7})

    def test_the_default_dtype(self):
        chosen = [self.load(c).dtype(ServerArgs(), device) for c in (LLAMA_8B, V41) for device in ("cpu", "cuda")]
        self.assertEqual(chosen, ["float32", "bfloat16", "bfloat16", "bfloat16"])
        self.assertEqual(self.load().dtype(ServerArgs(dtype="bfloat16"), "cpu"), "bfloat16")

    def test_ranks_divide_kv_heads_and_then_repeat_them(self):
        def first_heads(ranks):
            specs = [self.load().state("bfloat16", RankLayout(rank, ranks)) for rank in range(ranks)]
            self.assertEqual(specs[-1].page_bytes(1), 32 * 8 * 2 * 128 * 2 // min(ranks, 8))
            return [spec.pools[0].columns(spec.share).start // 256 for spec in specs]

        self.assertEqual(first_heads(4), [0, 2, 4, 6])
        self.assertEqual(first_heads(16), [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7])

    def test_a_float32_plan_that_does_not_fit_suggests_bfloat16(self):
        with self.assertRaisesRegex(SystemExit, "--dtype bfloat16"):
            plan_command.main(["--model-path", self.write(LLAMA_8B), "--gpu-memory=24GB", "--dtype=float32"])

    def test_a_plan(self):
        for ranks, weights in [(1, 15.02), (2, 8.06)]:  # 8.03e9 values, the embedding undivided, and the rotary table
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                plan_command.main(["--model-path", self.write(LLAMA_8B), "--gpu-memory=80GB", f"--tp-size={ranks}"])
            pattern = r"(?s)weights +(\S+) GiB.*KV +(\S+) GiB.*KV tokens: (\d+)"
            planned, kv, tokens = map(float, re.search(pattern, printed.getvalue()).groups())
            self.assertAlmostEqual(planned, weights, delta=0.04)
            self.assertAlmostEqual(kv, tokens * 2**-13 / ranks, delta=0.02)
            self.assertNotRegex(printed.getvalue(), "Engram|tables|windows|image")


if __name__ == "__main__":
    unittest.main()
