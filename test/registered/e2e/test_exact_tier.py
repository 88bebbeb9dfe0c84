"""In float32 every text prompt gets the reference's answer, however the scheduler cuts and mixes the work."""

import unittest

from testkit.fixtures import text_goldens
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import DEVICE, PROMPT_LOGPROBS, check_alone, check_together, fresh_salt, serve

register_cpu_ci(est_time=110, suite="base-b-test-cpu")
register_cuda_ci(est_time=120, stage="base-b", runner_config="1-gpu-small")

GOLDENS = list(text_goldens().values())


@nightly_on_cpu("test_each_prompt_alone")
class TestUnlimitedChunks(unittest.TestCase):
    FLAGS = ("--chunked-prefill-size", -1)
    SLOTS = 16

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve(*cls.FLAGS, slots=cls.SLOTS))

    def test_each_prompt_alone(self):
        for golden in GOLDENS:
            with self.subTest(golden.name):
                check_alone(self.server, golden, **PROMPT_LOGPROBS, **fresh_salt())

    def test_all_prompts_at_once(self):
        check_together(self.server, GOLDENS, **PROMPT_LOGPROBS, **fresh_salt())

    def test_all_prompts_at_once_with_rows_skipped(self):
        check_together(self.server, GOLDENS, **fresh_salt())


@nightly_on_cpu("test_each_prompt_alone", "test_all_prompts_at_once")
class TestChunksOf64WithoutOverlap(TestUnlimitedChunks):
    FLAGS = ("--chunked-prefill-size", 64, "--disable-overlap-schedule")


@nightly_on_cpu("test_each_prompt_alone", "test_all_prompts_at_once_with_rows_skipped")
class TestChunksOf7(TestUnlimitedChunks):
    FLAGS = ("--chunked-prefill-size", 7)


@nightly_on_cpu("test_each_prompt_alone", "test_all_prompts_at_once")
class TestTwoSlots(TestUnlimitedChunks):
    FLAGS = ("--chunked-prefill-size", 64, "--disable-radix-cache")
    SLOTS = 2


@unittest.skipUnless(DEVICE == "cuda", "a CPU is always eager")
class TestEager(TestUnlimitedChunks):
    FLAGS = ("--chunked-prefill-size", 64, "--disable-cuda-graph")


if __name__ == "__main__":
    unittest.main()
