"""In float32 the server equals the plain model on checkpoints that look nothing like v41-tiny."""

import unittest

from testkit.oracle import NARROW, POOLED, follow, make_golden, temporary_checkpoint
from testkit.plain_model import PlainModel
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import (
    PROMPT_LOGPROBS,
    ROUTING,
    assert_exact,
    check_alone,
    check_together,
    continued,
    fresh_salt,
    greedy,
    request_for,
    serve,
)

register_cpu_ci(est_time=55, suite="base-b-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

NEW_TOKENS = 10


class TestNarrowShape(unittest.TestCase):
    SHAPE = NARROW

    @classmethod
    def setUpClass(cls):
        cls.checkpoint = cls.enterClassContext(temporary_checkpoint(cls.SHAPE))
        cls.model = PlainModel(cls.checkpoint)
        lengths = (1, 3, cls.SHAPE.window - 1, cls.SHAPE.window + 1, 70, 171)  # the last outgrows the candidates
        cls.goldens = [make_golden(cls.model, length, NEW_TOKENS) for length in lengths]
        flags = ("--page-size", 8, "--chunked-prefill-size", 37, "--enable-return-routed-experts")
        cls.server = cls.enterClassContext(serve(*flags, model=cls.checkpoint, slots=4))

    def test_each_prompt_alone(self):
        for golden in self.goldens:
            with self.subTest(golden.name):
                check_alone(self.server, golden, **PROMPT_LOGPROBS, **ROUTING, **fresh_salt())

    def test_all_prompts_at_once_with_rows_skipped(self):
        check_together(self.server, self.goldens, **fresh_salt())

    def test_hits_with_and_without_a_stored_window(self):
        golden, salt = self.goldens[-1], fresh_salt()
        self.server.post("/generate", greedy(golden.input_ids[:140] + [2] * 20, 1, **salt))
        self.assertEqual(check_alone(self.server, golden, **salt)["cached_tokens"], 136)
        self.assertEqual(check_alone(self.server, golden, **salt)["cached_tokens"], 168)
        self.assertEqual(check_alone(self.server, continued(golden, 7, 3), **salt)["cached_tokens"], 176)

    def test_bounded_replay(self):
        requests = [request_for(golden) for golden in self.goldens]
        with serve("--decoder-replay", "bounded", "--chunked-prefill-size", 50, model=self.checkpoint) as server:
            replies = server.post_together("/generate", requests)
        for reply, request in zip(replies, requests):
            assert_exact(reply, request, follow(self.model, request["input_ids"], reply["output_ids"], bounded=True))


@nightly_on_cpu("test_bounded_replay")
class TestPooledShape(TestNarrowShape):
    SHAPE = POOLED


if __name__ == "__main__":
    unittest.main()
