"""A short run of the soak: every kind of request at once, on a pool that is too small for them."""

import unittest

from benchmark.soak import FLAGS, TOKENS_PER_SLOT, Tally, send_part
from benchmark.soak_requests import Requests
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import DEVICE, serve

register_cpu_ci(est_time=75, suite="base-b-test-cpu")
register_cuda_ci(est_time=90, stage="base-b", runner_config="1-gpu-small")


class TestSoak(unittest.TestCase):
    def test_no_reply_is_wrong_or_lost_and_the_pools_end_idle(self):
        with serve(*FLAGS, tokens=32 * TOKENS_PER_SLOT, slots=32) as server:
            requests, tally = Requests(server, exact=True), Tally()
            send_part(server, requests, tally, range(100), concurrency=32)
        self.assertEqual(tally.failures, [])
        self.assertEqual(set(tally.counts), {*requests.kinds, "hits", "retracted", "speculated"})

    @unittest.skipUnless(DEVICE == "cuda", "only the GPU's kernels promise this")
    def test_every_reply_has_the_bits_of_a_lone_run(self):
        with serve(*FLAGS, dtype="bfloat16", tokens=64 * TOKENS_PER_SLOT, slots=64) as server:
            requests, tally = Requests(server, exact=False, same_bits=True), Tally()
            send_part(server, requests, tally, range(1000), concurrency=64)
        self.assertEqual(tally.failures[:3], [])


if __name__ == "__main__":
    unittest.main()
