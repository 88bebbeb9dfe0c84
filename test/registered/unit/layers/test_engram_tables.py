"""Every placement gives the stored values, on the CPU and on a GPU, and with whatever the machine lacks."""

import ctypes
import errno
import itertools
import os
import tempfile
import time
import types
import unittest
from pathlib import Path
from unittest import mock

import testkit.kernels  # noqa: F401

import numpy as np
import torch
from safetensors.torch import save_file

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.engram.tables import pages, placement
from sgl_engram.layers.engram.tables.storage import PlainRows, StoredTable
from sgl_engram.layers.weights import Weights
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.random_weights import RandomWeights
from sgl_kernel_ext.graphs import Buckets, capturing
from sgl_kernel_ext.host import driver, native, staging
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.streams import SideStreams, Streams
from sgl_kernel_ext.table import PORTABLE
from testkit.processes import wait_until
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.tables import CONFIGS, write_sparse

register_cpu_ci(est_time=6, suite="base-a-test-cpu")
register_cuda_ci(est_time=30, stage="base-b", runner_config="1-gpu-small")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
WIDTH, COLUMNS = 256, 24
PR_SET_THP_DISABLE = 41
TASKS = Path("/proc/self/task")


def gathered(gather, count):
    gather.function(ctypes.byref(gather.job(count)))
    wait_until(lambda: not gather.missing.any())
    return gather.out[:count]


class Tables(unittest.TestCase):
    ROWS, FILLED = 5003, range(5003)

    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        draw, file = np.random.default_rng(0), cls.folder / "model.safetensors"
        cls.codes = draw.integers(0x7F, size=(len(cls.FILLED), WIDTH), dtype=np.uint8)
        cls.scales = draw.integers(120, 130, size=(len(cls.FILLED), WIDTH // 32), dtype=np.uint8)
        shapes = {"t.weight": ("F8_E4M3", [cls.ROWS, WIDTH]), "t.scale": ("F8_E8M0", [cls.ROWS, WIDTH // 32])}
        offsets = write_sparse(file, shapes)
        with file.open("r+b") as stream:
            for offset, rows in zip(offsets.values(), (cls.codes, cls.scales), strict=True):
                os.pwrite(stream.fileno(), rows.tobytes(), offset + cls.FILLED.start * rows.shape[1])
        codes = torch.from_numpy(cls.codes).view(torch.float8_e4m3fn).float()
        cls.values = (codes * torch.from_numpy(2.0 ** (cls.scales.repeat(32, 1) - 127.0))).bfloat16().to(DEVICE)

    def load(self, where, layout=None, source=None, ops=None):
        files, ops = Checkpoint(self.folder, ON_GPU), ops or Ops(PORTABLE if ON_GPU else {})
        weights = Weights(source or files, ops, DEVICE, torch.bfloat16, Parallel(layout or RankLayout()), where, files)
        return placement.load_table(weights, "t", self.ROWS, WIDTH)

    def draw(self, rows):
        """Strided, as the hasher's are."""
        return torch.randint(self.FILLED.start, self.FILLED.stop, (rows, 2, COLUMNS), device=DEVICE)[:, 1]

    def read(self, table, ids, streams=None):
        return table.fetch(ids, types.SimpleNamespace(streams=streams or Streams(), common_rows=len(ids)))()

    def assert_values(self, values, ids):
        self.assertTrue(torch.equal(values, self.values[ids - self.FILLED.start].flatten(1)))

    def check(self, table):
        for rows in (1, 200, 12000 if ON_GPU else 3):  # the last needs a staging buffer twice
            ids = self.draw(rows)
            self.assert_values(self.read(table, ids), ids)


class TestPlacements(Tables):
    def test_values_and_logs(self):
        for where in CONFIGS:
            with self.subTest(where), self.assertLogs(placement.logger) as logs:
                self.check(self.load(where))
                self.assertRegex(logs.output[-1], rf"Engram table t: 1\.26 MiB, placement {where}:")
                self.assertEqual("huge pages" in logs.output[-1], where != "gpu")

    def test_the_reference_gather_reads_every_placement(self):
        for where in CONFIGS:
            with self.subTest(where):
                self.check(self.load(where, ops=Ops()))

    def test_per_rank_drops_the_page_cache_before_it_touches_its_pages(self):
        calls = mock.Mock(**{"claim.return_value": 1.0})
        with (
            mock.patch.object(Checkpoint, "drop_cache", calls.drop),
            mock.patch.object(pages.Pages, "claim_huge_pages", calls.claim),
        ):
            self.check(self.load("per_rank"))
        self.assertEqual(calls.mock_calls, [mock.call.drop(), mock.call.claim()])

    def test_random_tables_are_the_same_everywhere(self):
        ids, source = self.draw(50), RandomWeights(DEVICE)
        whole = self.read(self.load("gpu", source=source), ids)
        self.assertGreater(len(whole.unique()), 100)
        self.assertTrue(torch.equal(self.read(self.load("shared", source=source), ids), whole))
        shards = [self.load("per_rank", RankLayout(rank, 3), source) for rank in range(3)]
        self.assertTrue(torch.equal(sum(self.read(shard, ids) for shard in shards), whole))

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_graphs_replayed_back_to_back(self):
        for where in CONFIGS:
            table, ids = self.load(where), self.draw(3000)  # which are staged in five parts
            with capturing():
                work = lambda size: self.read(table, ids[:size], SideStreams())  # noqa: B023, E731
                graphs = Buckets(work, [1, 64, 200, 3000], torch.cuda.graph_pool_handle())
            sizes = [1, 200, 3000, 64] * 20
            seen = [(ids.copy_(self.draw(3000))[:size].clone(), graphs(size).clone()) for size in sizes]
            with self.subTest(where):
                for asked, values in seen:
                    self.assert_values(values, asked)

    def test_native_threads_gather_from_a_cold_file_and_a_warm_one(self):
        files = Checkpoint(self.folder, False)
        with (self.folder / "model.safetensors").open("rb") as stream:
            os.fsync(stream.fileno())
        files.drop_cache()
        gather = staging.HostGather(
            [[files.map("t.weight").array, files.map("t.scale").array]], threads=4, pinned=False
        )
        for count in (700, 0, 1, 65, 20001, len(gather.ids)):
            ids = gather.ids.random_(self.ROWS)[:count].numpy()
            gather.out.zero_()
            np.testing.assert_array_equal(gathered(gather, count), np.hstack([self.codes[ids], self.scales[ids]]))
            self.assertFalse(gather.out[count:].any())

    def test_each_part_is_whole_as_soon_as_it_is_reported(self):
        gather, draw = staging.HostGather([[self.scales]], threads=6, pinned=False), np.random.default_rng(0)
        ids, out, missing, size = gather.ids.numpy(), gather.out.numpy(), gather.missing.numpy(), gather.part_rows
        for count in [size - 1, size, size + 1, *draw.integers(1, 5 * size, 200).tolist()]:
            ids[:count] = draw.integers(self.ROWS, size=count)
            expected = self.scales[ids[:count]]
            gather.function(ctypes.byref(gather.job(count)))
            for index, start in enumerate(range(0, count, size)):
                while index and missing[index]:
                    os.sched_yield()
                part = slice(start, min(start + size, count))
                self.assertTrue(np.array_equal(out[part], expected[part]), (count, index))

    def test_a_call_waits_for_a_helper_that_is_still_copying(self):
        gather = staging.HostGather([[np.ones((1, 1 << 14), np.uint8)]], threads=1, pinned=False)  # long to copy
        missing = gather.missing.numpy()
        for _ in range(20):
            gather.function(ctypes.byref(gather.job(len(gather.ids))))
            self.assertEqual(missing[0], 0)

    def test_a_gather_has_one_to_twelve_threads_which_end_with_it(self):
        for threads, started in [(0, 1), (3, 3), (200, 12)]:
            before = set(TASKS.iterdir())
            gather = staging.HostGather([[self.codes]], threads, pinned=False)
            own = set(TASKS.iterdir()) - before
            self.assertEqual(len(own), started)
            del gather
            wait_until(lambda own=own: own.isdisjoint(TASKS.iterdir()))

    def test_a_watching_thread_answers_its_flag_while_spinning_and_after_a_nap(self):
        gather = staging.HostGather([[self.codes, self.scales]], threads=2, pinned=False)
        flag = torch.zeros(1, dtype=torch.int32)
        self.addCleanup(gather.poll(flag))
        for pause, count in [(0, 24), (0, 5000), (0.1, 1)]:
            time.sleep(pause)
            ids = gather.ids.random_(self.ROWS)[:count].numpy()
            flag.fill_(count)
            wait_until(lambda: not flag)
            np.testing.assert_array_equal(gather.out[:count], np.hstack([self.codes[ids], self.scales[ids]]))


class TestInterleavedMembers(unittest.TestCase):
    """Plain tables of different lengths, each in a file of its own, as one."""

    MEMBERS = types.MappingProxyType({"a": 41, "b": 43, "c": 45})

    def write(self, dtypes):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        members = [torch.randn(rows, 6).to(dtype) for rows, dtype in zip(self.MEMBERS.values(), dtypes, strict=True)]
        for name, values in zip(self.MEMBERS, members, strict=True):
            save_file({f"{name}.weight": values}, folder / f"{name}.safetensors")
        self.ids = torch.stack([torch.arange(45) % len(values) for values in members], 1)
        self.expected = torch.cat([values[ids] for values, ids in zip(members, self.ids.T, strict=True)], 1).bfloat16()
        return Checkpoint(folder, ON_GPU)

    def load(self, files, where, layout=None):
        self.weights = Weights(files, Ops(), DEVICE, torch.bfloat16, Parallel(layout or RankLayout()), where, files)
        form = PlainRows(6, torch.bfloat16, torch.bfloat16)
        return placement.place(StoredTable("The table", self.MEMBERS, form), self.weights)

    def read(self, table):
        table_rows = (self.ids * 3 + torch.arange(3)).to(DEVICE)
        return table.fetch(table_rows, types.SimpleNamespace(streams=Streams(), common_rows=45))().cpu()

    def test_every_placement_and_stored_dtype(self):
        for dtype, where in itertools.product([torch.bfloat16, torch.float32], CONFIGS):
            with self.subTest(where, dtype=dtype):
                self.assertTrue(self.read(self.load(self.write([dtype] * 3), where)).equal(self.expected))

    def test_shards_of_which_the_last_lie_past_the_shorter_members(self):
        files = self.write([torch.bfloat16] * 3)
        for where in ("gpu", "per_rank"):
            shards = [self.load(files, where, RankLayout(rank, 15)) for rank in range(15)]
            self.assertTrue(sum(map(self.read, shards)).equal(self.expected), where)

    def test_files_must_agree_on_a_dtype(self):
        with self.assertRaisesRegex(StartupError, "differ in dtype"):
            self.load(self.write([torch.bfloat16, torch.float32, torch.bfloat16]), "file")

    def test_a_table_follows_new_files(self):
        table, files = self.load(self.write([torch.bfloat16] * 3), "file"), self.write([torch.bfloat16] * 3)
        [(names, repoint, _)] = self.weights.loaded.mapped
        repoint(*map(files.map, names))
        self.assertTrue(self.read(table).equal(self.expected))

    def test_native_threads_gather_from_every_member_of_the_newest_files(self):
        old, new = (
            [[files.map(f"{name}.weight").array] for name in self.MEMBERS]
            for files in [self.write([torch.bfloat16] * 3), self.write([torch.bfloat16] * 3)]
        )
        gather = staging.HostGather(old, threads=1, pinned=False)
        gather.ids[:135], job = (self.ids * 3 + torch.arange(3)).flatten(), gather.job(135)
        gather.repoint(new)
        gather.function(ctypes.byref(job))
        self.assertTrue(gather.out[:135].view(torch.bfloat16).view(45, -1).equal(self.expected))


class TestFarRows(Tables):
    """The published table's last rows, which begin 98 GB into its file."""

    ROWS = 384_006_168
    FILLED = range(ROWS - 3000, ROWS)

    def test_the_file_is_read_there(self):
        self.check(self.load("file"))

    def test_the_last_shard_is_loaded_from_there(self):
        for where in ("gpu", "per_rank"):
            with self.subTest(where):
                self.check(self.load(where, RankLayout(9999, 10000)))

    def test_native_threads_gather_there(self):
        files = Checkpoint(self.folder, False)
        gather = staging.HostGather(
            [[files.map("t.weight").array, files.map("t.scale").array]], threads=1, pinned=False
        )
        gather.ids[:3000] = torch.tensor(self.FILLED)
        np.testing.assert_array_equal(gathered(gather, 3000), np.hstack([self.codes, self.scales]))


class TestWhatAMachineMayLack(Tables):
    def check_fallback(self, where, pattern):
        with self.assertLogs("sgl_engram", "WARNING") as logs:
            self.check(self.load(where))
        self.assertRegex("\n".join(logs.output), pattern)

    def without_compiler(self):
        native.extension.cache_clear()
        return mock.patch.dict(os.environ, CC=str(self.folder / "no-compiler"))

    def without_pinning(self):
        """The driver itself refuses, since no such flag exists."""
        return mock.patch.object(driver, "_MAP_TO_DEVICE", 1 << 20)

    def test_huge_pages(self):
        prctl, zeros = ctypes.CDLL(None).prctl, [ctypes.c_ulong(0)] * 3
        self.assertEqual(prctl(PR_SET_THP_DISABLE, ctypes.c_ulong(1), *zeros), 0)
        self.addCleanup(prctl, PR_SET_THP_DISABLE, ctypes.c_ulong(0), *zeros)
        for where, drops in [("shared", 1), ("per_rank", 2)]:
            with self.subTest(where), mock.patch.object(Checkpoint, "drop_cache") as drop_cache:
                self.check_fallback(where, "no huge pages")
                self.assertEqual(drop_cache.call_count, drops)

    def test_shared_memory(self):
        with mock.patch("os.memfd_create", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
            self.check_fallback("shared", "(?s)Function not implemented.*falls back to the per_rank layout")

    def test_address_space(self):
        refusal = mock.patch.object(pages.mmap, "mmap", side_effect=OSError(errno.ENOMEM, "Cannot allocate memory"))
        with refusal, self.assertRaisesRegex(StartupError, "needs 1.26 MiB of host memory.*disk"):
            self.load("per_rank")

    def test_a_compiler(self):
        with self.without_compiler():
            if not ON_GPU:
                return self.check(self.load("file"))
            self.check_fallback("shared", "set CC to a C compiler.*the GPU reads all its rows")
            with self.assertRaisesRegex(StartupError, "cannot be read from its file.*set CC"):
                self.load("file")
        return None

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_streams_that_wait_on_memory(self):
        queued = self.enterContext(mock.patch.object(staging, "queue_host_function"))
        with mock.patch.object(staging, "queue_wait_for_zero", side_effect=driver.HostAccessError("not supported")):
            self.check_fallback("shared", "not supported.*the GPU reads all its rows")
        queued.assert_not_called()

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_page_locking(self):
        with self.without_pinning():
            self.check_fallback("shared", "cannot be pinned.*CUDA_ERROR.*host threads stage all its rows")
            with self.without_compiler(), self.assertRaisesRegex(StartupError, "cannot be pinned.*cannot be staged"):
                self.load("per_rank")


if __name__ == "__main__":
    unittest.main()
