"""A prefix hit changes `cached_tokens` and nothing else, whether it resumes from a stored window or by the cone."""

import itertools
import random
import unittest

from testkit.fixtures import golden_tensors, text_goldens
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import assert_close, check_alone, check_together, continued, greedy, serve, shortened

register_cpu_ci(est_time=170, suite="base-b-test-cpu")
register_cuda_ci(est_time=80, stage="base-b", runner_config="1-gpu-small")

WHOLE = text_goldens()
BRIEF = {name: shortened(golden, 6) for name, golden in WHOLE.items()}


def check_turns(server, page, lengths):
    """Send these prefixes of len700 in turn. Each hits what the longest so far has cached, and is exact."""
    ids, best = WHOLE["len700"].input_ids, golden_tensors()["len700.top_logprobs"].double().numpy()
    for length, longest in zip(lengths, itertools.accumulate(lengths, max, initial=0)):
        meta_info = server.post("/generate", greedy(ids[:length], 1, top_logprobs_num=8))["meta_info"]
        scores = [entry[0] for entry in meta_info["output_top_logprobs"][0]]
        assert_close(scores, best[length - 1], f"top logprobs after {length} tokens")
        cached_tokens = meta_info["cached_tokens"]
        assert cached_tokens == min(longest, length - 1) // page * page, f"{cached_tokens} of {length} were cached"


class TestStoredWindows(unittest.TestCase):
    FLAGS = ("--max-stored-windows", 8)
    PAGE = 8

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serve("--page-size", cls.PAGE, *cls.FLAGS))

    def setUp(self):
        self.server.post("/flush_cache")

    def cache(self, golden, shared, tail=1):
        """Run a prompt that follows the golden's for `shared` tokens and then goes its own way for `tail` more."""
        other = 100 if golden.input_ids[shared] != 100 else 101
        self.server.post("/generate", greedy(golden.input_ids[:shared] + [other] * tail, 1))

    def assert_hit(self, golden, shared, **fields):
        """The reply is exact, and every whole page of the `shared` tokens was a hit."""
        cached_tokens = check_alone(self.server, golden, **fields)["cached_tokens"]
        self.assertEqual(cached_tokens, shared - shared % self.PAGE)

    def test_long_hits(self):
        for shared in (256, 384, 640):
            with self.subTest(shared=shared):
                self.server.post("/flush_cache")
                self.cache(WHOLE["len700"], shared)
                self.assert_hit(WHOLE["len700"], shared)

    def test_hits_around_the_window_and_page_edges(self):
        for shared in (7, 8, 9, 30, 31, 32, 33, 34, 40, 96, 296, 299):
            with self.subTest(shared=shared):
                self.server.post("/flush_cache")
                self.cache(BRIEF["len300"], shared)
                self.assert_hit(BRIEF["len300"], shared)

    def test_a_repeat_runs_at_least_its_last_token(self):
        for name in ("len1", "len17", "len31", "len32", "len33", "len301"):
            with self.subTest(name):
                self.server.post("/flush_cache")
                self.assert_hit(BRIEF[name], 0)
                self.assert_hit(BRIEF[name], len(BRIEF[name].input_ids) - 1)

    def test_a_branch_in_mid_prefix_leaves_both_sides_intact(self):
        self.assert_hit(BRIEF["len300"], 0)
        self.assert_hit(BRIEF["len301"], 129)
        self.assert_hit(BRIEF["len300"], 299)
        self.assert_hit(BRIEF["len301"], 300)

    def test_a_hit_that_ends_beyond_one_stored_window_and_before_another(self):
        self.cache(BRIEF["len700"], 360)
        self.cache(BRIEF["len700"], 400, tail=50)
        self.assert_hit(BRIEF["len700"], 400)

    def test_turns_that_resume_from_what_earlier_hits_left(self):
        steps = random.Random(0).choices([-50, -9, 1, 7, 20, 33, 70], k=24)
        check_turns(self.server, self.PAGE, [min(380 + change, 700) for change in itertools.accumulate(steps)])

    def test_generated_tokens_are_cached(self):
        self.assert_hit(WHOLE["len300"], 0)
        self.assert_hit(continued(WHOLE["len300"], taken=29, new_tokens=3), 328)
        self.assert_hit(continued(WHOLE["len300"], taken=20, new_tokens=12), 319)

    def test_requests_in_flight_share_a_prefix(self):
        self.cache(BRIEF["len300"], 128)
        replies = check_together(self.server, [BRIEF["len300"], BRIEF["len301"]] * 3)
        self.assertGreaterEqual(min(reply["cached_tokens"] for reply in replies), 128)

    def test_cached_rows_are_run_again_for_their_logprobs(self):
        self.assert_hit(BRIEF["len300"], 0)
        for start in (0, 203):
            with self.subTest(start=start):
                cached_tokens = check_alone(self.server, BRIEF["len300"], logprob_start_len=start)["cached_tokens"]
                self.assertIn(cached_tokens, range(start - start % self.PAGE, start + 1))
        self.assert_hit(BRIEF["len300"], 299)

    def test_only_an_equal_salt_hits(self):
        golden = BRIEF["len33"]
        for salt, shared in (("a", 0), ("b", 0), (None, 0), ("a", 32), ("b", 32), (None, 32)):
            self.assert_hit(golden, shared, cache_salt=salt)

    def test_a_flush_forgets_everything(self):
        self.assert_hit(BRIEF["len33"], 0)
        self.assert_hit(BRIEF["len33"], 32)
        self.server.post("/flush_cache")
        self.assert_hit(BRIEF["len33"], 0)


@nightly_on_cpu(
    "test_a_branch_in_mid_prefix_leaves_both_sides_intact",
    "test_a_repeat_runs_at_least_its_last_token",
    "test_turns_that_resume_from_what_earlier_hits_left",
)
class TestCone(TestStoredWindows):
    FLAGS = ("--max-stored-windows", 0)


@nightly_on_cpu(
    "test_a_branch_in_mid_prefix_leaves_both_sides_intact",
    "test_a_repeat_runs_at_least_its_last_token",
    "test_hits_around_the_window_and_page_edges",
    "test_cached_rows_are_run_again_for_their_logprobs",
    "test_long_hits",
)
class TestSmallestPagesInChunksWithoutOverlap(TestStoredWindows):
    FLAGS = ("--max-stored-windows", 1, "--chunked-prefill-size", 75, "--disable-overlap-schedule")
    PAGE = 2


class TestPagesWiderThanTheWindow(unittest.TestCase):
    def test_a_window_stored_far_behind_the_end_of_its_prompt_is_whole(self):
        with serve("--page-size", 64, "--max-stored-windows", 8) as server:
            check_turns(server, 64, [448, 385, 700, 641, 512, 449, 64, 65])


if __name__ == "__main__":
    unittest.main()
