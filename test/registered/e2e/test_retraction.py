"""A request that loses its memory half-way resumes to the same answer."""

import unittest

from testkit.fixtures import text_goldens
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import (
    PROMPT_LOGPROBS,
    ROUTING,
    assert_exact,
    check_alone,
    fresh_salt,
    generate_with_retraction,
    request_for,
    serve,
)

register_cpu_ci(est_time=95, suite="base-b-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

GOLDENS = text_goldens()
POOL = 352  # len301 and its reply fill all but two pages


@nightly_on_cpu("test_long_and_short_requests_outgrow_the_pool")
class TestSmallPool(unittest.TestCase):
    FLAGS = ()

    @classmethod
    def setUpClass(cls):
        flags = ("--page-size", 8, "--chunked-prefill-size", 64, "--enable-return-routed-experts", *cls.FLAGS)
        cls.server = cls.enterClassContext(serve(*flags, tokens=POOL))

    def check_crowd(self, names, **fields):
        """Queue the requests as one batch, so that they are admitted together and outgrow the pool."""
        goldens = [GOLDENS[name] for name in names]
        request = request_for(goldens[0], **fields, **fresh_salt())
        replies = self.server.post("/generate", request | {"input_ids": [golden.input_ids for golden in goldens]})
        for reply, golden in zip(replies, goldens, strict=True):
            assert_exact(reply, request, golden)
        self.assertGreater(sum(reply["meta_info"]["num_retractions"] for reply in replies), 0)

    def test_short_requests_outgrow_the_pool(self):
        self.check_crowd(["len1", "len2", "len3", "len17", "len31", "len32", "len33", "chat"] * 2)

    def test_long_and_short_requests_outgrow_the_pool(self):
        self.check_crowd(["len1", "len301", "len2", "len300", "len3"])

    def test_prompt_logprobs_and_routing_survive(self):
        self.check_crowd(["len1", "len301", "len2", "len17", "len33"], **PROMPT_LOGPROBS, **ROUTING)

    def test_a_pause_retracts_and_the_stream_goes_on(self):
        for name, flush in (("len300", False), ("len301", True), ("len1", True)):
            with self.subTest(name, flush=flush):
                request = request_for(GOLDENS[name], **fresh_salt())
                assert_exact(generate_with_retraction(self.server, request, flush), request, GOLDENS[name])

    def test_a_request_that_can_never_fit_is_refused_with_the_figures(self):
        response = self.server.request("POST", "/generate", request_for(GOLDENS["len700"]))
        self.assertEqual(response.status, 400)
        self.assertRegex(response.json()["error"]["message"], f"700.*{POOL}|{POOL}.*700")
        check_alone(self.server, GOLDENS["len3"])


@nightly_on_cpu(
    "test_a_pause_retracts_and_the_stream_goes_on",
    "test_long_and_short_requests_outgrow_the_pool",
    "test_prompt_logprobs_and_routing_survive",
)
class TestSmallPoolWithoutCacheOrOverlap(TestSmallPool):
    FLAGS = ("--disable-radix-cache", "--disable-overlap-schedule")


if __name__ == "__main__":
    unittest.main()
