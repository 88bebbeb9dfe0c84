"""What the scheduler reports of its work, against what the model's layers and tables were really given."""

import itertools
import re
import unittest
from collections import Counter

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.metrics import Metrics
from sgl_engram.frontend.status_log import status_line
from sgl_engram.protocol.messages import Load, Ready
from testkit.drafts import DRAFTS
from testkit.fixtures import text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=5, suite="base-a-test-cpu")


class TestWorkCounts(unittest.TestCase):
    def test_lookups_and_rows(self):
        seen = Counter()

        def watch(ops):
            def engram_gather(codes, scales, rows, *rest):
                seen["lookups"] += rows.numel()
                return gather(codes, scales, rows, *rest)

            gather, ops.engram_gather = ops.engram_gather, engram_gather
            return ops

        flags = DRAFTS | {"max_stored_windows": 0}
        server = InProcess(wrap_ops=watch, device="cpu", dtype="float32", chunked_prefill_size=128, **flags)
        model, layers = server.runner.model, server.config.num_layers

        def counting(stage):
            def run(carry, step):
                seen["layer rows"] += int((step.rows.positions < 300).sum())  # the prompt's
                return stage(carry, step)

            return run

        model.stages[1:] = map(counting, model.stages[1:])
        seen.clear()
        prompt = max((golden.input_ids for golden in text_goldens().values()), key=len)[:300]
        server.generate(prompt, 9)
        cold = server.scheduler.load()
        self.assertEqual((cold.num_prefilled_tokens, cold.num_replayed_tokens, cold.num_generated_tokens), (300, 0, 9))
        self.assertEqual(cold.num_layer_rows + cold.num_skipped_layer_rows, 300 * layers)
        self.assertTrue(cold.num_skipped_layer_rows and cold.num_verifies)

        hit = server.generate(prompt, 2)
        load = server.scheduler.load()
        self.assertEqual((hit.cached_tokens, load.num_prefilled_tokens), (256, 300 + 44))
        self.assertTrue(0 < load.num_replayed_tokens <= 256)
        self.assertEqual((load.num_table_lookups, load.num_layer_rows), (seen["lookups"], seen["layer rows"]))

    def test_the_metrics_follow_the_schedulers_totals(self):
        metrics = Metrics(ServerArgs(), Ready("cpu", 1000, 8, {}))
        fields = {
            "engram_lookups": "num_table_lookups",
            "replayed_tokens": "num_replayed_tokens",
            "prefill_skipped_layer_rows": "num_skipped_layer_rows",
            "num_transfer_finished_reqs": "num_finished_handoffs",
            "transfer_bytes": "handoff_bytes",
        }
        for start in (1, 10, 10):
            totals = dict(zip(fields.values(), itertools.count(start)))
            text = metrics.render(Load(0, 0, 0, 0, 0, False, **totals)).decode()
            shown = dict(re.findall(r"(?m)^sglang:(\w+)_total\{.*\} (.*)$", text))
            self.assertEqual({field: float(shown[name]) for name, field in fields.items()}, totals)

    def test_the_status_line_shows_what_cached_experts_have_cost_since_the_last(self):
        before = Load(0, 0, 0, 0, 0, False, num_expert_hits=500, num_expert_misses=500, expert_host_bytes=10**9)
        now = Load(0, 0, 0, 0, 0, False, num_expert_hits=590, num_expert_misses=510, expert_host_bytes=6 * 10**9)
        self.assertRegex(status_line(before, now, 2.0, 1000), r"experts 90\.0% hit with 2\.50 GB/s from the host$")

    def test_the_status_line(self):
        before = Load(0, 0, 0, 0, 0, False, num_prefilled_tokens=100, num_verifies=10, num_verified_tokens=10)
        gains = {"num_prefilled_tokens": 900, "num_generated_tokens": 50, "num_retractions": 1}
        now = Load(3, 2, 250, 100, 0, False, num_verifies=30, num_verified_tokens=60, **gains)
        self.assertEqual(
            status_line(before, now, 2.0, 1000),
            "Status: running 3, waiting 2, KV 25% used and 10% cached, prefill 400 tok/s, decode 25 tok/s, "
            "accept length 2.50, retractions 1",
        )


if __name__ == "__main__":
    unittest.main()
