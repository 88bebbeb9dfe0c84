"""A short run of the soak: every kind of request at once, on a pool that is too small for them."""

import unittest

from benchmark.soak import FLAGS, TOKENS_PER_SLOT, Tally, send_part
from benchmark.soak_requests import Requests
from testkit.registry import register_cpu_ci
from testkit.replies import serve

register_cpu_ci(est_time=75, suite="base-b-test-cpu")


class TestSoak(unittest.TestCase):
    def test_no_reply_is_wrong_or_lost_and_the_pools_end_idle(self):
        with serve(*FLAGS, tokens=32 * TOKENS_PER_SLOT, slots=32) as server:
            requests, tally = Requests(server, exact=True), Tally()
            send_part(server, requests, tally, range(100), concurrency=32)
        self.assertEqual(tally.failures, [])
        self.assertEqual(set(tally.counts), {*requests.kinds, "hits", "retracted", "speculated"})


if __name__ == "__main__":
    unittest.main()
