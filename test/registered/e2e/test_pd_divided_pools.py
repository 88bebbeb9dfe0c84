"""KV that the ranks divide by head travels between servers of different sizes."""

import tempfile
import unittest

from testkit import fleet
from testkit.registry import register_cpu_ci
from testkit.replies import check_alone, check_together, serve
from testkit.tiny_llama import prompt, write_llama
from testkit.transformers_oracle import golden_from

register_cpu_ci(est_time=20, suite="base-b-test-cpu")


class TestDividedPools(unittest.TestCase):
    def test_from_four_ranks_that_share_two_heads_to_two_ranks(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        model = write_llama(folder)
        goldens = [golden_from(model, prompt(length), 5) for length in (1, 37, 90)]
        first = ("--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", 0, "--tp-size", 4)
        prefill = serve(*first, "--page-size", 8, "--chunked-prefill-size", 32, model=folder)
        decode = serve("--disaggregation-mode", "decode", "--tp-size", 2, model=folder)
        pair = fleet.Pair(*fleet.start_together(self.enterContext, prefill, decode))
        check_together(pair, goldens)
        self.assertEqual(check_alone(pair, goldens[-1])["cached_tokens"], 88)
        fleet.wait_until_idle(pair.prefill, pair.decode)


if __name__ == "__main__":
    unittest.main()
