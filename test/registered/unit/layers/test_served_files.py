"""Under `placement: disk`, no token comes from a file that has changed, and the error names the file."""

import ctypes
import mmap
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.headers import read_headers
from sgl_kernel_ext.host import native, staging
from testkit.fixtures import TINY_CHECKPOINT
from testkit.in_process import InProcess
from testkit.processes import wait_until
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import DEVICE, serve
from testkit.tables import CONFIGS

register_cpu_ci(est_time=15, suite="base-a-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

TABLE, PROMPT = "layers.1.engram.embed.weight", list(range(5, 25))


def overwrite(stored):
    with stored.file.open("r+b") as stream:
        stream.seek(stored.offset)
        stream.write(bytes(stored.nbytes))


def overwrite_keeping_its_time(stored):
    before = stored.file.stat()
    overwrite(stored)
    os.utime(stored.file, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(stored):
    os.truncate(stored.file, 0)


class TestServedFiles(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.copy()

    def copy(self):
        self.folder = Path(tempfile.mkdtemp(dir=self.root)) / "model"
        shutil.copytree(TINY_CHECKPOINT, self.folder, copy_function=shutil.copyfile)
        self.table = read_headers(self.folder)[TABLE]

    def start(self):
        flags = {"disable_radix_cache": True, "max_running_requests": 1, "chunked_prefill_size": 32}
        return InProcess(self.folder, device=DEVICE, engram_config=CONFIGS["file"], **flags)

    def test_a_change_part_way_through_a_reply(self):
        for change in (overwrite, overwrite_keeping_its_time, truncate):
            self.copy()
            server = self.start()
            reply = server.submit(PROMPT, 20)
            while len(reply.tokens) < 2:
                server.step()
            sent = list(reply.tokens)
            change(self.table)
            with self.subTest(change.__name__), self.assertRaisesRegex(StartupError, f"{self.table.file} was changed"):
                server.drain()
            self.assertEqual(reply.tokens, sent)

    def test_a_write_through_a_mapping_that_was_open_and_written_before(self):
        if subprocess.check_output(["stat", "-f", "-c", "%T", self.root]).strip() == b"tmpfs":
            self.skipTest("a tmpfs never cleans its pages")
        with self.table.file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as mapping:
            mapping[self.table.offset] ^= 1
            served = Checkpoint(self.folder, False).map(TABLE).file
            time.sleep(0.02)  # a file system's clock moves in ticks
            served.check()
            mapping[self.table.offset] ^= 1
            self.assertRaisesRegex(StartupError, "was changed", served.check)

    def test_what_leaves_the_contents_alone_does_no_harm(self):
        server, file = self.start(), self.table.file
        expected = server.generate(PROMPT, 2)
        changes = [
            lambda: file.chmod(0o400),
            lambda: os.link(file, self.root / "link"),
            lambda: file.rename(self.root / "moved"),
            lambda: shutil.rmtree(self.root),
        ]
        for change in changes:
            change()
            self.assertEqual(server.generate(PROMPT, 2), expected)

    def test_after_an_update_only_the_new_files_count(self):
        server, old = self.start(), self.table
        expected = server.generate(PROMPT, 2)
        self.copy()
        server.runner.updater.from_disk(str(self.folder))
        truncate(old)
        self.assertEqual(server.generate(PROMPT, 2), expected)
        overwrite(self.table)
        self.assertRaisesRegex(StartupError, str(self.table.file), server.generate, PROMPT, 2)

    def test_a_file_on_another_machine(self):
        server = self.start()
        peers = mock.Mock(all_gather=lambda own: [own, b"theirs was changed"])
        with mock.patch.multiple(server.runner.updater, _layout=RankLayout(0, 2, nnodes=2), _peers=peers):
            self.assertRaisesRegex(StartupError, "theirs was changed", server.generate, PROMPT, 2)

    def test_a_change_while_loading(self):
        checkpoint = Checkpoint(self.folder, False)
        overwrite(self.table)
        part = Part.share(TABLE, "table codes", torch.empty(self.table.shape, dtype=torch.uint8))
        self.assertRaisesRegex(StartupError, "was changed", checkpoint.fill, [part])
        self.assertRaisesRegex(StartupError, "was changed", checkpoint.map, TABLE)

    def test_native_threads_survive_a_truncated_file(self):
        gather = staging.HostGather([[Checkpoint(self.folder, False).map(TABLE).array]], threads=3, pinned=False)
        gather.ids.random_(self.table.shape[0])
        for truncated in (False, True, True):
            if truncated:
                truncate(self.table)
            gather.function(ctypes.byref(gather.job(40000)))
            wait_until(lambda: not gather.missing.any())
            self.assertEqual(gather.failed, truncated)

    def test_any_other_bus_error_still_ends_the_process(self):
        library = self.root / "gather_rows.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-pthread", *native.SOURCES, "-o", library], check=True)
        program = "import ctypes, signal, sys; ctypes.CDLL(sys.argv[1]); signal.raise_signal(signal.SIGBUS)"
        ended = subprocess.run([sys.executable, "-c", program, library], cwd=self.root, check=False)
        self.assertEqual(ended.returncode, -signal.SIGBUS)

    def test_over_http(self):
        body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2}}
        with serve("--engram-config", CONFIGS["file"], model=self.folder) as server:
            server.post("/generate", body)
            truncate(self.table)
            response = server.request("POST", "/generate", body)
        self.assertEqual((response.status // 100, self.table.file.name.encode() in response.body), (5, True))


if __name__ == "__main__":
    unittest.main()
