"""Where the plan puts the published model's tables and experts."""

import contextlib
import functools
import io
import re
import shlex
import shutil
import tempfile
import unittest
from pathlib import Path

import torch

from benchmark.slice_config import PUBLISHED
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.expert_placement import ExpertSizes
from sgl_engram.configs.flags import from_command_line, from_keywords
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.model_executor import plan_command
from sgl_engram.model_executor.available_memory import AvailableMemory
from sgl_engram.model_executor.memory_plan import plan_memory
from sgl_engram.model_loader.loader import ModelLoader, WeightBytes
from sgl_kernel_ext.footprint import Layout
from testkit.fixtures import REPOSITORY
from testkit.registry import register_cpu_ci
from testkit.tables import CONFIGS

register_cpu_ci(est_time=25, suite="base-a-test-cpu")

GB, GIB = 10**9, 2**30
H100, H200 = 81559 << 20, 143771 << 20  # as nvidia-smi reports them
CARDS = {"H100": H100, "H200": H200, "RTX PRO 6000": 97887 << 20, "RTX 5090": 32607 << 20}
EXPERTS = 40 * 384
FOLDER = tempfile.TemporaryDirectory()
MODEL = FOLDER.name


def setUpModule():
    unittest.addModuleCleanup(FOLDER.cleanup)
    shutil.copy(PUBLISHED, Path(MODEL) / "config.json")


@functools.cache
def weight_bytes(tp_size, speculative_algorithm, hopper=True):
    args = from_keywords({"model_path": MODEL, "tp_size": tp_size, "speculative_algorithm": speculative_algorithm})
    loader = ModelLoader(ModelConfig.load(args, config_only=True), True, args.layout(0))
    return loader.weight_bytes(torch.bfloat16, Layout(hopper, hopper))


def plan(gpu, host, weights=None, **flags):
    return plan_with(from_keywords({"model_path": MODEL, **flags}), gpu, host, weights)


def plan_with(args, gpu, host, weights=None):
    config = ModelConfig.load(args, config_only=True)
    weights = weights or weight_bytes(args.tp_size, args.speculative_algorithm)
    spec, available = config.state("bfloat16", args.layout(0)), AvailableMemory(gpu - GIB, gpu, host)
    made = plan_memory(args, config, spec, weights, torch.bfloat16, "cuda", available)
    assert sum(made.device_bytes.values()) <= available.free
    assert sum(made.host_bytes.values()) <= host
    return made


class TestChoice(unittest.TestCase):
    def test_every_common_machine_gets_a_layout_for_a_whole_context(self):
        drafts = {"tp_size": 4, "speculative_algorithm": "dspark"}
        for gpu, host, flags, tables, all_in_memory in [
            (80, 512, {}, "shared", True),
            (141, 200, {}, "file", True),
            (96, 128, {}, "file", False),
            (32, 256, {}, "file", False),
            (32, 64, {}, "file", False),
            (141, 400, {"tp_size": 2}, "shared", True),
            (80, 1024, drafts, "shared", True),
        ]:
            with self.subTest(gpu=gpu, host=host):
                made = plan(gpu * GB, host * GB, **flags)
                self.assertEqual((made.tables, not made.experts.on_disk), (tables, all_in_memory))
                self.assertGreaterEqual(made.tokens, 2**20)
                self.assertGreater(made.host_cache.pages, made.sizes.pages)
                self.assertGreater(host * GB - sum(made.host_bytes.values()), 4 * GB)

    def test_each_machine_of_the_readme_gets_the_layout_that_is_listed(self):
        row = r"(?m)^\| (\d) (.+?) \| (\d+) GB \|(.*?)\| (\d+)% \|(.*?)\| (\w+) \| (\d+)(.*) \|$"
        rows = re.findall(row, (REPOSITORY / "README.md").read_text())
        self.assertEqual(len(rows), 8)
        for count, card, host, flags, held, others, tables, speed, source in rows:
            with self.subTest(card, count=count, host=host):
                args = from_command_line([MODEL, *shlex.split(flags.strip("` "))])
                weights = weight_bytes(args.tp_size, args.speculative_algorithm, hopper="RTX" not in card)
                made = plan_with(args, CARDS[card], int(host) * GB, weights)
                experts = made.experts
                self.assertEqual((args.tp_size, made.sizes.longest_sequence), (int(count), 2**20))
                self.assertEqual(made.tables, {"GPU": "gpu", "host": "shared", "disk": "file"}[tables])
                share = experts.gpu_experts / experts.sizes.count if experts else 1
                self.assertAlmostEqual(100 * share, int(held), delta=1)
                self.assertEqual(bool(experts and experts.on_disk), "disk" in others)
                if "planned" in source:
                    self.assertAlmostEqual(int(speed) * made.speed.token_seconds, 1, delta=0.06)

    def test_one_hopper_gives_most_of_its_memory_to_experts(self):
        for gpu, slots, speed in [(H100, 3400, 45), (H200, 6800, 87)]:
            made = plan(gpu, 512 * GB)
            self.assertGreaterEqual(made.experts.gpu_experts, slots)
            self.assertAlmostEqual(1 / made.speed.token_seconds / speed, 1, delta=0.15)
            self.assertEqual((made.sizes.slots, made.stage_buckets[-1]), (32, 512))

    def test_experts_come_before_tables_in_host_memory(self):
        made = plan(H100, 350 * GB)
        self.assertEqual((made.tables, made.experts.host_experts), ("file", EXPERTS))

    def test_what_fits_stays_resident(self):
        made = plan(141 * GB, 64 * GB, tp_size=4)
        self.assertEqual((made.tables, made.experts, made.sizes.slots), ("gpu", None, 256))
        self.assertEqual(
            made, plan(141 * GB, 64 * GB, tp_size=4, engram_config=CONFIGS["gpu"], enable_paged_experts=False)
        )

    def test_tables_leave_the_gpu_before_experts_do(self):
        for host, tables in [(512, "shared"), (205, "file")]:
            made = plan(96 * GB, host * GB, tp_size=4)
            self.assertEqual((made.tables, made.experts), (tables, None))

    def test_experts_are_cached_rather_than_leave_no_room_for_a_prompt(self):
        roomy = plan(96 * GB, 512 * GB, tp_size=4, disable_cuda_graph=True)
        tight = 96 * GB - roomy.device_bytes["KV"] - roomy.device_bytes["stored windows"] + 50 * 2**20
        flags = {"tp_size": 4, "disable_cuda_graph": True}
        self.assertLess(plan(tight, 512 * GB, enable_paged_experts=False, **flags).tokens, 2**17)
        self.assertGreater(plan(tight, 512 * GB, **flags).tokens, 2**20)

    def test_other_uses_that_were_asked_for_are_paid_for_by_the_experts(self):
        usual = plan(H100, 200 * GB)
        made = plan(H100, 200 * GB, max_total_tokens=8_000_000, max_running_requests=100, hicache_size=50)
        self.assertEqual((made.tokens, made.sizes.slots), (8_000_000, 100))
        self.assertAlmostEqual(made.host_bytes["prefix cache"], 50 * GB, delta=GB / 100)
        self.assertLess(made.experts.gpu_experts, usual.experts.gpu_experts - 300)
        self.assertLess(made.experts.host_experts, usual.experts.host_experts - 2000)

    def test_the_defaults_follow_the_cache_that_other_flags_leave(self):
        self.assertEqual(plan(H200, 512 * GB, tp_size=2).sizes.slots, 256)
        for flags in ({"mem_fraction_static": 0.5}, {"max_total_tokens": 60_000_000}):
            with self.subTest(flags):
                made = plan(H200, 512 * GB, tp_size=2, **flags)
                self.assertLess(made.experts.gpu_experts, 0.75 * EXPERTS)
                self.assertEqual((made.sizes.slots, made.stage_buckets[-1]), (32, 512))

    def test_the_command_prints_the_choice(self):
        flags = ["--gpu-memory=96GB", "--host-memory=128GB", "--link-rate=25GB/s", "--disk-rate=7GB"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            plan_command.main([MODEL, *flags])
        slots = plan(96 * GB, 128 * GB).experts.gpu_experts
        self.assertRegex(
            printed.getvalue(),
            rf"(?s)placement file\nExperts: .*{slots} are cached.*tokens a second.*25 GB/s from the host and 7 GB/s",
        )


class TestOverrides(unittest.TestCase):
    def counts(self, **flags):
        experts = plan(H100, 512 * GB, **flags).experts
        return experts.gpu_experts, experts.host_experts

    def test_counts_are_taken_as_given(self):
        self.assertEqual(self.counts(expert_config={"gpu_experts": 500}), (500, EXPERTS))
        self.assertEqual(self.counts(expert_config={"gpu_experts": 384, "host_experts": 7}), (384, 7))
        self.assertEqual(self.counts(expert_config={"placement": "disk", "gpu_experts": 999}), (999, 0))
        sglang = {"enable_paged_experts": True, "paged_experts_num_resident": 20, "paged_experts_host_memory_gb": 0}
        self.assertEqual(self.counts(**sglang), (800, 0))
        self.assertEqual(self.counts(paged_experts_num_resident="auto"), self.counts())

    def test_what_cannot_be_honoured_is_refused(self):
        for flags, message in [
            ({"expert_config": {"gpu_experts": 383}}, "gpu_experts.* at least 384"),
            ({"paged_experts_num_resident": 9}, "num-resident must be at least 10"),
            ({"expert_config": {"gpu_experts": 5000}}, "expert cache .* leave the number of cached experts"),
            ({"expert_config": {"placement": "gpu"}}, "Raise --tp-size.* cache the experts"),
            ({"expert_config": {"placement": "cpu"}}, 'host memory.* No expert can be left .*"cpu"'),
            ({"expert_config": {"placement": "cpu", "host_experts": 9}}, "would keep 9 of"),
            ({"expert_config": {"host_experts": 15000}}, "leave the number of experts in host memory"),
            ({"load_format": "dummy"}, "--load-format dummy"),
            ({"paged_experts_enable_disk": False}, "--no-paged-experts-enable-disk"),
        ]:
            with self.subTest(flags), self.assertRaisesRegex(StartupError, message):
                plan(H100, 256 * GB, **flags)
        with self.assertRaisesRegex(StartupError, "Only FP4 experts"):
            plan(H100, 256 * GB, WeightBytes(GB, 0, ExpertSizes()), enable_paged_experts=True)

    def test_a_refusal_advises_only_what_would_help(self):
        for host, flags, useless in [
            (GB, {}, "to the plan"),
            (GB, {"expert_config": {"placement": "disk"}}, "to the plan"),
            (300 * GB, {"load_format": "dummy"}, "--engram-config"),
        ]:
            with self.subTest(flags), self.assertRaisesRegex(StartupError, "of host memory") as refusal:
                plan(H100, host, **flags)
            self.assertNotIn(useless, str(refusal.exception))

    def test_flags_that_are_wrong_or_disagree_stop_the_launch(self):
        for words, message in [
            (["--expert-config", "cpu"], "Its form is"),
            (["--expert-config", '{"placement": "ram"}'], "placement"),
            (["--expert-config", '{"gpu_expert": 4}'], "unknown field"),
            (["--expert-config", '{"gpu_experts": 0}'], ">= 1"),
            (["--expert-config", '{"placement": "gpu", "gpu_experts": 4}'], "every expert on the GPU"),
            (["--expert-config", '{"placement": "gpu"}', "--enable-paged-experts"], "every expert on the GPU"),
            (["--expert-config", '{"placement": "cpu"}', "--no-enable-paged-experts"], "contradicts"),
            (["--paged-experts-enable-disk", "--no-enable-paged-experts"], "^--no-enable-paged-experts contradicts"),
            (["--expert-config", '{"gpu_experts": 4}', "--paged-experts-num-resident", "4"], "either"),
            (["--cpu-offload-gb", "10"], "--expert-config caches"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(StartupError, message):
                from_command_line(words)


if __name__ == "__main__":
    unittest.main()
