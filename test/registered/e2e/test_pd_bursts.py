"""A full queue of samples passes through a pair at once, and none is lost."""

import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sgl_engram.disaggregation.connection import SILENCE_S
from testkit.fleet import Pair, half, start_together, wait_until_idle
from testkit.processes import children, wait_until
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

    def test_3000_waiting_requests_share_one_connection(self):
        pair = Pair(*start_together(self.enterContext, half("prefill"), half("decode")))
        request = {"input_ids": [[5], [6], [7]], "sampling_params": {"n": 1000, "max_new_tokens": 1}}
        pair.prefill.post("/pause_generation", {"mode": "in_place"})
        with ThreadPoolExecutor(1) as pool:
            pool.submit(pair.both, "/generate", request)
            try:
                wait_until(lambda: pair.prefill.load()["num_handoffs"] == pair.decode.load()["num_handoffs"] == 3000)
                time.sleep(2 * SILENCE_S)
                (scheduler,) = children(pair.decode.process.pid)
                self.assertLess(len(list(Path(f"/proc/{scheduler}/fd").iterdir())), 100)
                self.assertEqual(pair.decode.load()["num_handoffs"], 3000)
            finally:
                for server in (pair.decode, pair.prefill):
                    server.post("/abort_request", {"abort_all": True})
        wait_until_idle(pair.prefill, pair.decode)


if __name__ == "__main__":
    unittest.main()
