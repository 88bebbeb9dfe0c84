"""Graphs that were captured on one set of weights serve the next, bit for bit as a fresh server does."""

import contextlib
import datetime
import multiprocessing
import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch

from sgl_engram.entrypoints.rank_processes import NCCL_DEFAULTS
from sgl_engram.model_loader.updates import UpdateRefused
from testkit.drafts import DRAFTS
from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cuda_ci
from testkit.tables import CONFIGS
from testkit.trainer import GROUP, Trainer, checksums, listed, read_tensors, retrained, write_checkpoint

register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

PROMPT = text_goldens("released")["len300"].input_ids
FLAGS = {"disable_radix_cache": True, "max_running_requests": 1, "chunked_prefill_size": 64}
# Sizes for each of NCCL's protocols. It waits for the rest of the second, and fills up the others with stale bytes.
SHORT = [("layers.0.hc_attn_scale", 12, 11), ("layers.0.hc_attn_scale", 12, 6), ("norm.weight", 256, 255)]
SHORT += [("mtp.large", 6 << 20, sent) for sent in ((6 << 20) - 1, (6 << 20) - 4096, 3 << 20)]


def reply(server):
    assert server.runner.graph_pool is not None
    return server.generate(PROMPT, 16)


def nccl_trainer(server, mistakes):
    """Lists no checksums, makes each mistake, sends the true weights, and then nothing.

    `server` is a pipe to whatever plays the routes.
    """

    def call(method):
        return lambda **fields: server.send((method, fields))

    tensors = read_tensors(TINY_CHECKPOINT)
    torch.zeros(1, device="cuda")  # starting CUDA on a crowded GPU is slow, and must not count against the timeout
    with contextlib.closing(Trainer(call("join_group"), call("from_group"), backend="nccl")):
        call("from_group")(**listed(tensors))  # a broadcast would wait for ever for a server that has left
        server.recv()
    for name, listed_bytes, sent_bytes in mistakes:
        with contextlib.closing(Trainer(call("join_group"), call("from_group"), backend="nccl")) as trainer:
            whole = tensors.get(name, torch.ones(listed_bytes, dtype=torch.uint8))
            sent = {name: whole.flatten().view(torch.uint8)[:sent_bytes]}
            trainer.send(sent, announced={name: whole}, checksums=checksums(sent))
            server.recv()
    trainer = Trainer(call("join_group"), call("from_group"), backend="nccl")
    trainer.send(tensors, checksums=checksums(tensors))
    server.recv()


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestUpdatesInGraphs(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def other(self):
        return write_checkpoint(self.folder, TINY_CHECKPOINT, retrained(read_tensors(TINY_CHECKPOINT)))

    def test_from_disk_with_every_placement_and_speculation(self):
        other, fresh = self.other(), reply(InProcess(**FLAGS, **DRAFTS))
        for placement, config in CONFIGS.items():
            with self.subTest(placement):
                server = InProcess(other, engram_config=config, **FLAGS, **DRAFTS)
                self.assertNotEqual(reply(server).tokens, fresh.tokens)
                server.runner.updater.from_disk(str(TINY_CHECKPOINT))
                self.assertEqual(reply(server), fresh)

    def test_scales_that_need_another_kernel_with_a_request_part_way(self):
        tensors, name = read_tensors(TINY_CHECKPOINT), "layers.2.attn.wkv.scale"
        tensors[name] = tensors[name].clone()
        tensors[name].view(torch.uint8)[0, 0] -= 30
        uneven, server = write_checkpoint(self.folder, TINY_CHECKPOINT, tensors), InProcess(**FLAGS, **DRAFTS)
        before, part_way = reply(server), server.submit(PROMPT, 16)
        while not part_way.tokens[1:]:
            server.step()
        server.scheduler.collect()
        server.runner.updater.from_disk(str(uneven))
        server.runner.updater.from_disk(str(TINY_CHECKPOINT))
        server.drain()
        self.assertEqual(part_way.tokens, before.tokens)
        server.runner.updater.from_disk(str(uneven))
        self.assertEqual(reply(server), reply(InProcess(uneven, **FLAGS, **DRAFTS)))

    def test_from_a_trainer_through_nccl(self):
        """NCCL lets two processes share a GPU only if it takes them for different machines."""
        fresh, server = reply(InProcess(**FLAGS)), InProcess(self.other(), weight_update_timeout=15, **FLAGS)
        spawning, updater = multiprocessing.get_context("spawn"), server.runner.updater
        ours, theirs = spawning.Pipe()
        self.enterContext(mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", **NCCL_DEFAULTS))
        with mock.patch.dict(os.environ, NCCL_HOSTID="trainer"):
            trainer = spawning.Process(target=nccl_trainer, args=(theirs, SHORT), daemon=True)
            trainer.start()
        self.addCleanup(trainer.kill)
        theirs.close()

        def play_route():
            method, fields = ours.recv()
            getattr(updater, method)(**fields)

        before = reply(server)
        with self.assertLogs("sgl_engram.model_loader.updates", "WARNING") as logs:
            play_route()
        self.assertIn("--allow-unchecked-weight-updates", logs.output[0])
        self.assertRaisesRegex(UpdateRefused, "needs `checksums`, since NCCL", play_route)
        self.assertTrue(updater._groups[GROUP].closed)
        ours.send("refused")
        for case in SHORT:
            play_route()
            updater._groups[GROUP]._timeout = datetime.timedelta(seconds=5)
            with self.subTest(case):
                self.assertRaisesRegex(UpdateRefused, "has the checksum|no answer", play_route)
            ours.send("refused")
        self.assertEqual(reply(server), before)
        play_route()
        play_route()
        self.assertEqual(reply(server), fresh)

        trainer.kill()
        with self.assertRaisesRegex(UpdateRefused, "Contact with the trainer failed"):
            updater.from_group(**listed({"norm.weight": torch.zeros(128)}), checksums=[512])
        self.assertEqual(reply(server), fresh)


if __name__ == "__main__":
    unittest.main()
