"""The portable kernels, compiled for each kind of GPU as servers of both DeepSeek families would launch them."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from collections import defaultdict
from pathlib import Path

from benchmark.slice_config import write_config, write_v4_config
from testkit.other_chips import CHIPS, Compiled
from testkit.real_widths import V4_LAYERS
from testkit.registry import nightly_on_cpu, register_cpu_ci

register_cpu_ci(est_time=300, suite="base-a-test-cpu")

PACKED_GEMMS = ("linear._fp8_gemm", "experts._grouped_gemm")


@nightly_on_cpu("test_every_launch_of_both_families")
class TestOtherChips(unittest.TestCase):
    def check(self, extent, *servers):
        command = [sys.executable, "-m", "testkit.other_chips", extent, ",".join(map(str, CHIPS)), *servers]
        env = os.environ | {
            "TRITON_INTERPRET": "0",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        kernels = [Compiled(*json.loads(line)) for line in subprocess.check_output(command, env=env).splitlines()]
        self.assertEqual([each for each in kernels if each.races], [])
        room = {chip: gpu.shared_memory_per_block_optin for chip, gpu in CHIPS.items()}
        self.assertEqual([each for each in kernels if each.shared_memory > room[each.chip]], [])

        # Hopper's two kinds of MMA are known to give the same bits. Any other chip must keep to one, in one order.
        orders = defaultdict(set)
        for each in kernels:
            if each.kernel in PACKED_GEMMS:
                orders[each.chip, each.kernel, each.constants["RUN"]].add(tuple(each.mma))
        self.assertEqual({key[:2] for key in orders}, {(chip, name) for chip in CHIPS for name in PACKED_GEMMS})
        self.assertEqual({key: kinds for key, kinds in orders.items() if len(kinds) > 1 and key[0] != 90}, {})

    def flags(self, write, **changes):
        folder = write(Path(self.enterContext(tempfile.TemporaryDirectory())), **changes)
        return f"--model-path {folder} --load-format dummy"

    def test_each_tiling_of_v41(self):
        self.check("each-tiling", f"{self.flags(write_config)} --language-only")

    def test_every_launch_of_both_families(self):
        drafts = "--speculative-algorithm DSPARK"
        v41, v4 = self.flags(write_config), self.flags(write_v4_config, **V4_LAYERS)
        self.check("every-launch", f"{v41} {drafts}", f"{v41} --tp-size 8", f"{v4} {drafts}")


if __name__ == "__main__":
    unittest.main()
