"""What a server with cached experts reports, and the benchmark of them at a tiny size."""

import base64
import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np

from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import check_together, serve, shortened
from testkit.server import launch_server

register_cpu_ci(est_time=30, suite="base-b-test-cpu")

TEXT = json.loads((TINY_CHECKPOINT / "config.json").read_text())["text_config"]
LAYERS, EXPERTS, TOP_K = (TEXT[key] for key in ("num_hidden_layers", "n_routed_experts", "num_experts_per_tok"))


@nightly_on_cpu("test_the_benchmark_forces_its_routes", "test_ranks_that_count_their_misses_choose_the_same_drafts")
class TestCachedExpertsServed(unittest.TestCase):
    def test_the_metrics_count_the_experts_that_were_routed_to(self):
        config = json.dumps({"placement": "disk", "gpu_experts": 2 * EXPERTS})
        flags = "--expert-config", config, "--enable-metrics", "--enable-return-routed-experts", "--device=cpu"
        with launch_server(*flags, "--disable-overlap-schedule") as server:
            body = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 6, "ignore_eos": True}}
            reply = server.post("/generate", body | {"return_routed_experts": True})
            text, log = server.request("GET", "/metrics").body.decode(), server.log()
        routes = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
        prompt, decodes = np.split(routes.reshape(-1, LAYERS, TOP_K), [3])
        needed = sum(len(np.unique(prompt[:, layer])) for layer in range(LAYERS)) + decodes.size
        shown = {
            name: float(value) for name, value in re.findall(r"^sglang:expert_(\w+)\{.*\} (\S+)", text, re.MULTILINE)
        }
        hits, misses = shown["cache_hits_total"], shown["cache_misses_total"]
        self.assertEqual(hits + misses, needed)
        self.assertGreater(min(hits, misses), 0)
        self.assertAlmostEqual(shown["cache_hit_rate"], hits / needed)
        stored = 3 * TEXT["hidden_size"] * TEXT["moe_intermediate_size"] * 17 // 32
        self.assertEqual((shown["disk_bytes_total"], shown["host_bytes_total"]), (misses * stored, 0))
        self.assertIn(f"{2 * EXPERTS} are cached on its device, 0 are in host memory", log)

    def test_ranks_that_count_their_misses_choose_the_same_drafts(self):
        config = json.dumps({"placement": "disk", "gpu_experts": 3 * EXPERTS, "host_experts": 3 * EXPERTS})
        with serve("--tp-size=2", "--speculative-algorithm=DSPARK", "--expert-config", config) as server:
            check_together(server, [shortened(text_goldens()[name], 24) for name in ("len2", "len33")])

    def test_the_benchmark_forces_its_routes(self):
        """Every token takes the same routes here, so that nothing may miss."""
        with tempfile.TemporaryDirectory() as folder:
            routes, output = Path(folder, "routes.npy"), Path(folder, "figures.json")
            np.save(routes, np.tile(np.arange(TOP_K, dtype=np.int16), (200, LAYERS, 1)))
            options = ["--model", TINY_CHECKPOINT, "--routes", routes, "--output", output, "--resident-ms=1"]
            options += ["--prompts", "40", "90", "8", "--tokens=8", "--warm-tokens=4", "--device=cpu"]
            config = json.dumps({"gpu_experts": max(LAYERS * TOP_K, EXPERTS)})
            subprocess.run(
                [sys.executable, "-m", "benchmark.cached_experts", *options, "--expert-config", config], check=True
            )
            figures = json.loads(output.read_text())
        self.assertEqual((figures["misses_a_token"], figures["turn_reached"]), (0, LAYERS * TOP_K))
        self.assertGreater(figures["prompt_90_s"], 0)


if __name__ == "__main__":
    unittest.main()
