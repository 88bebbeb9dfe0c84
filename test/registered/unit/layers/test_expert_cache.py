"""Whatever the cache has been through, a slot holds the checkpoint's bytes of the expert that it is said to hold."""

import contextlib
import errno
import os
import random
import shutil
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch

from sgl_engram.batch.forward_batch import DecodeInputs, padding_rows
from sgl_engram.configs import expert_placement
from sgl_engram.configs.errors import StartupError
from sgl_engram.layers.weights import PackedSpec
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.headers import read_headers
from sgl_engram.model_loader.updates import UpdateRefused
from testkit.cached_experts import cache_of, counts_of, from_disk, from_host
from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import DEVICE, shortened
from testkit.trainer import listed, read_tensors, retrained, trainer_of, write_checkpoint
from testkit.transformers_oracle import assert_follows

register_cpu_ci(est_time=35, suite="base-a-test-cpu")
register_cuda_ci(est_time=90, stage="base-b", runner_config="1-gpu-small")

LAYERS = EXPERTS = 12
TENSORS = read_tensors(TINY_CHECKPOINT)
GOLDEN = shortened(text_goldens()["len17"], 2)


def start(config, model=TINY_CHECKPOINT, **flags):
    flags = {"dtype": "float32", "disable_radix_cache": True, "disable_cuda_graph": True} | flags
    return InProcess(model, device=DEVICE, expert_config=config, **flags)


def reply(server):
    return server.generate(GOLDEN.input_ids, len(GOLDEN.greedy_ids), prompt_start=0)


def fetch(server, layer, experts):
    """Whether the layer then finds the right bytes of each, as a tensor, so that nothing waits for the device."""
    names = [[f"layers.{layer}.ffn.experts.0.w1"]]
    chosen = torch.tensor(experts, dtype=torch.int32).to(DEVICE, non_blocking=True)
    fetcher = cache_of(server).fetcher(mock.Mock(PackedSpec, stacks=names), range(EXPERTS))
    up, down, places, arrivals = fetcher(chosen[:, None])
    if arrivals:
        arrivals.copy_into(up, down, server.runner.ops.copy_experts)
    found = [tensor[places[chosen]].flatten(1) for tensor in (up.codes, up.scales, down.codes, down.scales)]
    parts = "w1.weight w3.weight w1.scale w3.scale w2.weight w2.scale".split()
    due = [TENSORS[f"layers.{layer}.ffn.experts.{e}.{part}"].view(torch.uint8) for e in experts for part in parts]
    return (
        torch.cat(found, 1).flatten() == torch.cat([each.flatten() for each in due]).to(DEVICE, non_blocking=True)
    ).all()


def long_prefill(server, lent_bytes=0):
    cache, right = cache_of(server), []
    with cache.lend(lent_bytes) as memory:
        memory.fill_(0xA5)
        cache.stage(0)
        for layer in range(LAYERS):
            if layer + 1 < LAYERS:
                cache.stage(layer + 1)
            right += [fetch(server, layer, range(first, first + 6)) for first in (0, 6)]
            cache.release(layer)
        return [*right, (memory == 0xA5).all()]


class TestContents(unittest.TestCase):
    def test_through_random_use(self):
        configs = [from_host(12), from_host(40), from_disk(12, 0), from_disk(30, 45), from_disk(50, 110)]
        for config in configs:
            with self.subTest(config), mock.patch.object(expert_placement, "_READ_AT_ONCE", 4):
                server, draw, right = start(config, dtype="bfloat16"), random.Random(config), []
                for _ in range(3):
                    for _ in range(60):
                        experts = draw.sample(range(EXPERTS), draw.choice([1, 3, 3, 3, 12]))
                        right.append(fetch(server, draw.randrange(LAYERS), experts))
                    right += long_prefill(server, draw.randint(0, cache_of(server).placement.lendable_bytes(1)))
                self.assertTrue(torch.stack(right).all())

    def test_other_layers_may_run_while_one_is_staged(self):
        server = start(from_disk(24, 30))
        cache_of(server).stage(5)
        right = [fetch(server, layer, range(EXPERTS)) for layer in (0, 1, 2)]
        before = counts_of(server)
        self.assertTrue(all(right) and fetch(server, 5, range(EXPERTS)))
        self.assertEqual(counts_of(server), before)


class TestWhatMoves(unittest.TestCase):
    def decode(self, server, steps=1):
        """The counts that so many steps add, which all use the same 20 experts that no start brings."""
        before = counts_of(server)
        self.assertTrue(all(fetch(server, layer, [9, 11]) for _ in range(steps) for layer in range(2, LAYERS)))
        return tuple(now - then for now, then in zip(counts_of(server), before, strict=True))

    def test_counts_say_where_each_miss_came_from(self):
        size = sum(tensor.nbytes for name, tensor in TENSORS.items() if name.startswith("layers.0.ffn.experts.0."))
        self.assertEqual(self.decode(start(from_host(24)), 3), (40, 20, 20 * size, 0))
        self.assertEqual(self.decode(start(from_disk(24, 0)), 3), (40, 20, 0, 20 * size))

    def test_a_long_prefill_copies_each_expert_once_and_spares_those_in_use(self):
        server = start(from_host(60))
        self.decode(server, 20)
        before = counts_of(server)
        self.assertTrue(all(long_prefill(server, cache_of(server).placement.lendable_bytes(4))))
        self.assertLessEqual(counts_of(server).misses - before.misses, LAYERS * EXPERTS - 20)
        self.assertEqual(self.decode(server)[1], 0)

    def test_a_long_prefill_keeps_the_experts_that_it_has_yet_to_reach(self):
        """Though they are worth nothing, after a start. Only the first two layers have to make room among them."""
        server = start(from_host(96))
        before, absent = counts_of(server), LAYERS * EXPERTS - 96
        self.assertTrue(all(long_prefill(server)))
        self.assertLessEqual(counts_of(server).misses - before.misses, absent + EXPERTS)

    def test_the_host_takes_in_what_is_evicted(self):
        server, draw = start(from_disk(40, 120)), random.Random(0)
        self.assertTrue(all(fetch(server, draw.randrange(LAYERS), draw.sample(range(EXPERTS), 2)) for _ in range(200)))
        counts = counts_of(server)
        self.assertEqual((counts.misses > 200, counts.disk_bytes), (True, 0))

    def test_padding_rows_fetch_nothing(self):
        server = start(from_host(12))
        runner, before = server.runner, counts_of(server)
        rows = padding_rows(runner.pools.padding_slot, 3, runner.pools.device)
        with torch.inference_mode():
            shape = mock.Mock(rows=[3] * len(runner.model.stages), prefilling=False)
            runner.forward_decodes(DecodeInputs(rows, torch.zeros_like(rows.slots)), 1, shape)
        self.assertEqual(counts_of(server), before)

    def test_the_start_reads_only_what_memory_keeps(self):
        with mock.patch.object(Checkpoint, "fill", autospec=True, side_effect=Checkpoint.fill) as fill:
            start(from_disk(20, 30))
        names = [part.name for call in fill.call_args_list for part in call.args[1]]
        self.assertEqual(sum(name.startswith("layers.") and ".experts." in name for name in names), 6 * 50)


class TestFiles(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())) / "model"

    def serve_a_copy(self):
        shutil.copytree(TINY_CHECKPOINT, self.folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
        return start(from_disk(12, 0), self.folder), read_headers(self.folder)["layers.5.ffn.experts.3.w2.weight"].file

    def test_a_changed_file_gives_no_token(self):
        for change in (lambda file: os.truncate(file, 100), lambda file: file.write_bytes(file.read_bytes()[::-1])):
            server, file = self.serve_a_copy()
            change(file)
            answer = server.submit(GOLDEN.input_ids, 2)
            self.assertRaisesRegex(StartupError, f"{file} was changed", server.drain)
            self.assertEqual(answer.tokens, [])

    def test_an_unreadable_file_is_named_and_gives_other_ranks_no_token(self):
        server, file = self.serve_a_copy()
        disk = cache_of(server).tiers.disk
        with file.with_name("empty").open("wb") as unreadable:
            disk._reader._files[[each.path for each in disk._files].index(file), 0] = unreadable.fileno()
            with mock.patch.object(server.runner.updater, "check_files"):
                self.assertEqual(server.generate(GOLDEN.input_ids, 2).tokens, [])
        self.assertRaisesRegex(StartupError, f"cannot read {file}.*{os.strerror(errno.EBADF)}", reply, server)

    def test_an_update_from_disk(self):
        write_checkpoint(self.folder, TINY_CHECKPOINT, retrained(TENSORS))
        identity = start(None).runner.updater.identity
        for config in (from_host(20), from_disk(20, 50)):
            with self.subTest(config):
                server = start(config, self.folder)
                self.assertNotEqual(reply(server).tokens, GOLDEN.greedy_ids)
                server.runner.updater.from_disk(str(TINY_CHECKPOINT))
                assert_follows(reply(server), GOLDEN)
                self.assertEqual(server.runner.updater.identity, identity)

    def test_a_trainer_is_refused_cached_experts_before_anything_changes(self):
        server, expert = start(from_host(20)), "layers.3.ffn.experts.7.w3"
        tensors = retrained({name: TENSORS[name] for name in ("norm.weight", f"{expert}.weight", f"{expert}.scale")})
        with (
            contextlib.closing(trainer_of(server)),
            self.assertRaisesRegex(UpdateRefused, f"{expert}.weight is a cached"),
        ):
            server.runner.updater.from_group(**listed(tensors))
        assert_follows(reply(server), GOLDEN)


if __name__ == "__main__":
    unittest.main()
