"""The memory plan, at the published sizes."""

import tempfile
import unittest
from pathlib import Path

import torch

from benchmark.slice_config import write_config
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor.memory_plan import Supply, plan_memory
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

GIB = 2**30


def plan(weights=50 * GIB, **flags):
    with tempfile.TemporaryDirectory() as folder:
        args = ServerArgs(model_path=str(write_config(Path(folder))), load_format="dummy", **flags)
        config = ModelConfig.load(args)
    spec = config.family.state(packed=True)
    return spec, plan_memory(args, config, spec, weights, torch.bfloat16, "cuda", Supply(78 * GIB, 80 * GIB))


class TestMemoryPlan(unittest.TestCase):
    def test_state_sizes(self):
        spec, _ = plan()
        self.assertEqual(spec.page_bytes(64), 64 * 890)
        self.assertEqual(spec.stored_window_bytes, 40 * 127 * 528)

    def test_the_pool_takes_what_is_left(self):
        self.assertAlmostEqual(sum(plan()[1].device_bytes.values()), 78 * GIB, delta=64 * 890)

    def test_a_static_fraction_leaves_the_rest_alone(self):
        uses = plan(mem_fraction_static=0.75)[1].device_bytes
        self.assertAlmostEqual(sum(uses.values()) - uses["scratch"], 60 * GIB, delta=64 * 890)

    def test_scratch_does_not_grow_with_the_context(self):
        short, long = (plan(context_length=length)[1].device_bytes["scratch"] for length in (2**16, 2**20))
        self.assertEqual(short, long)

    def test_what_cannot_fit_is_refused_with_the_figures(self):
        with self.assertRaisesRegex(StartupError, r"weights 475\.\d+ GiB.*78\.00 GiB to give"):
            plan(weights=475 * GIB)
        with self.assertRaisesRegex(StartupError, r"KV 82\.89 GiB.*--max-total-tokens"):
            plan(max_total_tokens=100_000_000)
        with self.assertRaisesRegex(StartupError, "--page-size 1 is not a multiple of the compression ratio 2"):
            plan(page_size=1)


if __name__ == "__main__":
    unittest.main()
