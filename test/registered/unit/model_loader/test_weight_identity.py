"""Servers have the same identity if and only if they have the same weights, however they hold them or came by them."""

import contextlib
import mmap
import os
import random
import re
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.mapped_files import FileStamp
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader import checksum_cache, checksums, identity
from sgl_engram.model_loader.loader import ModelLoader
from sgl_engram.model_loader.updates import WeightUpdater
from sgl_engram.models.base import ModelOptions
from sgl_kernel_ext.ops import Ops
from testkit.fixtures import TINY_CHECKPOINT
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.tables import CONFIGS
from testkit.tiny_llama import write_llama
from testkit.tiny_longcat import write_longcat
from testkit.trainer import Trainer, read_tensors, retrained, write_checkpoint

register_cpu_ci(est_time=20, suite="base-a-test-cpu")
register_cuda_ci(est_time=20, stage="base-b", runner_config="1-gpu-small")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRUE = read_tensors(TINY_CHECKPOINT)
OTHER = retrained(TRUE)
TABLE = "layers.1.engram.embed"
DRAFTS, TEXT_ONLY = {"speculative_algorithm": "dspark"}, {"language_only": True}


class RanksInThreads:
    """Stands in for a `HostGroup`."""

    def __init__(self, count):
        self._barrier, self._sent = threading.Barrier(count, timeout=120), {}

    def all_gather(self, data):
        self._sent[threading.get_ident()] = data
        self._barrier.wait()
        gathered = [self._sent[thread] for thread in sorted(self._sent)]
        self._barrier.wait()
        return gathered


def load(model=TINY_CHECKPOINT, rank=0, host=None, **flags):
    args = ServerArgs(model_path=str(model), tokenizer_path=str(model), **flags)
    config, parallel = ModelConfig.load(args), Parallel(args.layout(rank), **{"host": host} if host else {})
    dummy, dtype = args.load_format == "dummy", getattr(torch, config.dtype(args, DEVICE.type))
    loader = ModelLoader(config, dummy, parallel.layout, DEVICE.type == "cuda")
    options = ModelOptions(1, 16, range(config.vocab_size), keep_routing=False, round_wo_a_input=True)
    loader.load(options, Ops(), DEVICE, dtype, parallel, tables=args.table_placement or "gpu")
    return WeightUpdater(args, config, loader, [], DEVICE, parallel)


def identities(tp_size, **flags):
    host = RanksInThreads(tp_size)
    with ThreadPoolExecutor(tp_size) as ranks:
        return set(
            ranks.map(lambda rank: load(rank=rank, host=host, tp_size=tp_size, **flags).identity, range(tp_size))
        )


def with_a_flipped_bit(tensor, draw):
    changed = tensor.clone()
    changed.view(-1).view(torch.uint8)[draw.randrange(tensor.numel()) * tensor.element_size()] ^= 1
    return changed


class TestWeightIdentity(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(mock.patch.object(checksums, "_BLOCK_ROWS", 500))  # so that shares cut across blocks
        cls.root, cls.true = Path(cls.enterClassContext(tempfile.TemporaryDirectory())), load().identity

    def setUp(self):
        self.cache = Path(tempfile.mkdtemp(dir=self.root))
        self.enterContext(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(self.cache)))
        self.enterContext(mock.patch.object(checksum_cache, "_is_in_memory", lambda _: False))  # /tmp may be a tmpfs

    def checkpoint(self, tensors):
        return write_checkpoint(tempfile.mkdtemp(dir=self.root), TINY_CHECKPOINT, tensors)

    def trainer(self, updater):
        return self.enterContext(contextlib.closing(Trainer(updater.join_group, updater.from_group)))

    def test_any_placement_and_any_optional_parts(self):
        prefill = {"disaggregation_mode": "prefill"}
        for placement, flags in [("shared", DRAFTS), ("per_rank", TEXT_ONLY), ("file", {}), ("file", prefill)]:
            with self.subTest(placement, **flags):
                self.assertEqual(load(engram_config=CONFIGS[placement], **flags).identity, self.true)

    def test_any_layout(self):
        self.assertEqual(identities(4, ep_size=2, attn_dp_size=2), {self.true})
        self.assertEqual(identities(2, engram_config=CONFIGS["file"], disaggregation_mode="decode"), {self.true})

    def test_other_families(self):
        write_llama(llama := Path(tempfile.mkdtemp(dir=self.root)), torch.float16, attention_bias=True)
        self.assertEqual(identities(4, model=llama), {load(llama).identity})  # where two ranks share a KV head
        write_longcat(longcat := Path(tempfile.mkdtemp(dir=self.root)))
        self.assertEqual(identities(2, model=longcat), {load(longcat, engram_config=CONFIGS["file"]).identity})

    def test_one_bit_of_any_kind_of_tensor(self):
        updater, draw = load(**TEXT_ONLY), random.Random(0)
        trainer, kinds = self.trainer(updater), {re.sub(r"\b\d+\b", "", name): name for name in TRUE}
        for name in kinds.values():
            stem = name.rpartition(".")[0]
            pair = {other: TRUE[other] for other in (f"{stem}.weight", f"{stem}.scale", name) if other in TRUE}
            trainer.send(pair | {name: with_a_flipped_bit(TRUE[name], draw)})
            self.assertNotEqual(updater.identity, self.true, name)
            trainer.send(pair)
            self.assertEqual(updater.identity, self.true, name)

    def test_one_row_of_a_table_that_stays_in_its_file(self):
        name = f"{TABLE}.weight"
        edited = self.checkpoint(TRUE | {name: with_a_flipped_bit(TRUE[name], random.Random(0))})
        updater = load(engram_config=CONFIGS["file"])
        self.assertEqual(updater.identity, self.true)
        updater.from_disk(str(edited))
        self.assertNotEqual(updater.identity, self.true)
        self.assertEqual(updater.identity, load(edited).identity)

    def test_a_pair_reads_a_served_file_only_until_its_checksums_are_remembered(self):
        folder, name = self.checkpoint(TRUE), f"{TABLE}.weight"
        file = folder / "model.safetensors"

        def start():
            with mock.patch.object(identity, "_read_checksums", wraps=identity._read_checksums) as read:
                return load(folder, engram_config=CONFIGS["file"], disaggregation_mode="decode").identity, read.called

        with mock.patch.object(checksum_cache, "_SETTLED_NS", 10**12):  # too young to be trusted
            self.assertEqual([start(), start()], [(self.true, True)] * 2)
        self.enterContext(mock.patch.object(checksum_cache, "_SETTLED_NS", 0))
        self.assertEqual([start(), start()], [(self.true, True), (self.true, False)])
        (entry,) = self.cache.glob("sgl-engram/checksums/*")
        entry.write_bytes(entry.read_bytes()[:-3])
        self.assertEqual(start(), (self.true, True))

        edited, before = self.checkpoint(TRUE | {name: with_a_flipped_bit(TRUE[name], random.Random(0))}), file.stat()
        file.write_bytes((edited / file.name).read_bytes())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
        self.assertEqual(start(), (load(edited).identity, True))

    def test_experts_that_stay_in_their_files(self):
        self.enterContext(mock.patch.object(checksum_cache, "_SETTLED_NS", 0))
        self.enterContext(mock.patch.object(checksum_cache, "_KEPT_ENTRIES", 1))
        name, config = "layers.3.ffn.experts.5.w2.weight", '{"placement": "disk", "gpu_experts": 12, "host_experts": 8}'
        edited = self.checkpoint(TRUE | {name: with_a_flipped_bit(TRUE[name], random.Random(0))})
        with mock.patch.object(identity, "_read_checksums", wraps=identity._read_checksums) as read:
            updater = InProcess(expert_config=config, disable_cuda_graph=True).runner.updater
            read.assert_not_called()  # nobody compares a lone server's
        self.assertEqual(updater.identity, self.true)
        updater.from_disk(str(edited))
        self.assertEqual(updater.identity, load(edited).identity)
        self.assertEqual(len(list(self.cache.glob("sgl-engram/checksums/*"))), 1)

    def test_rows_or_experts_that_change_places(self):
        first, second = (f"layers.3.ffn.experts.{expert}.w2.weight" for expert in (1, 2))
        head = TRUE["head.weight"]
        swaps = [{first: TRUE[second], second: TRUE[first]}, {"head.weight": head.flip(1)}]
        swaps += [{"head.weight": head.index_copy(0, torch.tensor([0, far]), head[[far, 0]])} for far in (1, 500)]
        updater = load()
        for swap in swaps:
            updater.from_disk(str(self.checkpoint(TRUE | swap)))
            self.assertNotEqual(updater.identity, self.true, list(swap))

    def test_an_update_from_disk_replaces_the_optional_tensors(self):
        no_draft = self.checkpoint({name: tensor for name, tensor in OTHER.items() if not name.startswith("mtp.")})
        updater = load()
        updater.from_disk(str(no_draft))
        self.assertEqual(updater.identity, load(no_draft).identity)
        updater.from_disk(str(TINY_CHECKPOINT))
        self.assertEqual(updater.identity, self.true)

    def test_a_trainer_reaches_the_identity_of_the_checkpoint(self):
        pieces = dict(TRUE)
        for name in (f"{TABLE}.weight", f"{TABLE}.scale", "embed.weight", "mtp.2.markov_head.embed.weight"):
            whole = pieces.pop(name)
            pieces |= {f"{name}[0:800]": whole[:800], f"{name}[700:{len(whole)}]": whole[700:]}
        pieces |= {name: pieces[name].float() for name in ("norm.weight", "vision.norm.weight")}
        for model, flags in [(self.checkpoint(OTHER), TEXT_ONLY), (TINY_CHECKPOINT, DRAFTS | {"load_format": "dummy"})]:
            updater = load(model, **flags)
            self.assertNotEqual(updater.identity, self.true)
            with contextlib.closing(Trainer(updater.join_group, updater.from_group)) as trainer:
                trainer.send(pieces)
            self.assertEqual(updater.identity, self.true)

    def test_random_weights_and_an_unpaired_servers_tables_are_not_read(self):
        with mock.patch.object(identity, "checksums", wraps=checksums.checksums) as summed:
            load(load_format="dummy")
            summed.assert_not_called()
            load(engram_config=CONFIGS["file"])
        names = {block.name for call in summed.call_args_list for block in call.args[0]}
        self.assertEqual(["head.weight" in names, f"{TABLE}.weight" in names], [True, False])


class TestChecksumCache(unittest.TestCase):
    def test_a_file_that_is_written_through_a_mapping_is_read_again(self):
        self.enterContext(mock.patch.dict(os.environ, XDG_CACHE_HOME=self.enterContext(tempfile.TemporaryDirectory())))
        self.enterContext(mock.patch.object(checksum_cache, "_SETTLED_NS", 0))

        def checksum(file):
            cache = checksum_cache.ChecksumCache(file, FileStamp.of(file.stat()), ())
            if not cache.known:
                cache.add(lambda: {"table": file.read_bytes()[0]})
            return cache.known["table"]

        for folder in (None, "/dev/shm"):
            with self.subTest(folder), tempfile.NamedTemporaryFile(dir=folder) as stream:
                stream.truncate(1)
                with mmap.mmap(stream.fileno(), 0) as mapping:
                    for value in (1, 2, 3):
                        time.sleep(0.03)  # a tick of the file system's clock
                        mapping[0] = value
                        self.assertEqual(checksum(Path(stream.name)), value)


class TestChecksums(unittest.TestCase):
    def test_the_arithmetic_of_a_gpu_equals_that_of_the_host(self):
        raw = torch.randint(256, (70, 4096), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        kinds = {"a.weight": raw, "a.scale": raw, "b.weight": raw.view(torch.bfloat16), "c": raw.view(torch.float32)[0]}

        def on(device):
            return checksums.checksums([Part.share(name, "matrix", t.to(device)) for name, t in kinds.items()])

        expected = on("cpu")
        with mock.patch.object(checksums, "_dot_on_cpu", checksums._dot):
            self.assertEqual(on(DEVICE), expected)
        with mock.patch.object(checksums, "_MIN_THREADED_BYTES", 0):
            self.assertEqual(on("cpu"), expected)


if __name__ == "__main__":
    unittest.main()
