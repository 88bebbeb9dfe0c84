"""`--model-path` as a name on the hub, with a stand-in for the download."""

import json
import shutil
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars, filter_repo_objects

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor.plan_command import plan_for
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

COMMIT = "0123456789abcdef" * 2 + "01234567"


class TestHubNames(unittest.TestCase):
    def setUp(self):
        self.download = self.enterContext(mock.patch("huggingface_hub.snapshot_download", return_value=TINY_CHECKPOINT))

    def load(self, name="owner/model", **flags):
        return ModelConfig.load(ServerArgs(model_path=name, **flags))

    @property
    def fetched_weights(self):
        return any("*.safetensors" in call.kwargs["allow_patterns"] for call in self.download.call_args_list)

    def test_a_name_is_downloaded(self):
        self.assertEqual((self.load().path, self.fetched_weights), (TINY_CHECKPOINT, True))

    def test_progress_bars_need_a_terminal(self):
        self.enterContext(mock.patch.dict("os.environ", clear=True))
        self.enterContext(
            mock.patch.object(sys.modules["huggingface_hub.utils.tqdm"], "HF_HUB_DISABLE_PROGRESS_BARS", None)
        )
        for terminal in (True, False):
            enable_progress_bars()
            with mock.patch("sys.stderr", isatty=lambda terminal=terminal: terminal):
                self.load()
            self.assertEqual(are_progress_bars_disabled(), not terminal)

    def test_weights_are_not_fetched_in_vain(self):
        self.load(load_format="dummy")
        with self.assertRaisesRegex(StartupError, "cannot be divided"):
            self.load(tp_size=3)
        self.assertFalse(self.fetched_weights)

    def test_only_files_that_are_read_are_fetched(self):
        wanted = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors"]
        others = ["onnx/model.onnx", "onnx/config.json", "pytorch_model.bin", "consolidated.safetensors"]
        self.load()
        patterns = {key: value for key, value in self.download.call_args.kwargs.items() if key.endswith("patterns")}
        self.assertEqual(list(filter_repo_objects(wanted + others, **patterns)), wanted)

    def snapshot(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory())) / COMMIT
        self.download.return_value = shutil.copytree(TINY_CHECKPOINT, folder, ignore=shutil.ignore_patterns("*tensors"))
        return folder

    def test_a_revision_is_resolved_once(self):
        folder = self.snapshot()
        args = ServerArgs(model_path="owner/model", tokenizer_path="owner/model", revision="v2", download_dir="~/hub")
        config = ModelConfig.load(args)
        on_a_rank = ModelConfig.load(config.pin(args))
        asked = [(call.kwargs["revision"], call.kwargs["cache_dir"]) for call in self.download.call_args_list]
        self.assertEqual(asked, [("v2", Path.home() / "hub"), (COMMIT, Path.home() / "hub")])
        self.assertEqual((on_a_rank, on_a_rank.path), (config, folder))

    def test_a_folder_has_no_revision(self):
        with self.assertRaisesRegex(StartupError, "--revision v2 needs a name on the hub"):
            self.load(str(TINY_CHECKPOINT), revision="v2")

    def test_other_number_formats_are_refused_from_the_config(self):
        folder, config = self.snapshot(), json.loads((TINY_CHECKPOINT / "config.json").read_text())
        published = config.pop("quantization_config")
        cases = {
            "NVFP4": {"quantization_config": published | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}},
            "modelopt": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
            "exl3": {"text_config": config["text_config"] | {"quantization_config": {"quant_method": "exl3"}}},
            r"\[128, 128\]": {"quantization_config": published | {"weight_block_size": [128, 128]}},
            "must be an object": {"quantization_config": "fp8"},
        }
        for pattern, fields in cases.items():
            (folder / "config.json").write_text(json.dumps(config | fields))
            self.assertRaisesRegex(StartupError, pattern, self.load)
            self.assertRaisesRegex(StartupError, pattern, plan_for, ServerArgs(model_path="owner/model"), 2**36)
        self.assertFalse(self.fetched_weights)
        for accepted in ({}, {"quantization_config": published | {"quant_method": "FP8", "ignored_layers": []}}):
            (folder / "config.json").write_text(json.dumps(config | accepted))
            self.load()
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
        self.assertRaisesRegex(StartupError, "hf_quant_config.json.*NVFP4", self.load)

    def test_failures_name_the_model(self):
        with self.assertRaisesRegex(StartupError, "/no/such/folder is neither a folder nor a hub name"):
            self.load("/no/such/folder")
        self.download.side_effect = OSError("offline")
        with self.assertRaisesRegex(StartupError, "owner/model is not a folder.*offline"):
            self.load()


if __name__ == "__main__":
    unittest.main()
