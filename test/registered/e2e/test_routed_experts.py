"""A request for routed experts gets every row of every layer, whatever rows the replay mode would skip."""

import unittest

from testkit.fixtures import text_goldens
from testkit.oracle import follow, tiny_model
from testkit.registry import nightly_on_cpu, register_cpu_ci, register_cuda_ci
from testkit.replies import (
    ROUTING,
    assert_exact,
    check_alone,
    generate_with_retraction,
    request_for,
    routed_experts,
    serve,
    shortened,
)

register_cpu_ci(est_time=90, suite="base-b-test-cpu")
register_cuda_ci(est_time=70, stage="base-b", runner_config="1-gpu-small")

GOLDENS = text_goldens()
ROWS = {"len300": 331, "len301": 332}
BRIEF = {name: shortened(GOLDENS[name], 4) for name in ROWS}


class TestExactReplay(unittest.TestCase):
    MODE = "exact"

    @classmethod
    def setUpClass(cls):
        flags = ("--enable-return-routed-experts", "--decoder-replay", cls.MODE, "--chunked-prefill-size", 200)
        cls.server = cls.enterClassContext(serve(*flags))

    def setUp(self):
        self.server.post("/flush_cache")

    def check_plain(self, reply, request, golden):
        if self.MODE == "bounded":
            golden = follow(tiny_model(), golden.input_ids, reply["output_ids"], bounded=True)
        assert_exact(reply, request, golden)
        self.assertIsNone(reply["meta_info"].get("routed_experts"))

    def test_all_rows_beside_a_plain_request(self):
        for name, neighbour in (("len300", "len301"), ("len301", "len300")):
            with self.subTest(name):
                self.server.post("/flush_cache")
                routed, plain = request_for(GOLDENS[name], **ROUTING), request_for(GOLDENS[neighbour])
                routed_reply, plain_reply = self.server.post_together("/generate", [routed, plain])
                self.assertEqual(len(routed_experts(routed_reply, GOLDENS[name])), ROWS[name])
                assert_exact(routed_reply, routed, GOLDENS[name])
                self.check_plain(plain_reply, plain, GOLDENS[neighbour])

    def test_all_rows_after_a_plain_request_cached_the_prompt(self):
        for name in ROWS:
            with self.subTest(name):
                self.server.post("/flush_cache")
                self.server.post("/generate", request_for(BRIEF[name]))
                check_alone(self.server, GOLDENS[name], **ROUTING)
                self.assertGreaterEqual(check_alone(self.server, BRIEF[name], **ROUTING)["cached_tokens"], 256)

    def test_a_repeat_and_a_branch_take_rows_from_the_cache(self):
        for name, cached_tokens in (("len300", 0), ("len300", 256), ("len301", 128), ("len301", 256)):
            self.assertEqual(check_alone(self.server, BRIEF[name], **ROUTING)["cached_tokens"], cached_tokens)

    def test_rows_from_a_given_position(self):
        for start in (299, 150, 1):
            with self.subTest(start=start):
                check_alone(self.server, BRIEF["len300"], **ROUTING, routed_experts_start_len=start)

    def test_all_rows_after_a_retraction(self):
        request = request_for(GOLDENS["len301"], **ROUTING)
        assert_exact(generate_with_retraction(self.server, request, flush=True), request, GOLDENS["len301"])


@nightly_on_cpu(
    "test_all_rows_after_a_plain_request_cached_the_prompt", "test_a_repeat_and_a_branch_take_rows_from_the_cache"
)
class TestBoundedReplay(TestExactReplay):
    MODE = "bounded"


@nightly_on_cpu()
class TestNoReplay(TestExactReplay):
    MODE = "off"


if __name__ == "__main__":
    unittest.main()
