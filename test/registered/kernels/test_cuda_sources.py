"""What can be checked of the CUDA kernels without a GPU: that they compile, and that launches refuse wrong tensors."""

import dataclasses
import json
import struct
import unittest
from pathlib import Path

import testkit.kernels  # noqa: F401

import msgspec
import torch

import benchmark
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.models.deepseek_v41.sizes import kernel_shapes
from sgl_kernel_ext.hopper import hyper
from sgl_kernel_ext.hopper.build import SOURCES, KernelError, find_nvcc
from sgl_kernel_ext.hopper.launch import Library, Signature
from sgl_kernel_ext.ops import Shapes
from sgl_kernel_ext.table import hopper_libraries
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=40, suite="base-a-test-cpu")

PUBLISHED = json.loads(Path(benchmark.__file__).with_name("v41-flash.config.json").read_text())["text_config"]
FLASH = kernel_shapes(msgspec.convert(PUBLISHED, DeepseekV41Config), 64, RankLayout())
LIBRARIES = hopper_libraries(FLASH) + hyper.libraries(dataclasses.replace(FLASH, own_reads=True))
LIBRARIES += hopper_libraries(Shapes(hidden=4096, heads=32, head_dim=128, page_size=64))


class TestSources(unittest.TestCase):
    def test_the_table_lists_every_source(self):
        self.assertEqual({library.source for library in LIBRARIES}, {path.name for path in SOURCES.glob("*.cu")})

    @unittest.skipUnless(find_nvcc(), "needs nvcc")
    def test_each_compiles(self):
        for library in {library.source: library for library in reversed(LIBRARIES)}.values():
            with self.subTest(library.source):
                self.assertTrue(library.build().exists())


class TestCheckedLaunch(unittest.TestCase):
    def setUp(self):
        self.x, self.weight = torch.zeros(3, 64, dtype=torch.bfloat16), torch.zeros(8, 32, dtype=torch.bfloat16)
        self.good = {"x": self.x[:, :32], "weight": self.weight, "out": torch.zeros(3, 8), "out_float32": True}

    def test_the_struct_holds_addresses_sizes_and_strides(self):
        packed = Signature("dense.cu", "dense").pack(self.good)
        expected = (self.x.data_ptr(), 3, 32, 64, 1, self.weight.data_ptr(), 8, 32, 32, 1)
        self.assertEqual(struct.unpack("16q", packed), (*expected, self.good["out"].data_ptr(), 3, 8, 8, 1, 1))

    def test_a_wrong_argument_is_named(self):
        odd_rows = self.x.flatten()[:99].view(3, 33)[:, :32]
        wrong = [("x", x) for x in (self.x.float(), self.x[0], self.x[:, ::2], self.x[:, 1:33], odd_rows, None, 1)]
        wrong += [("weight", self.x[:, :32]), ("out_float32", 1.0), ("out_float32", self.x)]
        for field, given in wrong:
            with self.assertRaisesRegex(KernelError, f"dense: {field} must be"):
                Signature("dense.cu", "dense").pack(self.good | {field: given})
        with self.assertRaisesRegex(KernelError, "dense takes x, weight"):
            Signature("dense.cu", "dense").pack(self.good | {"rows": 3})
        with self.assertRaisesRegex(KernelError, "x must be on the GPU"):
            Library("dense.cu").launch("dense", **self.good)


if __name__ == "__main__":
    unittest.main()
