"""Attention among an image's patches, against its reference."""

import unittest

from testkit.kernels import DEVICE

import torch

from sgl_kernel_ext.portable.patches import attend_patches
from testkit.op_cases import ON_GPU, randn
from testkit.op_checks import shadowed
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=5, suite="base-a-test-cpu")
register_cuda_ci(est_time=15, stage="base-b", runner_config="1-gpu-small")


class TestAttendPatches(unittest.TestCase):
    def test_whole_and_short_tiles_and_odd_widths(self):
        torch.manual_seed(0)
        for count, heads, width in [(5, 3, 8), (128, 2, 64), (197, 2, 20), *[(8418, 16, 64)] * ON_GPU]:
            with self.subTest(count=count, width=width):
                angles = 100 * torch.rand(count, width // 2, device=DEVICE)
                qkv = randn(count, 3, heads, width, scale=2)
                shadowed("attend_patches", attend_patches, qkv, angles.cos(), angles.sin())


if __name__ == "__main__":
    unittest.main()
