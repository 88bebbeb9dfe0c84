"""Every flag and variable that SGLang's commands for DeepSeek-V4.1 use, on the command line and in a file."""

import contextlib
import dataclasses
import io
import logging
import os
import shlex
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flags import from_command_line, from_keywords
from sgl_engram.configs.server_args import ServerArgs
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

HONOURED = {
    "--model-path m": {"model_path": "m"},
    "--model m --tokenizer-path t": {"model_path": "m", "tokenizer_path": "t"},
    "--served-model-name n --context-length 9": {"served_model_name": "n", "context_length": 9},
    "--dtype bfloat16 --kv-cache-dtype fp8_e4m3": {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"},
    "--load-format dummy --random-seed 42": {"load_format": "dummy", "random_seed": 42},
    "--language-model-only": {"language_only": True},
    "--disable-decode-cuda-graph": {"disable_decode_cuda_graph": True},
    "--cuda-graph-backend-prefill disabled": {"disable_prefill_cuda_graph": True},
    "--stream-interval 4 --nccl-port 5": {"stream_interval": 4, "nccl_port": 5},
    "--log-requests --log-level-http INFO": {"log_requests": True, "log_level_http": "info"},
    "--language-only": {"language_only": True},
    "--host 127.0.0.2 --port 1": {"host": "127.0.0.2", "port": 1},
    "--api-key 0123 --admin-api-key no": {"api_key": "0123", "admin_api_key": "no"},
    "--enable-metrics --enable-cache-report": {"enable_metrics": True, "enable_cache_report": True},
    "--incremental-streaming-output": {"incremental_streaming_output": True},
    "--watchdog-timeout 1e3 --decode-log-interval 10": {"watchdog_timeout": 1000, "decode_log_interval": 10},
    "--watchdog-timeout -1 --decode-log-interval 0": {"watchdog_timeout": -1, "decode_log_interval": 0},
    "--watchdog-timeout 1e12": {"watchdog_timeout": 1e12},
    "--tp 8 --ep 4 --base-gpu-id 1": {"tp_size": 8, "ep_size": 4, "base_gpu_id": 1},
    "--tp-size 4 --ep-size 2 --attn-dp-size 2": {"tp_size": 4, "ep_size": 2, "attn_dp_size": 2},
    "--tensor-parallel-size 4 --dp 4 --enable-dp-attention": {"tp_size": 4, "attn_dp_size": 4},
    "--dp-size 1": {},
    "--tp 2 --nnodes 2 --node-rank 1 --dist-init-addr 127.0.0.1:5": {
        "tp_size": 2,
        "nnodes": 2,
        "node_rank": 1,
        "dist_init_addr": "127.0.0.1:5",
    },
    "--mem-fraction-static 0.80 --max-total-tokens 4096": {"mem_fraction_static": 0.8, "max_total_tokens": 4096},
    "--max-running-requests 8 --chunked-prefill-size -1": {"max_running_requests": 8, "chunked_prefill_size": -1},
    "--schedule-policy lpm --prefill-decode-interval 2": {"schedule_policy": "lpm", "prefill_decode_interval": 2},
    "--disable-radix-cache --disable-cuda-graph": {"disable_radix_cache": True, "disable_cuda_graph": True},
    "--cuda-graph-max-bs-decode 4": {"cuda_graph_max_bs": 4},
    """--engram-config '{"placement":"cpu"}'""": {"engram_config": '{"placement":"cpu"}'},
    "--enable-decoder-swa-bounded-replay": {"decoder_replay": "bounded"},
    "--no-enable-decoder-swa-bounded-replay": {},
    "--disable-decoder-bounded-replay": {},
    "--speculative-algorithm DSPARK --speculative-dspark-block-size 5": {
        "speculative_algorithm": "dspark",
        "speculative_dspark_block_size": 5,
    },
    "--reasoning-parser auto --tool-call-parser deepseekv41": {"tool_call_parser": "deepseekv41"},
    "--reasoning-parser deepseek-v41 --tool-call-parser auto": {"reasoning_parser": "deepseek-v41"},
    "--disaggregation-mode prefill --disaggregation-bootstrap-port 9": {
        "disaggregation_mode": "prefill",
        "disaggregation_bootstrap_port": 9,
    },
    "--disaggregation-mode decode --disaggregation-transfer-backend nixl": {
        "disaggregation_mode": "decode",
        "disaggregation_transfer_backend": "nixl",
    },
    "--enable-return-routed-experts": {"enable_return_routed_experts": True},
    "--skip-tokenizer-init --weight-version 1.10": {"skip_tokenizer_init": True, "weight_version": "1.10"},
}
HINTS = """--trust-remote-code --attention-backend dsv4 --moe-runner-backend flashinfer_mxfp4 --moe-a2a-backend none
    --fp8-gemm-backend triton --enforce-shared-experts-fusion --cuda-graph-bs 1 2 --cuda-graph-bs-decode 1 2 4
    --enable-dp-lm-head --load-balance-method round_robin --tokenizer-worker-num 8 --swa-full-tokens-ratio 0.1
    --swa-prefix-tails 64 --enable-prefill-delayer --hicache-write-policy write_through --skip-server-warmup
    --grammar-backend xgrammar --flashinfer-autotune-skip-ops gemm moe
"""
REFUSED = """--hicache-storage-backend file
    --enable-memory-saver --kv-cache-dtype fp8_e5m2 --dtype half --load-format gguf --dp-size 2 --pp-size 2
    --speculative-algorithm EAGLE --schedule-policy lof --reasoning-parser qwen3 --quantization awq
    --grammar-backend none"""
# They would change results or access, and some begin or end as a hint does.
UNKNOWN = """--enable-return-indexer-topk --enable-fp32-lm-head --enable-lora --enable-watermark --ssl-ca-certs --apikey
    --json-model-override-args --preferred-sampling-params --speculative-accept-threshold-acc --log-requests-level
    --enable-flashindexer"""
MISSPELT = """--disable-cuda-graphs --hicache-sise --hicache-ration --disaggregation-tranfer-backend
    --cuda-graph-max-bs-decoding --cuda-graph-backend-prefll --disable-decode-cuda-graphs"""
# What the cookbook's and CI's commands add to `--trust-remote-code --model-path NAME` and the two parser flags.
DSPARK = "--speculative-algorithm DSPARK --speculative-dspark-block-size 5"
HOST_TABLES = """--engram-config '{"placement": "cpu", "replication": "per_node"}'"""
CI = f"""--tp 2 {DSPARK} {HOST_TABLES} --mem-fraction-static 0.8 --cuda-graph-max-bs-decode 64 --ep-size 2
    --max-running-requests 32 --disable-flashinfer-autotune --cuda-graph-backend-prefill breakable
    --cuda-graph-max-bs-prefill 8192 --cuda-graph-max-seq-len-prefill 16384 --chunked-prefill-size 8192"""
COMMANDS = [
    "--tp 4 --ep-size 4 --max-running-requests 256 --host 0.0.0.0 --port 30000",
    f"--tp 4 --ep-size 4 --mem-fraction-static 0.8 {DSPARK} --cuda-graph-max-bs-decode 64",
    "--tp 8 --ep-size 8 --attention-backend dsv4 --moe-runner-backend flashinfer_mxfp4 --cuda-graph-max-bs-decode 64"
    " --enable-decoder-swa-bounded-replay",
    f"--tp 8 --ep-size 8 {HOST_TABLES} --enable-deepseek-v4-fp4-indexer --context-length 262144 {DSPARK}"
    " --fp8-gemm-backend flashinfer_cutlass --chunked-prefill-size 8192",
    f"--tp 2 --ep-size 1 {DSPARK} --enable-amd-monokernel --enforce-shared-experts-fusion --fp8-gemm-backend aiter"
    f" --enable-decoder-swa-bounded-replay --cuda-graph-backend-prefill disabled {HOST_TABLES}",
    "--tp 4 --disaggregation-mode decode --disaggregation-transfer-backend mooncake --disaggregation-ib-device mlx5_0",
    f"{CI} --attn-dp-size 1 --enable-encoder-swa-bounded-replay",
    f"{CI} --attn-dp-size 1 --dsv4-attn-backend trtllm",
    f"{CI} --attn-dp-size 2 --enable-dp-lm-head --moe-a2a-backend none",
    f"--tp 4 {DSPARK} --language-model-only --disaggregation-mode prefill --enable-prefill-cp --attn-cp-size 4"
    """ --cp-strategy interleave --max-prefill-tokens 4096 --model-loader-extra-config '{"num_threads": 6}'""",
]
VARIABLES = {
    "SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE=1": ("table_placement", "shared"),
    "SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE=On SGLANG_DSV41_ENGRAM_HOST_TABLE_LAYOUT=per_rank": (
        "table_placement",
        "per_rank",
    ),
    "SGLANG_DEFAULT_THINKING=On": ("default_thinking", True),
    "SGLANG_DSV41_REASONING_EFFORT=max": ("default_reasoning_effort", "max"),
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT=600": ("disaggregation_bootstrap_timeout", 600),
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT=900": ("disaggregation_waiting_timeout", 900),
}


def each_flag(line):
    return [shlex.split(f"--{flag}") for flag in f" {line}".split(" --")[1:]]


def as_yaml(line):
    for flag, *values in each_flag(line):
        value = f"'{values[0]}'" if "{" in "".join(values) else str(values) if values[1:] else "".join(values) or "true"
        yield f"{flag[5:]}: false\n" if flag.startswith("--no-") else f"{flag[2:]}: {value}\n"


class LaunchCase(unittest.TestCase):
    def setUp(self):
        self.enterContext(mock.patch.dict(os.environ, clear=True))
        self.file = Path(self.enterContext(tempfile.TemporaryDirectory())) / "server.yaml"

    def typed(self, line):
        return from_command_line(shlex.split(line))

    def saved(self, line):
        return self.from_file("".join(as_yaml(line)))

    def from_file(self, text, line="", encoding="utf-8"):
        self.file.write_bytes(text.encode(encoding))
        return self.typed(f"--config {self.file} {line}")


class SglangFlagsTest(LaunchCase):
    def test_flags_that_carry_meaning_are_honoured(self):
        for line, settings in HONOURED.items():
            with self.subTest(line), self.assertNoLogs():
                self.assertEqual([self.typed(line), self.saved(line)], [ServerArgs(**settings)] * 2)

    def test_the_commands_of_the_cookbook_and_of_ci_are_accepted(self):
        for line in COMMANDS:
            with self.subTest(line):
                args = self.typed(f"--trust-remote-code --model-path m --reasoning-parser auto --tool-call auto {line}")
                self.assertEqual(f"--tp {args.tp_size}", line[:6])

    def test_no_pattern_of_hints_takes_a_flag_that_matters(self):
        for flag in (*UNKNOWN.split(), *MISSPELT.split()):
            with self.subTest(flag), self.assertRaisesRegex(StartupError, f"unrecognized.* {flag}"):
                self.saved(flag)

    def test_nor_a_misspelt_keyword(self):
        for name in ("kernel", "disable_cuda_graphs", "cuda_graph_max_b"):
            self.assertRaisesRegex(StartupError, "no such flag", from_keywords, {name: 1})

    def test_no_flag_swallows_a_mistyped_key_or_the_end_of_a_broken_line(self):
        slips = ["–api-key", "sesame"], ["—api-key=sesame"], ["api-key", "sesame"], [" --api-key", "sesame"], [" "]
        for before in ("--trust-remote-code", "--attention-backend fa3", "--cuda-graph-bs 1 2", "--enable-metrics"):
            for slip in slips:
                with self.subTest([before, *slip]), contextlib.redirect_stderr(io.StringIO()):
                    self.assertRaises((StartupError, SystemExit), from_command_line, [*before.split(), *slip])
        self.assertRaisesRegex(StartupError, "--trust-remote-code", self.typed, "--trust-remote-code owner/model")
        self.assertRaisesRegex(StartupError, "blank", self.typed, "--disable-radix-cache ''")

    def test_a_misspelt_flags_key_is_not_shown(self):
        for line in ("--apikey sesame", "--apikey=sesame", "--tp 1 –apikey sesame"):
            with contextlib.redirect_stderr(io.StringIO()) as said, self.assertRaises(SystemExit):
                self.typed(line)
            self.assertRegex(said.getvalue(), "unrecognized arguments: .*apikey$")

    def test_the_model_may_come_first(self):
        self.assertEqual(self.typed("owner/model --tp 2"), ServerArgs(model_path="owner/model", tp_size=2))

    def test_a_template_must_be_a_file_only_at_the_launch(self):
        with self.assertRaisesRegex(StartupError, "--chat-template must name a file"):
            self.typed("--chat-template chatml")
        self.file.touch()
        args = self.typed(f"--chat-template {self.file}")
        self.file.unlink()
        self.assertEqual(dataclasses.replace(args, model_path="new").model_path, "new")  # as a weight update does

    def test_a_tilde_that_names_no_user_is_part_of_the_path(self):
        for flag in ("--config", "--chat-template"):
            with self.subTest(flag), self.assertRaisesRegex(StartupError, "~no-such-user/file"):
                self.typed(f"{flag} ~no-such-user/file")

    def test_hints_change_nothing_and_share_one_warning(self):
        for parse in (self.typed, self.saved):
            with self.assertLogs("sgl_engram", logging.WARNING) as logs:
                self.assertEqual(parse(HINTS), ServerArgs())
            (warning,) = logs.output
            self.assertEqual([flag for flag, *_ in each_flag(HINTS) if flag not in warning], [])

    def test_what_would_change_results_is_refused_by_name(self):
        for flag, *values in each_flag(REFUSED):
            for parse in (self.typed, self.saved):
                with self.subTest(flag), self.assertRaisesRegex(StartupError, flag):
                    parse(shlex.join([flag, *values]))
        os.environ["SGLANG_SIMULATE_ACC_LEN"] = "5.5"
        with self.assertRaisesRegex(StartupError, "SGLANG_SIMULATE_ACC_LEN"):
            self.typed("")

    def test_variables(self):
        for line, (name, value) in VARIABLES.items():
            with mock.patch.dict(os.environ, [word.split("=") for word in line.split()]), self.assertNoLogs():
                self.assertEqual(getattr(self.typed(""), name), value, line)


class FlagFileTest(LaunchCase):
    def test_the_command_line_wins(self):
        text = "tp: 4\nport: 1\nenable-metrics: true\nenable-decoder-swa-bounded-replay: true\ndp-size: 2\n"
        args = self.from_file(text, "--tensor-parallel-size 2 --no-enable-metrics --decoder-replay off --attn-dp 1")
        self.assertEqual(args, ServerArgs(tp_size=2, port=1, decoder_replay="off"))
        self.assertEqual(from_keywords({"config": self.file, "port": 2, "enable_dp_attention": True}).port, 2)

    def test_files_as_people_save_them(self):
        text = (
            "---\n#\nModel_Path: 'é m'  # here\n\n--port: '030001'\nenable-metrics:\tYes\t\ndecoder-replay: off\n"
            "language-only: False\ntokenizer-path:\nhost: ~\nallowed-media-domains:\n  - a\n  - b\nport: 30_001\n"
            "engram-config:\n  placement: cpu\n  replication: null\n..."
        )
        expected = ServerArgs(
            model_path="é m",
            port=30001,
            enable_metrics=True,
            decoder_replay="off",
            allowed_media_domains="a,b",
            engram_config='{"placement": "cpu", "replication": null}',
        )
        for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")):
            self.assertEqual(self.from_file(text.replace("\n", newline), encoding=encoding), expected)
        self.assertEqual(self.from_file("# nothing\n"), ServerArgs())
        self.assertEqual(self.from_file('{\n\t"port": 1,\n\t"enable-metrics": false\n}'), ServerArgs(port=1))

    def test_a_key_that_yaml_reads_as_nothing_stops_the_launch(self):
        for flag in ("api-key", "admin_api_key", "disaggregation-secret", "ssl-certfile", "api"):
            for value in ("", *"#sesame &sesame !sesame *sesame ~ null '' [sesame] ${SESAME} $SESAME".split()):
                with (
                    self.subTest(f"{flag}: {value}"),
                    self.assertRaisesRegex(StartupError, "key|secret|cert|YAML") as e,
                ):
                    self.from_file(f"disaggregation-mode: decode\n{flag}: {value}\nport: 1\n")
                self.assertNotIn("sesame", str(e.exception).lower())
        self.assertEqual(self.from_file("api-key: '#sesame'").api_key, "#sesame")
        self.assertEqual(self.from_file("api-key:", "--api-key sesame").api_key, "sesame")

    def test_a_switch_may_be_turned_off_by_name(self):
        args = self.from_file("no-round-wo-a-input: true\nno_enable_metrics: false\nallowed-origins: []")
        self.assertEqual(args, ServerArgs(round_wo_a_input=False, enable_metrics=True))

    def test_a_mapping_keeps_its_types(self):
        args = self.from_file("default-chat-template-kwargs:\n  thinking: true\n  reasoning_effort: 30")
        self.assertEqual(args.chat_template_defaults, {"thinking": True, "reasoning_effort": 30})

    def test_a_bad_file_is_blamed(self):
        for text, cause in {
            "port: 1\nlora-paths: a": "unrecognized.* --lora-paths",
            "config: other.yaml": "--config cannot name another",
            "max: 1": "ambiguous.*--max-running",
            "tp: 2\ntp-size: 4": "--tp-size has two values",
            "host: a\ntp: 2\ntp: 4": "line 2: .*tp has two values",
            "allowed-media-domains:\n\t- a": "line 2: .*not tabs",
            "api-key: *sesame": "line 1: this is not valid YAML",
            "default-chat-template-kwargs:\n  thinking: true\n  api-key: sesame": "api-key is indented",
            "{port: 1, api-key:sesame}": "unrecognized.* --api-key",
            "enable-metrics: true\nno-enable-metrics: true": "two values",
            "port: 1\n---\ntp: 2": "line 2: .*expected a single document",
            "port: many": "--port must be an integer",
            "mem-fraction-static: 0,8": "must be a number, not '0,8'",
            "enable-metrics: maybe": "--enable-metrics must be true or false",
            "host: [a, b]": "--host takes a single value",
            " \n": "is empty",
            "- port": "must map flags to values",
            "port: 1\napi-key: 'sesame": "line 2: this is not valid YAML",
            "port: \0": "not valid YAML",
            "[" * 2000: "not valid YAML",
        }.items():
            with self.subTest(text[:40]), self.assertRaisesRegex(StartupError, f"server.yaml.*{cause}") as raised:
                self.from_file(text)
            self.assertNotIn("sesame", str(raised.exception))
        with self.assertRaisesRegex(StartupError, "cannot read nowhere.yaml"):
            self.typed("--config nowhere.yaml")


if __name__ == "__main__":
    unittest.main()
