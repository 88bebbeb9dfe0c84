"""Which calls a library gets, and what happens when it is absent or broken. The libraries here are stand-ins."""

import sys
import tempfile
import unittest
from collections import defaultdict
from pathlib import Path
from unittest import mock

import testkit.kernels  # noqa: F401

import torch

from sgl_kernel_ext.libraries import loading
from sgl_kernel_ext.libraries.dispatch import LibraryKernel
from sgl_kernel_ext.libraries.kv_splits import KVSplits
from sgl_kernel_ext.libraries.loading import LibraryError, Provider, with_fastest, with_library
from sgl_kernel_ext.selection import select_ops
from testkit.paged_cases import LLAMA, TOY, attention_case
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

WHERE = LLAMA.shapes(64), torch.device("cpu")
OURS = {"rms_norm": lambda rows: "ours", "swiglu": lambda rows: "ours"}
FOREIGN_BUILD = "Could not load any library!\\n\\nDetails:\\n- ImportError: ops.so: undefined symbol: _ZN3c10\\n"


def providing(**kernels):
    return mock.patch.multiple(Provider, installed=True, kernels=lambda *_: kernels)


class TestLibraryChoice(unittest.TestCase):
    def setUp(self):
        self.enterContext(mock.patch.object(loading, "LIBRARIES", {"sgl-kernel": loading.LIBRARIES["sgl-kernel"]}))

    def install(self, source):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        Path(folder, "sgl_kernel.py").write_text(source)
        self.enterContext(mock.patch.object(sys, "path", [folder, *sys.path]))
        self.enterContext(mock.patch.dict(sys.modules))
        for name in ("sgl_kernel", "sgl_kernel_ext.libraries.on_sgl_kernel"):
            sys.modules.pop(name, None)

    def test_it_gets_the_calls_that_it_wins_or_all_that_it_serves_when_named(self):
        norm = LibraryKernel(lambda rows: "theirs", supports=lambda rows: rows % 2 == 0, fastest=lambda rows: rows > 10)
        with providing(rms_norm=norm, swiglu=LibraryKernel(lambda rows: "theirs")):
            auto, named = with_fastest(OURS, *WHERE), with_library("sgl-kernel", OURS, *WHERE)
        self.assertEqual([auto["rms_norm"](rows) for rows in (2, 12, 13)], ["ours", "theirs", "ours"])
        self.assertEqual([named["rms_norm"](rows) for rows in (2, 12, 13)], ["theirs", "theirs", "ours"])
        self.assertEqual((auto["swiglu"](2), named["swiglu"](2)), ("ours", "theirs"))
        self.assertEqual(named["swiglu"].library, "sgl-kernel")

    def test_an_absent_one_is_passed_over_in_silence_unless_named(self):
        with mock.patch.object(Provider, "installed", False), self.assertNoLogs(loading.logger):
            self.assertEqual(with_fastest(OURS, *WHERE), OURS)
            with self.assertRaisesRegex(LibraryError, r"pip install '\.\[sgl-kernel\]'"):
                with_library("sgl-kernel", OURS, *WHERE)

    def test_a_build_for_another_torch_costs_one_line(self):
        self.install(f'raise ImportError("{FOREIGN_BUILD}")')
        with self.assertLogs(loading.logger, "INFO") as logs:
            self.assertEqual(with_fastest(OURS, *WHERE), OURS)
        (warning,) = logs.output
        self.assertNotIn("\n", warning)
        for part in ("WARNING", "sgl-kernel", torch.__version__, "undefined symbol"):
            self.assertIn(part, warning)
        with self.assertRaisesRegex(LibraryError, "undefined symbol"):
            with_library("sgl-kernel", OURS, *WHERE)

    def test_one_that_cannot_compile_gets_no_op(self):
        works = LibraryKernel(lambda rows: "theirs", fastest=lambda rows: True)
        fails = LibraryKernel(works.run, fastest=works.fastest, warm_up=mock.Mock(side_effect=OSError("no nvcc")))
        with providing(rms_norm=works, swiglu=fails), self.assertLogs(loading.logger, "WARNING") as logs:
            self.assertEqual(with_fastest(OURS, *WHERE), OURS)
        self.assertIn("no nvcc", logs.output[0])

    def test_naming_one_is_refused_where_no_kernel_runs(self):
        for device, dtype in [("cpu", torch.bfloat16), ("cuda", torch.float32)]:
            with self.assertRaisesRegex(LibraryError, "needs an NVIDIA GPU"):
                select_ops("flashinfer", torch.device(device), dtype, WHERE[0])


class TestKVSplits(unittest.TestCase):
    def test_a_rows_splits_hold_its_context_in_order(self):
        _, rows, paged, *_ = attention_case(TOY, [(0, 1), (7, 1), (8, 1), (99, 1), (42, 1)], 8)
        splits = KVSplits.of_one_page(16, paged)
        splits.cut(rows, paged)
        found, starts = defaultdict(list), splits.starts.tolist()
        for split, row in enumerate(splits.owners.tolist()):
            pages = splits.pages[starts[split] : starts[split + 1]].tolist()
            places = [(page, offset) for page in pages for offset in range(8)]
            found[row] += places[: len(places) - 8 + int(splits.last_page_lengths[split])]
        for row, (position, slot, *_) in enumerate(rows.table.T.tolist()):
            self.assertEqual(found[row], [(int(paged.page_table[slot, p // 8]), p % 8) for p in range(position + 1)])


if __name__ == "__main__":
    unittest.main()
