"""On a GPU, every placement of the Engram tables meets the released tier under graphs, and so do two eager ranks."""

import unittest

import numpy as np

from testkit.fixtures import text_goldens, tolerances
from testkit.registry import register_cuda_ci
from testkit.replies import DEVICE, PROMPT_LOGPROBS, output_logprobs, prompt_logprobs, request_for, serve
from testkit.tables import CONFIGS

register_cuda_ci(est_time=150, stage="base-b", runner_config="1-gpu-small")

GOLDENS = text_goldens("released")
LIMITS = tolerances("released")


@unittest.skipUnless(DEVICE == "cuda", "needs a GPU")
class TestReleasedTier(unittest.TestCase):
    def check(self, placement, *flags, graphs=True):
        with serve("--engram-config", CONFIGS[placement], *flags, dtype="bfloat16") as server:
            requests = [request_for(golden, **PROMPT_LOGPROBS) for golden in GOLDENS.values()]
            replies, log = server.post_together("/generate", requests), server.log()
        self.assertIn(f"placement {placement}:", log)
        self.assertNotIn("As a fallback", log)
        self.assertEqual("capturing graphs" in log, graphs)
        errors = {"long": [], "short": [], "decoded": []}
        for golden, reply in zip(GOLDENS.values(), replies, strict=True):
            errors[golden.group].extend(prompt_logprobs(reply, golden.input_ids) - golden.next_logprobs)
            same = [ours == theirs for ours, theirs in zip(reply["output_ids"], golden.greedy_ids, strict=True)]
            fork = [*same, False].index(False)
            if not all(same):
                self.assertLessEqual(golden.greedy_margins[fork], LIMITS["greedy_fork_margin"], golden.name)
            errors["decoded"].extend(output_logprobs(reply)[:fork] - golden.greedy_logprobs[:fork])
        for group, limit in [("long", "long"), ("short", "short"), ("decoded", "long")]:
            self.assertLessEqual(np.abs(errors[group]).mean(), LIMITS[limit], group)

    def test_shared(self):
        self.check("shared")

    def test_per_rank(self):
        self.check("per_rank")

    def test_file(self):
        self.check("file")

    def test_two_eager_ranks_with_device_shards(self):
        self.check("gpu", "--tp-size", 2, "--disable-cuda-graph", graphs=False)

    def test_two_eager_ranks_with_one_host_copy(self):
        self.check("shared", "--tp-size", 2, "--disable-cuda-graph", graphs=False)


if __name__ == "__main__":
    unittest.main()
