"""`python -m sgl_engram verify` passes a sound deployment, and names the feature that a fault comes with."""

import contextlib
import dataclasses
import functools
import io
import os
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from sgl_engram.configs.flags import from_keywords
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.scheduler_main import SUBSTITUTE_VARIABLE
from sgl_engram.entrypoints.verify import command, trials
from sgl_engram.entrypoints.verify.prompts import make_prompts
from sgl_engram.entrypoints.verify.trials import Difference
from sgl_engram.entrypoints.verify.variants import variants_of
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import DEVICE
from testkit.tiny_llama import write_llama
from testkit.tiny_v4 import v4_checkpoint

register_cpu_ci(est_time=30, suite="base-b-test-cpu")
register_cuda_ci(est_time=120, stage="base-b", runner_config="1-gpu-small")

SMALL = ["--model-path", str(TINY_CHECKPOINT), "--max-total-tokens", "4096", "--max-running-requests", "8"]

# A scheduler whose prefix hits resume from windows that were never restored.
FORGETFUL = """
from sgl_engram.scheduler.process import serve
from sgl_engram.mem_cache.state_pools import StatePools

StatePools.load_window = lambda self, slot, edge, window: self.rings["windows"][:, slot].zero_()
"""


class GpuEngine(contextlib.nullcontext):
    """Token t has the logprob -t, and on the references 0.1 less. The fault comes with CUDA graphs."""

    def __init__(self, fault, **args):
        super().__init__(self)
        self._references, self._fault = args["kernels"] == "reference", not args["disable_cuda_graph"] and fault
        assert not (self._references and args["enable_deterministic_inference"])

    def get_server_info(self):
        return {"device": "cuda", "chosen_kernels": {"attend": "reference" if self._references else "hopper"}}

    def generate(self, input_ids, sampling_params, logprob_start_len=None, **_):
        def scores(tokens):
            return [[-token - 0.1 * self._references - 1e-7 * (self._fault == "last bit")] for token in tokens]

        if logprob_start_len is not None:
            return {"meta_info": {"input_token_logprobs": scores(input_ids[logprob_start_len:])}}
        tokens = [1 + (self._fault == "other token")] * sampling_params["max_new_tokens"]
        return [{"output_ids": tokens, "meta_info": {"output_token_logprobs": scores(tokens)}}] * len(input_ids)


def verify(*flags):
    """The exit status or message, and the report's rows by feature."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        try:
            command.main([*SMALL, *flags])
        except SystemExit as ending:
            status = ending.code
    return status, {line.partition("  ")[0]: line.split()[-1] for line in out.getvalue().splitlines()[1:]}


@nightly_on_cpu("test_deepseek_v4_passes")
class TestVerify(unittest.TestCase):
    def test_a_fault_is_laid_at_the_feature_that_brings_it(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        Path(folder, "forgetful.py").write_text(FORGETFUL)
        self.enterContext(mock.patch.object(sys, "path", [folder, *sys.path]))
        self.enterContext(mock.patch.dict(os.environ, {SUBSTITUTE_VARIABLE: "forgetful"}))
        few = ["--engram-config", '{"placement": "disk"}', "--decoder-replay", "off", "--disable-overlap-schedule"]
        status, rows = verify(*few, "--dtype", "float32", "--lengths", "140", "--new-tokens", "3")
        *table, ending = rows.items()
        fine = [(feature, "ok") for feature in ("plain decoding", "batching", "chunked prefill")]
        self.assertEqual((status, table), (2, [*fine, ("prefix cache", "DIFFERS")]))
        self.assertIn("The first to differ is prefix cache", ending[0])

    @unittest.skipUnless(DEVICE == "cuda", "the kernels and graphs need a GPU")
    def test_the_kernels_graphs_and_drafts_pass(self):
        status, rows = verify("--speculative-algorithm", "DSPARK", "--lengths", "20", "700")
        self.assertEqual(status, 0, rows)
        exact = ("plain decoding", "batching", "PDL", "CUDA graphs", "prefix cache", "speculation", "exact replay")
        self.assertEqual([rows[feature] for feature in ("kernels", *exact)], ["ok", *["equal"] * len(exact)])

    def test_deepseek_v4_passes(self):
        flags = ["--model-path", str(v4_checkpoint()), "--speculative-algorithm", "DSPARK", "--lengths", "20", "400"]
        status, rows = verify(*flags, "--new-tokens", "8", "--dtype", "bfloat16" if DEVICE == "cuda" else "float32")
        self.assertEqual(status, 0, rows)
        self.assertEqual({rows["prefix cache"], rows["speculation"]}, {"equal" if DEVICE == "cuda" else "ok"})

    def test_only_the_kernels_get_a_tolerance_where_equal_bits_are_promised(self):
        for fault, verdict in [(None, "equal"), ("last bit", "DIFFERS"), ("other token", "DIFFERS")]:
            with self.subTest(fault), mock.patch.object(trials, "Engine", functools.partial(GpuEngine, fault)):
                status, rows = verify("--lengths", "9", "--enable-deterministic-inference", "--hicache-size", "1")
                self.assertEqual(list(rows)[:3], ["kernels", "plain decoding", "batching"])
                self.assertEqual([rows[name] for name in ("kernels", "chunked prefill")], ["ok", "equal"])
                self.assertEqual((status, rows["CUDA graphs"]), (2 if fault else 0, verdict))

    def test_prompts_begin_with_bos_though_the_tokenizer_adds_none(self):
        config = ModelConfig.load(ServerArgs(model_path=str(TINY_CHECKPOINT)))
        for each in (config, dataclasses.replace(config, tokenizer_file=None)):
            prompts = make_prompts(each, [1, 30], None)
            self.assertEqual([(prompt[0], len(prompt)) for prompt in prompts], [(0, 1), (0, 1), (0, 30), (0, 30)])

    def test_each_variant_adds_one_feature_and_the_last_has_them_all(self):
        own = ServerArgs(tp_size=4, ep_size=2, engram_config='{"placement": "cpu"}', decoder_replay="bounded")
        family = ModelConfig.load(ServerArgs(model_path=str(TINY_CHECKPOINT))).family
        plain, *variants = variants_of(own, 500, family)
        self.assertEqual((variants[-1].feature, variants[-1].args), ("bounded replay", own))
        self.assertEqual((plain.args.kernels, plain.args.table_placement, plain.args.tp_size), ("reference", "file", 4))
        self.assertEqual(len({variant.feature for variant in variants}), 9)
        self.assertEqual([variant.feature for variant in variants_of(plain.args, 500, family)], ["plain"])

    def test_it_fits_the_model_and_takes_a_servers_chat_flags(self):
        """Two ranks cannot divide three heads, and on a CPU this model runs in float32."""
        folder = self.enterContext(tempfile.TemporaryDirectory())
        write_llama(folder, hidden_size=48, num_attention_heads=3, num_key_value_heads=3)
        (template := Path(folder, "own.jinja")).write_text("{{ messages }}")
        flags = ["--model-path", folder, "--tp-size", "2", "--attn-dp-size", "2", "--chat-template", str(template)]
        found = [Difference("batching", {9: 0.01}, 0.01)], "cpu"
        with mock.patch.object(command, "compare", return_value=found) as compare:
            status, rows = verify(*flags, "--lengths", "9")
        self.assertEqual((status, rows["batching"]), (2, "DIFFERS"))
        for variant in compare.call_args.args[0]:
            ModelConfig.load(variant.args)

    def test_it_takes_a_servers_command_line_and_a_fleets_variables(self):
        self.enterContext(mock.patch.dict(os.environ, SGLANG_DISAGGREGATION_WAITING_TIMEOUT="600"))
        with mock.patch.object(command, "compare", side_effect=RuntimeError) as compare, self.assertRaises(SystemExit):
            command.main([str(TINY_CHECKPOINT), "--lengths", "9"])
        own = compare.call_args.args[0][-1].args
        self.assertEqual((own.model_path, from_keywords(vars(own))), (str(TINY_CHECKPOINT), own))

    def test_what_cannot_be_checked_is_refused_at_once(self):
        for flags, cause in [
            (["--disaggregation-mode", "decode"], "leave out --nnodes and --disaggregation-mode"),
            (["--lengths", "5000"], "room for prompts of 4063 tokens"),
            (["--text", str(TINY_CHECKPOINT / "config.json"), "--lengths", "4000"], "too few for a prompt of 4000"),
            (["--text", str(TINY_CHECKPOINT / "none")], "cannot read"),
        ]:
            self.assertIn(cause, verify(*flags)[0])


if __name__ == "__main__":
    unittest.main()
