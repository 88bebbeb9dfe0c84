"""Compiling Triton's kernels from a dry run, without a GPU or weights."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import msgspec
import torch

from benchmark.slice_config import write_config
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor.memory_plan import MemoryPlan
from sgl_engram.model_executor.plan_command import plan_for
from sgl_engram.scheduler import precompile
from sgl_kernel_ext.gpu import Gpu
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci
from testkit.tiny_llama import write_llama

register_cpu_ci(est_time=25, suite="base-a-test-cpu")

SMALL = "--chunked-prefill-size", 64, "--max-running-requests", 2


class PrecompileTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def dry_run(self, *arguments):
        env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(self.folder), "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", "testkit.dry_runs", *map(str, arguments)]
        run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)
        self.assertEqual(run.returncode, 0, run.stderr)
        return json.loads(run.stdout)

    def test_a_real_launch_finds_what_a_dry_one_compiled(self):
        self.assertEqual(self.dry_run("hits"), [True, False])

    def test_the_published_widths_on_several_ranks_with_drafts(self):
        model = write_config(self.folder, n_routed_experts=8)
        flags = "--tp", 4, "--attn-dp-size", 2, "--speculative-algorithm", "dspark", "--language-only", *SMALL
        found = self.dry_run("names", model, *flags)
        self.assertLessEqual({"probe.cu", "attention.cu", "experts.cu", "cache", "engram", "sampling"}, set(found))
        self.assertNotIn("experts", found)  # which Hopper does not take from Triton

    def test_another_family_on_the_portable_kernels(self):
        write_llama(self.folder)
        found = self.dry_run("names", self.folder, "--kernels", "portable", *SMALL)
        self.assertLessEqual({"paged_attention", "paged_store", "sampling"}, set(found))
        self.assertNotIn("probe.cu", found)

    def test_each_machines_first_rank_starts_one_and_ends_it(self):
        args = ServerArgs(model_path=str(TINY_CHECKPOINT), tp_size=4, nnodes=2, dist_init_addr="127.0.0.1:1")
        plan = plan_for(args, 1 << 36)
        with mock.patch("subprocess.Popen") as popen, mock.patch.object(Gpu, "of", return_value=Gpu()):
            with contextlib.ExitStack() as stack:
                for rank in range(4):
                    precompile.start_in_background(stack, args, rank, plan, torch.device("cuda"))
            self.assertEqual((popen.call_count, popen.return_value.__enter__().kill.call_count), (2, 2))
        self.assertEqual(msgspec.json.decode(popen.call_args.args[0][-2], type=MemoryPlan), plan)


if __name__ == "__main__":
    unittest.main()
