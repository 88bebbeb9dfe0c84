import contextlib
import io
import json
import os
import re
import unittest
from dataclasses import fields
from fnmatch import fnmatch
from pathlib import Path
from unittest import mock

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flags import VARIABLES, from_command_line, from_keywords
from sgl_engram.configs.server_args import ServerArgs, flag_name
from sgl_engram.configs.sglang_flags import HINTS, LACKING_FLAGS, LACKING_VARIABLES
from testkit.fixtures import REPOSITORY
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=1, suite="base-a-test-cpu")


def parse(line=""):
    return from_command_line(["--model", "m", *line.split()])


class FlagsTest(unittest.TestCase):
    def setUp(self):
        self.enterContext(mock.patch.dict(os.environ, clear=True))

    def test_no_flags_give_the_defaults_and_no_warning(self):
        with self.assertNoLogs():
            self.assertEqual(parse("--tp 1 --dp-size 1 --kv-cache-dtype auto"), ServerArgs(model_path="m"))

    def test_values_prefixes_and_letter_case(self):
        args = parse(
            "--mem-frac 0.5 --chunked-prefill-size -1 --page-size=8 --dtype BF16 --log-level INFO --context-len 99 "
            "--no-round-wo-a-input --disable-radix --cuda-graph-max-bs-decode 4 --max-stored-windows 0"
        )
        expected = ServerArgs(
            model_path="m",
            mem_fraction_static=0.5,
            chunked_prefill_size=-1,
            page_size=8,
            dtype="bfloat16",
            context_length=99,
            round_wo_a_input=False,
            disable_radix_cache=True,
            cuda_graph_max_bs=4,
            max_stored_windows=0,
        )
        self.assertEqual(args, expected)

    def test_chat_defaults_come_from_flags_or_sglangs_variables(self):
        os.environ.update(SGLANG_DEFAULT_THINKING="True", SGLANG_DSV41_REASONING_EFFORT="30")
        with self.assertNoLogs():
            args = parse("--reasoning-parser deepseek-v41 --tool-call-parser auto")
        self.assertEqual((args.default_thinking, args.default_reasoning_effort), (True, "30"))
        self.assertEqual(parse("--default-reasoning-effort max").default_reasoning_effort, "max")
        for line in ("--default-reasoning-effort 101", "--default-reasoning-effort none", "--tool-call-parser qwen"):
            with self.assertRaisesRegex(StartupError, line.split()[0]):
                parse(line)

    def test_sglangs_replay_switches(self):
        for line, replay in {
            "--enable-decoder-swa-bounded-replay": "bounded",
            "--no-enable-decoder-swa-bounded-replay": "exact",
            "--disable-decoder-bounded-replay": "exact",
            "--disable-decoder-bounded-replay --decoder-replay off": "off",
        }.items():
            self.assertEqual(parse(line).decoder_replay, replay, line)

    def test_hints_give_one_warning_that_names_them_all(self):
        os.environ["SGLANG_SOME_KNOB"] = "1"
        with self.assertLogs() as logs:
            args = parse(
                "--trust-remote-code --cuda-graph-bs 1 2 4 --hicache-io-backend=x --attention-backend x --port 1"
            )
        self.assertEqual(args, ServerArgs(model_path="m", port=1))
        (warning,) = logs.output
        for name in (
            "--trust-remote-code",
            "--cuda-graph-bs",
            "--hicache-io-backend",
            "--attention-backend",
            "SOME_KNOB",
        ):
            self.assertIn(name, warning)

    def test_refusals_name_the_flag(self):
        for line, name in {
            "--tp 4 --ep 3": r"--ep-size 3.*\[1, 2, 4\]",
            "--tp 2 --dp-size 2": "--enable-dp-attention",
            "--tp 2 --nnodes 2": "--dist-init-addr",
            "--tp 2 --dist-init-addr 127.0.0.1:99999": "from 0 to 65535",
            "--tp 2 --nnodes 2 --dist-init-addr 127.0.0.1:0": "from 1 to 65535",
            "--node-rank 1": "--node-rank",
            "--engram-config {}x": "--engram-config",
            "--quantization awq --pp-size 4": "--pp-size.*--quantization",
            "--disaggregation-mode both": "--disaggregation-mode",
            "--kv-cache-dtype fp8_e4m3 --dtype float32": "--kv-cache-dtype",
            "--allowed-origins example.com": "--allowed-origins.*'example.com'",
            "--allowed-hosts example.com:80": "--allowed-hosts.*'example.com:80'",
            "--ssl-keyfile key.pem": "needs --ssl-certfile",
            "--default-chat-template-kwargs [1]": "--default-chat-template-kwargs must be a JSON object",
            "--stream-interval 0": "--stream-interval",
            "--disaggregation-secret word": "--disaggregation-secret needs --disaggregation-mode",
            "--disaggregation-mode NULL --disaggregation-bootstrap-port 9000": "port needs --disaggregation-mode",
            "--disaggregation-mode decode --disaggregation-allowed-hosts a,192.0.2.0/33": "hosts.*'192.0.2.0/33'",
            "--disaggregation-mode decode --disaggregation-allowed-hosts 192.0.2": "hosts.*'192.0.2'",
            "--disaggregation-mode decode --disaggregation-allowed-hosts prefill:8998": "hosts.*'prefill:8998'",
            "--page-size 48": "--page-size",
            "--page-size 512": "--page-size",
            "--chunked-prefill-size 0": "--chunked-prefill-size",
            "--mem-fraction-static nan": "--mem-fraction-static",
            "--port 70000": "--port",
            "--api-key=": "--api-key",
            "--dtype float16": "--dtype.*bfloat16",
            "--enable-decoder-swa-bounded-replay --decoder-replay off": "contradicts",
        }.items():
            with self.subTest(line), self.assertRaisesRegex(StartupError, name):
                parse(line)

    def test_an_unknown_flag_stops_the_launch(self):
        with contextlib.redirect_stderr(io.StringIO()) as stderr, self.assertRaises(SystemExit):
            parse("--lora-paths x")
        self.assertIn("--lora-paths", stderr.getvalue())

    def test_variables_are_refused_unless_off(self):
        os.environ["SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE"] = "False"
        parse()
        os.environ["SGLANG_SIMULATE_ACC_LEN"] = "3"
        with self.assertRaisesRegex(StartupError, "SGLANG_SIMULATE_ACC_LEN"):
            parse()

    def test_sglangs_timeouts_give_way_to_flags(self):
        os.environ |= {"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "600", "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "7"}
        with self.assertNoLogs():
            args = parse("--disaggregation-mode decode --disaggregation-waiting-timeout 9")
        self.assertEqual((args.disaggregation_bootstrap_timeout, args.disaggregation_waiting_timeout), (600, 9))
        os.environ["SGLANG_DISAGGREGATION_WAITING_TIMEOUT"] = "soon"
        with self.assertRaisesRegex(StartupError, "SGLANG_DISAGGREGATION_WAITING_TIMEOUT"):
            parse()

    def test_keywords(self):
        args = from_keywords({"model": Path("m"), "tp_size": 1, "enable_metrics": False, "page_size": None})
        self.assertEqual(args, ServerArgs(model_path="m"))
        for keywords, name in (
            ({"modle_path": "m"}, "--modle-path"),
            ({"model_path": ""}, "--model-path"),
            ({"api_key": " "}, "--api-key has"),
            ({"admin_api_key": "read from a file\n"}, "--admin-api-key has"),
            ({"model_path": "m", "page_size": "8"}, "--page-size"),
            ({"model_path": "m", "disable_radix_cache": "no"}, "--disable-radix-cache"),
        ):
            with self.subTest(keywords), self.assertRaisesRegex(StartupError, name):
                from_keywords(keywords)

    def test_keys_are_never_shown(self):
        args = parse("--api-key sesame --admin-api-key sesame2")
        self.assertNotIn("sesame", repr(args) + json.dumps(args.public()))

    def test_the_docs_list_everything(self):
        flags = [setting.name for setting in fields(ServerArgs)]
        for page, names in (
            ("flags.md", {*map(flag_name, flags), *VARIABLES, "--config"}),
            ("from-sglang.md", {*map(flag_name, [*HINTS, *LACKING_FLAGS]), *LACKING_VARIABLES}),
        ):
            listed = set(re.findall(r"--[\w*-]+|SGLANG_\w+", (REPOSITORY / "docs" / page).read_text()))
            self.assertEqual({name for name in names if not any(fnmatch(name, each) for each in listed)}, set())


if __name__ == "__main__":
    unittest.main()
