"""A full queue of samples passes through a pair at once, and none is lost."""

import time
import unittest

from testkit.fleet import Pair, half, start_together, wait_until_idle
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=300, suite="base-b-test-cpu", nightly=True)

PROMPTS, SAMPLES = 16, 1024


class TestBurst(unittest.TestCase):
    def test_16384_samples_at_once(self):
        pair = Pair(
            *start_together(self.enterContext, *(half(mode, slots=128, tokens=16384) for mode in ("prefill", "decode")))
        )
        sampling = {"n": SAMPLES, "max_new_tokens": 2, "temperature": 0, "ignore_eos": True}
        request = {"input_ids": [[5 + index] for index in range(PROMPTS)], "sampling_params": sampling}
        alone = pair.post("/generate", request | {"sampling_params": sampling | {"n": 1}})
        began = time.monotonic()
        replies = pair.post("/generate", request)
        print(f"{len(replies)} samples in {time.monotonic() - began:.0f} s")
        expected = [reply["output_ids"] for reply in alone for _ in range(SAMPLES)]
        self.assertEqual(sum(reply["output_ids"] == ids for reply, ids in zip(replies, expected, strict=True)), 16384)
        wait_until_idle(pair.prefill, pair.decode)


if __name__ == "__main__":
    unittest.main()
