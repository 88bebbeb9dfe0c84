"""The memory plan, at the published sizes."""

import contextlib
import io
import re
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch

from benchmark.slice_config import write_config
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor import available_memory, plan_command
from sgl_engram.model_executor.available_memory import AvailableMemory, host_memory
from sgl_engram.model_executor.memory_plan import plan_memory
from sgl_engram.model_loader.loader import ModelLoader, WeightBytes
from sgl_kernel_ext.footprint import Layout, prepared_bytes
from sgl_kernel_ext.hopper.expert_layout import prepare_experts
from sgl_kernel_ext.hopper.linear import prepare_fp8
from sgl_kernel_ext.weights import Fp4Experts, Fp8Weight
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci
from testkit.tables import CONFIGS

register_cpu_ci(est_time=6, suite="base-a-test-cpu")

GIB = 2**30


def plan(weights=50 * GIB, tables=0, host=None, **flags):
    with tempfile.TemporaryDirectory() as folder:
        args = ServerArgs(model_path=str(write_config(Path(folder))), **flags)
        config = ModelConfig.load(args, config_only=True)
    spec = config.family.state(packed=True)
    needs, available = WeightBytes(weights, tables), AvailableMemory(78 * GIB, 80 * GIB, host)
    return spec, plan_memory(args, config, spec, needs, torch.bfloat16, "cuda", available)


class TestMemoryPlan(unittest.TestCase):
    def test_state_sizes(self):
        spec, _ = plan()
        self.assertEqual(spec.page_bytes(64), 64 * 890)
        self.assertEqual(spec.stored_window_bytes, 40 * 127 * 528)

    def test_the_pool_takes_what_is_left(self):
        self.assertAlmostEqual(sum(plan()[1].device_bytes.values()), 78 * GIB, delta=64 * 890)

    def test_the_host_cache_is_on_where_the_host_has_room(self):
        def tokens(**flags):
            return plan(max_total_tokens=500_000, **flags)[1].host_cache.pages * 64

        self.assertAlmostEqual(tokens(host=120 * GIB), 16 * 500_000, delta=50_000)
        self.assertAlmostEqual(tokens(host=17.25 * GIB) * 890, 0.9 * 4 * GIB, delta=GIB / 100)
        for off in ({"host": 2 * GIB}, {"enable_hierarchical_cache": False}, {"disable_radix_cache": True}):
            self.assertEqual(tokens(**off), 0)
        self.assertAlmostEqual(tokens(hicache_ratio=3), 1_500_000, delta=200)
        self.assertAlmostEqual(tokens(hicache_ratio=3, hicache_size=2) * 890, 1.8e9, delta=3e6)
        with self.assertRaisesRegex(StartupError, r"prefix cache 93\.13 GiB.*--hicache-size"):
            tokens(hicache_size=100, host=64 * GIB)
        with self.assertRaisesRegex(StartupError, "--disable-radix-cache"):
            tokens(enable_hierarchical_cache=True, disable_radix_cache=True)

    def test_the_log_says_why_the_host_cache_is_off(self):
        with self.assertLogs("sgl_engram", "INFO") as logs:
            pages = plan(host=100 * GIB, enable_return_routed_experts=True)[1].sizes.pages
        self.assertRegex(logs.output[0], f"host cache is off.* the KV pool {pages * 64}")

    def test_a_machine_keeps_one_host_cache_for_each_group(self):
        for flags, copies in (({}, 1), ({"attn_dp_size": 2}, 2)):
            made = plan(tp_size=4, hicache_size=30, **flags)[1]
            self.assertAlmostEqual(made.host_bytes["prefix cache"], copies * 30e9, delta=5e6)

    def test_a_static_fraction_leaves_the_rest_alone(self):
        uses = plan(mem_fraction_static=0.75)[1].device_bytes
        self.assertAlmostEqual(sum(uses.values()) - uses["scratch"], 60 * GIB, delta=64 * 890)

    def test_default_windows_give_way_to_a_pool_that_was_asked_for(self):
        tokens = plan(disable_prefill_cuda_graph=True, max_stored_windows=0)[1].sizes.pages * 64
        sizes = plan(disable_prefill_cuda_graph=True, max_total_tokens=tokens)[1].sizes
        self.assertEqual(sizes, plan(disable_prefill_cuda_graph=True, max_stored_windows=0)[1].sizes)
        with self.assertRaisesRegex(StartupError, "stored windows"):
            plan(disable_prefill_cuda_graph=True, max_total_tokens=tokens, max_stored_windows=1)

    def test_scratch_does_not_grow_with_the_context(self):
        short, long = (plan(context_length=length)[1].device_bytes["scratch"] for length in (2**16, 2**20))
        self.assertEqual(short, long)

    def test_stage_graphs_count_for_as_far_as_they_reach(self):
        """Their buffers and pool stay allocated beside an eager step's activations, and hold the streams twice."""
        streams = 2 * 4 * 5120 * 2
        for flags, rows in [({}, 2048), ({"tp_size": 4}, 4096)]:
            made, without = (plan(disable_prefill_cuda_graph=off, **flags)[1] for off in (False, True))
            self.assertEqual((made.stage_buckets[-1], without.stage_buckets), (rows, ()))
            self.assertGreater(made.device_bytes["scratch"] - without.device_bytes["scratch"], (rows - 512) * streams)

    def test_the_larger_stage_graphs_give_way_to_kv(self):
        tokens = plan(disable_prefill_cuda_graph=True, max_stored_windows=0)[1].sizes.pages * 64
        self.assertEqual(plan(max_total_tokens=tokens, max_stored_windows=0)[1].stage_buckets[-1], 512)

    def test_what_cannot_fit_is_refused_with_the_figures(self):
        with self.assertRaisesRegex(StartupError, r"weights 475\.\d+ GiB.*78\.00 GiB to give"):
            plan(weights=475 * GIB)
        with self.assertRaisesRegex(StartupError, r"KV 82\.89 GiB.*--max-total-tokens"):
            plan(max_total_tokens=100_000_000)
        with self.assertRaisesRegex(StartupError, "--page-size 1 is not a multiple of the compression ratio 2"):
            plan(page_size=1)

    def test_tables_count_once_where_they_are_placed(self):
        """They are just over a power of two, which no allocator may round up."""
        tables, ranks = 64 * GIB + 8, {"tp_size": 8, "nnodes": 2, "dist_init_addr": "127.0.0.1:1"}
        expected = {"gpu": (tables // 8, 0), "shared": (0, tables), "per_rank": (0, tables // 2), "file": (0, 0)}
        for placement, config in CONFIGS.items():
            made = plan(tables=tables, engram_config=config, **ranks)[1]
            self.assertEqual((made.device_bytes["tables"], made.host_bytes["tables"]), expected[placement])
            self.assertLess(made.host_bytes["buffers"], 4 * 4 * GIB)

    def test_refusals_name_the_flags_that_would_help(self):
        with self.assertRaisesRegex(StartupError, r'tables 189\.00 GiB.*--tp-size.*"placement": "cpu"'):
            plan(tables=189 * GIB, engram_config=CONFIGS["gpu"])
        with self.assertRaisesRegex(StartupError, r'host memory \(tables 189\.00 GiB.*128\.00 GiB to give.*"disk"'):
            plan(tables=189 * GIB, host=128 * GIB, engram_config=CONFIGS["shared"])
        with self.assertRaisesRegex(StartupError, r"host memory.*routing.*--max-total-tokens"):
            plan(host=4 * GIB, enable_return_routed_experts=True)
        plan(tables=189 * GIB, host=4 * GIB, engram_config=CONFIGS["file"])

    def test_a_static_fraction_that_is_too_low_is_named_as_the_cause(self):
        with self.assertRaisesRegex(
            StartupError, r"fraction-static 0\.5 allows 40\.00 GiB.*Raise --mem-fraction-static"
        ):
            plan(mem_fraction_static=0.5)
        with self.assertRaisesRegex(StartupError, r"78\.00 GiB to give\. Raise --tp-size\.$"):
            plan(weights=475 * GIB, mem_fraction_static=0.5)

    def test_packed_weights_count_as_the_kernels_lay_them_out(self):
        def filled(*shape):
            return torch.full(shape, 120, dtype=torch.uint8)

        for outputs, inputs in [(256, 128), (96, 288)]:
            dense = Fp8Weight(filled(outputs, inputs), filled(outputs // 32, inputs // 32))
            experts = Fp4Experts(filled(3, outputs, inputs // 2), filled(3, outputs, inputs // 32))
            for stored, made in [(dense, prepare_fp8(dense)), (experts, prepare_experts(experts))]:
                self.assertEqual(prepared_bytes(stored, Layout(True, True)), made.codes.nbytes + made.scales.nbytes)


class TestHostMemory(unittest.TestCase):
    def measure(self, files):
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, text in {"proc/meminfo": "MemTotal:  1000 kB\nMemAvailable:  600 kB\n", **files}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return host_memory(root)

    def test_without_a_limit(self):
        for files in ({}, {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}):
            self.assertEqual(self.measure(files), (600 * 1024, 1000 * 1024))

    def test_the_tightest_enclosing_limit_holds_and_cached_files_are_free(self):
        files = {
            "proc/self/cgroup": "0::/pod/server\n",
            "sys/fs/cgroup/pod/server/memory.max": "8000\n",
            "sys/fs/cgroup/pod/server/memory.current": "1000\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "7000\n",
            "sys/fs/cgroup/pod/memory.stat": "file 5000\nshmem 4700\ninactive_file 100\nactive_file 200\n",
        }
        self.assertEqual(self.measure(files), (2300, 8000))

    def test_a_legacy_container_that_sees_only_its_own_group(self):
        files = {
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n0::/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 400\n",
        }
        self.assertEqual(self.measure(files), (2400, 5000))

    def test_too_low_a_limit_is_refused_before_anything_is_loaded(self):
        with (
            mock.patch.object(available_memory, "host_memory", return_value=(100 << 20, GIB)),
            mock.patch.object(ModelLoader, "load", side_effect=AssertionError),
            self.assertRaisesRegex(StartupError, r"needs 0\.\d+ GiB of host memory.*100\.00 MiB to give"),
        ):
            InProcess(device="cpu", engram_config=CONFIGS["shared"])


class TestPlanCommand(unittest.TestCase):
    def run_plan(self, *flags):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
            plan_command.main(["--model-path", str(write_config(Path(folder))), *flags])
        return printed.getvalue()

    def test_it_needs_only_a_config(self):
        printed = self.run_plan("--tp-size", "4", "--gpu-memory", "41 gib")
        self.assertRegex(printed, r"(?s)Each GPU, of 4\n +weights .*tables +4\.00 GiB.*scratch.*total +40\.00 GiB")
        gibibytes, tokens = re.search(r"(?s)KV +(\S+) GiB.*KV tokens: (\d+)", printed).groups()
        self.assertAlmostEqual(float(gibibytes), int(tokens) * 890 / GIB, delta=0.01)

    def test_what_would_be_refused_is_an_error(self):
        with self.assertRaisesRegex(SystemExit, r"error: .*host memory \(tables 16\.00 GiB.*9\.31 GiB to give"):
            self.run_plan("--gpu-memory=80GB", "--host-memory=10GB", "--engram-config", CONFIGS["shared"])
        with self.assertRaisesRegex(SystemExit, "error: .*their files with --load-format dummy"):
            self.run_plan("--gpu-memory=80GB", "--load-format=dummy", "--engram-config", CONFIGS["file"])
        self.assertIn("placement file", self.run_plan("--gpu-memory=80GB", "--engram-config", CONFIGS["file"]))
        for amount in ("141", "", "-1GB", "lots"):
            with contextlib.redirect_stderr(io.StringIO()) as said, self.assertRaises(SystemExit):
                self.run_plan(f"--gpu-memory={amount}")
            self.assertIn("not an amount of memory", said.getvalue())


if __name__ == "__main__":
    unittest.main()
