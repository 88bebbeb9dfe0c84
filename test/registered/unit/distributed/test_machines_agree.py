"""Machines that differ in model or settings refuse to serve together."""

import json
import shutil
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.table_placement import HOST_TABLE, fold_variables
from sgl_engram.distributed import consistency
from sgl_engram.distributed.groups import HostGroup, Parallel
from sgl_engram.model_executor import startup
from sgl_engram.model_loader.headers import read_headers
from sgl_engram.model_loader.loader import ModelLoader
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

FLAGS = {"device": "cpu", "tp_size": 2, "ep_size": 2, "nnodes": 2, "dist_init_addr": "127.0.0.1:1"}


class TestMachinesAgree(unittest.TestCase):
    def setUp(self):
        self.copy = Path(self.enterContext(tempfile.TemporaryDirectory())) / "model"
        shutil.copytree(TINY_CHECKPOINT, self.copy)

    def start_beside_the_copy(self):
        """As machine 0, up to the point of loading."""
        ours, theirs = (ServerArgs(model_path=str(folder), **FLAGS) for folder in (TINY_CHECKPOINT, self.copy))
        other = ModelLoader(ModelConfig.load(theirs), False, theirs.layout(1)).fingerprint()
        with (
            mock.patch.object(startup, "init_distributed", return_value=(Parallel(ours.layout(0)), 1)),
            mock.patch.object(HostGroup, "all_gather", side_effect=lambda own: [own, other]),
            mock.patch.object(ModelLoader, "load", side_effect=StartupError("went on to load")),
            self.assertRaises(StartupError) as raised,
        ):
            startup.start_runner(ours, ModelConfig.load(ours))
        return str(raised.exception)

    def test_a_copy_is_accepted(self):
        self.assertEqual(self.start_beside_the_copy(), "went on to load")

    def test_another_config(self):
        config = json.loads((self.copy / "config.json").read_text())
        config["text_config"]["rope_theta"] *= 2
        (self.copy / "config.json").write_text(json.dumps(config))
        self.assertIn("different models", self.start_beside_the_copy())

    def test_other_weights(self):
        for stored in read_headers(self.copy).values():
            with stored.file.open("r+b") as stream:
                stream.seek(stored.offset)
                stream.write(b"\1\2")
        self.assertIn("different models", self.start_beside_the_copy())


class TestSettingsAgree(unittest.TestCase):
    def compare(self, *values, name="engram_config"):
        host, said = mock.Mock(), []
        host.all_gather = lambda own: said.append(own) or said
        for value in values:
            consistency.check_settings(ServerArgs(**{name: value}, **FLAGS), host)

    def test_paths_may_differ(self):
        for name in ("model_path", "download_dir", "tokenizer_path", "chat_template", "allowed_local_media_path"):
            self.compare("here", "there", name=name)

    def test_downloads_must_be_of_one_commit(self):
        self.compare("abc", None, "abc", name="revision")
        with self.assertRaisesRegex(StartupError, "abc and def.*--revision"):
            self.compare("abc", "def", name="revision")

    def test_a_placement_may_be_spelt_in_any_way(self):
        self.compare(None, '{"placement": "gpu"}')
        self.compare('{"placement":"cpu"}', fold_variables(None, {HOST_TABLE: "1"}))
        with self.assertRaisesRegex(StartupError, "different --engram-config"):
            self.compare('{"placement": "cpu"}', '{"placement": "disk"}')


class TestPlatformsAgree(unittest.TestCase):
    def compare(self, change):
        """Rank 1 of three says of itself what `change` makes of the others' words."""
        host = mock.Mock(all_gather=lambda own: [own, json.dumps(json.loads(own) | change).encode(), own])
        consistency.check_platforms(torch.device("cpu"), {"linear": "hopper"}, host)

    def test_the_odd_rank_is_named(self):
        self.compare({})
        for name in ("their device", "torch", "sgl-engram", "the kernel for linear"):
            with self.assertRaisesRegex(StartupError, f"differ in {name}: rank 1 has other and rank 0 has"):
                self.compare({name: "other"})


if __name__ == "__main__":
    unittest.main()
