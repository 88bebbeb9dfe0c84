"""The exact tier holds with a cache of experts, whatever its size and wherever the others are."""

import json
import unittest

from testkit.fixtures import text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci
from testkit.replies import (
    DEVICE,
    PROMPT_LOGPROBS,
    ROUTING,
    assert_close,
    check_alone,
    check_together,
    serve,
    shortened,
)

register_cpu_ci(est_time=60, suite="base-b-test-cpu")

GOLDENS = [shortened(text_goldens()[name], 6) for name in ("len2", "len33")]
QUARTER, SMALLEST = 36, 12  # of 12 layers of 12 experts
DRAFTS = {"speculative_algorithm": "dspark", "speculative_verify": "static"}


def from_host(slots):
    return json.dumps({"placement": "cpu", "gpu_experts": slots})


def from_disk(slots, records):
    return json.dumps({"placement": "disk", "gpu_experts": slots, "host_experts": records})


class TestOneRank(unittest.TestCase):
    def test_every_size_and_source(self):
        configs = [from_host(QUARTER), from_host(SMALLEST), from_disk(QUARTER, 40), from_disk(SMALLEST, 0)]
        for config, flags in [(config, flags) for config in configs for flags in ({}, DRAFTS)]:
            with self.subTest(config, **flags):
                engine = InProcess(device=DEVICE, dtype="float32", expert_config=config, **flags)
                replies = [engine.submit(golden.input_ids, 6) for golden in GOLDENS]
                engine.drain()
                for reply, golden in zip(replies, GOLDENS, strict=True):
                    self.assertEqual(reply.tokens, golden.greedy_ids)
                    assert_close(reply.logprobs, golden.greedy_logprobs, golden.name)


class TestTwoRanks(unittest.TestCase):
    DRAFTS = ("--speculative-algorithm", "DSPARK", "--speculative-verify", "static")

    def test_halves_of_experts_from_the_host(self):
        with serve("--tp-size", 2, "--expert-config", from_host(QUARTER), "--page-size", 16) as server:
            check_together(server, GOLDENS, **PROMPT_LOGPROBS)
            self.assertEqual(check_alone(server, GOLDENS[1])["cached_tokens"], 32)

    def test_halves_of_experts_from_disk_with_drafts(self):
        with serve("--tp-size", 2, "--expert-config", from_disk(SMALLEST, 30), *self.DRAFTS) as server:
            check_together(server, GOLDENS, **PROMPT_LOGPROBS)

    def test_whole_experts_from_disk_with_an_idle_group(self):
        layout = ("--tp-size", 2, "--ep-size", 2, "--attn-dp-size", 2, "--enable-return-routed-experts")
        with serve(*layout, "--expert-config", from_disk(SMALLEST // 2, 20)) as server:
            check_alone(server, GOLDENS[1], routed_dp_rank=1, **ROUTING)
            check_together(server, GOLDENS, **PROMPT_LOGPROBS)


if __name__ == "__main__":
    unittest.main()
