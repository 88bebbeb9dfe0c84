"""On a GPU, every placement of the Engram tables meets the released tier under graphs, and so do two eager ranks."""

import unittest

from testkit.fixtures import text_goldens
from testkit.registry import register_cuda_ci
from testkit.replies import DEVICE, PROMPT_LOGPROBS, assert_greedy_paths, assert_prompt_scores, request_for, serve
from testkit.tables import CONFIGS

register_cuda_ci(est_time=150, stage="base-b", runner_config="1-gpu-small")

GOLDENS = text_goldens("released")


@unittest.skipUnless(DEVICE == "cuda", "needs a GPU")
class TestReleasedTier(unittest.TestCase):
    def check(self, placement, *flags, graphs=True):
        with serve("--engram-config", CONFIGS[placement], *flags, dtype="bfloat16") as server:
            requests = [request_for(golden, **PROMPT_LOGPROBS) for golden in GOLDENS.values()]
            replies, log = server.post_together("/generate", requests), server.log()
        self.assertIn(f"placement {placement}:", log)
        self.assertNotIn("As a fallback", log)
        self.assertEqual("Capturing graphs" in log, graphs)
        assert_prompt_scores(self, GOLDENS.values(), replies)
        assert_greedy_paths(self, GOLDENS.values(), replies)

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
