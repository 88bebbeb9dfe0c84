"""Llama and LongCat take new weights too, and on a GPU their graphs do."""

import contextlib
import tempfile
import unittest
from pathlib import Path

import torch

from sgl_engram.model_loader.updates import UpdateRefused
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.tables import CONFIGS
from testkit.tiny_llama import prompt, write_llama
from testkit.tiny_longcat import write_longcat
from testkit.trainer import read_tensors, retrained, trainer_of, write_checkpoint

register_cpu_ci(est_time=4, suite="base-a-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")


def reply(server):
    return server.generate(prompt(40), 4)


class TestFamilyUpdates(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.true, self.other = self.root / "true", self.root / "other"
        self.true.mkdir()

    def check(self, by_trainer=True, stray=None, **flags):
        """From one checkpoint to the other by the disk, and back by a trainer that sends one tensor a call."""
        tensors = retrained(read_tensors(self.true))
        write_checkpoint(self.other, self.true, tensors)
        flags |= {"disable_radix_cache": True, "max_running_requests": 1, "chunked_prefill_size": 64}
        server = InProcess(self.other, **flags)
        before, fresh = reply(server), reply(InProcess(self.true, **flags))
        self.assertNotEqual(before.logprobs, fresh.logprobs)
        server.runner.updater.from_disk(str(self.true))
        self.assertEqual(reply(server), fresh)
        if by_trainer:
            with contextlib.closing(trainer_of(server)) as trainer:
                for name, tensor in (tensors | (stray or {})).items():
                    trainer.send({name: tensor})
            self.assertEqual(reply(server), before)
        return server

    def test_llama_with_tied_embeddings_and_biases(self):
        write_llama(self.true, torch.float16, tie_word_embeddings=True, attention_bias=True)
        self.check(stray={"lm_head.weight": torch.zeros(1536, 64)})

    def test_longcat(self):
        write_longcat(self.true)
        self.check()
        self.check(engram_config=CONFIGS["shared"])
        server = self.check(by_trainer=False, engram_config=CONFIGS["file"])
        wider = {name: tensor.float() for name, tensor in read_tensors(self.true).items()}
        with self.assertRaisesRegex(UpdateRefused, "must keep their dtype"):
            server.runner.updater.from_disk(str(write_checkpoint(self.root / "wider", self.true, wider)))


if __name__ == "__main__":
    unittest.main()
