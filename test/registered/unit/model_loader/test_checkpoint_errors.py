"""A checkpoint that does not match its config stops start-up, with the name of what is wrong."""

import json
import shutil
import tempfile
import unittest
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_loader.headers import INDEX_FILE, read_headers
from sgl_engram.model_loader.loader import ModelLoader
from testkit.fixtures import TINY_CHECKPOINT
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=8, suite="base-a-test-cpu")

NAME = "layers.3.ffn.experts.7.w2.scale"


class TestCheckpointErrors(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())) / "model"
        shutil.copytree(TINY_CHECKPOINT, self.folder)
        self.shard = self.folder / json.loads((self.folder / INDEX_FILE).read_text())["weight_map"][NAME]

    def check(self):
        ModelLoader(ModelConfig.load(ServerArgs(model_path=str(self.folder))), dummy=False, layout=RankLayout())

    def assert_refused(self, pattern):
        with self.assertRaisesRegex(StartupError, pattern):
            self.check()

    def edit_shard(self, change):
        tensors = {name: tensor.clone() for name, tensor in load_file(self.shard).items()}
        change(tensors)
        save_file(tensors, self.shard)

    def edit_config(self, **changes):
        config = json.loads((TINY_CHECKPOINT / "config.json").read_text())
        config["text_config"] |= changes
        (self.folder / "config.json").write_text(json.dumps(config))

    def test_missing(self):
        self.edit_shard(lambda tensors: tensors.pop(NAME))
        self.assert_refused(f"{NAME} is missing")

    def test_extra(self):
        self.edit_shard(lambda tensors: tensors.update({"layers.3.attn.bias": torch.zeros(2)}))
        self.assert_refused("layers.3.attn.bias is not part of the model")

    def test_misshapen(self):
        self.edit_shard(lambda tensors: tensors.update({NAME: tensors[NAME].view(4, 128)}))
        self.assert_refused(rf"{NAME} is F8_E8M0 \[4, 128\], not F8_E8M0 \[128, 4\]")

    def test_wrong_dtype(self):
        self.edit_shard(lambda tensors: tensors.update({NAME: tensors[NAME].float()}))
        self.assert_refused(f"{NAME} is F32")

    def test_truncated(self):
        stored = read_headers(self.folder)[NAME]
        self.shard.write_bytes(self.shard.read_bytes()[: stored.offset + 1])
        self.assert_refused(f"{self.shard.name} is truncated")

    def test_missing_shard(self):
        self.shard.unlink()
        self.assert_refused(f"{self.shard.name} is missing, and with it tensor layers.3")

    def test_a_pointer_file_in_place_of_a_shard(self):
        self.shard.write_text("version https://git-lfs.github.com/spec/v1\n")
        self.assert_refused(f"{self.shard.name} .* is not a safetensors file")

    def test_configs_that_cannot_be_served(self):
        cases = [
            ({"hidden_size": 100}, "hidden_size"),
            ({"head_dim": None}, "head_dim"),
            ({"scoring_func": "sigmoid"}, "scoring_func"),
            ({"norm_topk_prob": False}, "norm_topk_prob"),
            ({"kv_source_layer_ids": [2, 4]}, "layer 6 has no source"),
            ({"candidate_topk_blocks": 2}, "too few candidates"),
            ({"num_hidden_layers": 11}, "layers.11.*not part of the model"),
        ]
        for changes, pattern in cases:
            with self.subTest(changes):
                self.edit_config(**changes)
                self.assert_refused(pattern)

    def test_files_as_editors_save_them(self):
        for name, encoding in [("config.json", "utf-8-sig"), (INDEX_FILE, "utf-16")]:
            (self.folder / name).write_text((self.folder / name).read_text(), encoding=encoding, newline="\r\n")
        replies = [InProcess(folder, device="cpu").generate([5, 6, 7], 2) for folder in (self.folder, TINY_CHECKPOINT)]
        self.assertEqual(*replies)

    def test_dummy_weights_need_only_a_config(self):
        for file in self.folder.iterdir():
            if file.name != "config.json":
                file.unlink()
        self.assert_refused("no tokenizer.json")
        reply = InProcess(self.folder, device="cpu", load_format="dummy").generate([5, 1535, 7], 4)
        self.assertEqual((reply.finish.reason, len(set(reply.logprobs))), ("length", 4))


if __name__ == "__main__":
    unittest.main()
