"""Two ranks, each a process, hold a table once between them, even if they cannot see each other's processes."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import testkit
from sgl_engram.model_loader.checkpoint import LOADING_BYTES
from testkit.registry import register_cpu_ci
from testkit.tables import CONFIGS, write_sparse

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

TABLE_BYTES = 2**30
ROWS = TABLE_BYTES // 264 + 1  # just over a power of two, to which an allocator might round
ENDS = {0: (0x38, 128), ROWS - 1: (0x38, 129)}  # row -> its first code, 1.0, and scale: one in each rank's share
SLACK = 64 << 20


def own_pid_namespace():
    """A prefix for commands, or none if this machine permits no such thing."""
    for user in ([], ["--user", "--map-root-user"]) if shutil.which("unshare") else ():
        prefix = ["unshare", *user, "--pid", "--mount-proc", "--kill-child"]
        if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
            return prefix
    return []


class TestTwoRanks(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        file = folder / "model.safetensors"
        offsets = write_sparse(file, {"t.weight": ("F8_E4M3", [ROWS, 256]), "t.scale": ("F8_E8M0", [ROWS, 8])})
        with file.open("r+b") as stream:
            for row, (code, scale) in ENDS.items():
                os.pwrite(stream.fileno(), bytes([code]), offsets["t.weight"] + row * 256)
                os.pwrite(stream.fileno(), bytes([scale]), offsets["t.scale"] + row * 8)

        cls.prefix = own_pid_namespace()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port, descriptor = listener.getsockname()[1], listener.fileno()
            ranks = [cls.start(folder, 0, port, descriptor), cls.start(folder, 1, port)]
        cls.reports = [json.loads(rank.communicate(timeout=600)[0].splitlines()[-1]) for rank in ranks]

    @classmethod
    def start(cls, folder, rank, port, *listener):
        command = [*cls.prefix, sys.executable, "-m", "testkit.table_rank", folder, ROWS, rank, port, *listener]
        kit = Path(testkit.__file__).parents[1]
        env = os.environ | {"GLIBC_TUNABLES": ""}  # a heap that kept one placement's pages would hide the next one's
        process = subprocess.Popen(list(map(str, command)), cwd=kit, env=env, stdout=subprocess.PIPE, pass_fds=listener)
        cls.enterClassContext(process)
        cls.addClassCleanup(process.kill)
        return process

    def test_each_rank_reads_both_shares(self):
        for report in self.reports:
            self.assertEqual([report[placement]["ends"] for placement in CONFIGS], [[2.0, 4.0]] * len(CONFIGS))

    def test_the_host_peaks_at_one_copy_and_the_buffers(self):
        peaks = {placement: sum(report[placement]["peak"] for report in self.reports) for placement in CONFIGS}
        self.assertLess(peaks.pop("file"), SLACK)
        for placement, peak in peaks.items():
            with self.subTest(placement):
                self.assertGreater(peak, TABLE_BYTES - SLACK)
                self.assertLess(peak, TABLE_BYTES + 2 * LOADING_BYTES + SLACK)

    def test_sharing_needs_no_common_pid_namespace(self):
        if not self.prefix:
            self.skipTest("`unshare` is missing, or may not make a PID namespace here")
        first, second = self.reports
        self.assertNotEqual(first["pid_namespace"], second["pid_namespace"])
        self.assertEqual(len(first["shared"]["memory_files"]), 1)
        self.assertEqual(first["shared"]["memory_files"], second["shared"]["memory_files"])


if __name__ == "__main__":
    unittest.main()
