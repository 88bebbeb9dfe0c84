"""The exact tier, however the ranks divide the model. On one GPU they share it through gloo."""

import os
import signal
import unittest

from testkit.fixtures import text_goldens
from testkit.processes import children, is_running, wait_until
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import (
    PROMPT_LOGPROBS,
    ROUTING,
    assert_exact,
    check_alone,
    check_together,
    fresh_salt,
    request_for,
    serve,
    shortened,
    small_server,
)
from testkit.server import launch_second_machine, two_machines

register_cpu_ci(est_time=90, suite="base-b-test-cpu")

GOLDENS = {name: shortened(golden, 6) for name, golden in text_goldens().items()}
MIXED = [GOLDENS[name] for name in ("len1", "len33", "len301")]


@nightly_on_cpu("test_tp_4")
class TestTensorAndExpertParallelism(unittest.TestCase):
    def check(self, *flags):
        with serve(*flags, "--chunked-prefill-size", 200) as server:
            check_together(server, MIXED, **PROMPT_LOGPROBS)
            self.assertEqual(check_alone(server, GOLDENS["len300"])["cached_tokens"], 128)

    def test_tp_4(self):
        self.check("--tp-size", 4)

    def test_tp_2_ep_2(self):
        self.check("--tp-size", 2, "--ep-size", 2)

    def test_a_size_that_does_not_divide_the_model_is_refused(self):
        with self.assertRaisesRegex(AssertionError, r"--tp-size of \[1, 2, 4\] divides it"), serve("--tp-size", 3):
            pass


class TestDataParallelAttention(unittest.TestCase):
    FLAGS = ("--tp-size", 2, "--dp-size", 2, "--enable-dp-attention", "--ep-size", 2)

    @classmethod
    def setUpClass(cls):
        flags = (*cls.FLAGS, "--enable-return-routed-experts", "--chunked-prefill-size", 500)
        cls.server = cls.enterClassContext(serve(*flags))

    def test_either_group_may_be_idle(self):
        salt = fresh_salt()
        for group, cached in [(0, 0), (1, 0), (1, 256)]:
            info = check_alone(self.server, GOLDENS["len300"], routed_dp_rank=group, **salt)
            self.assertEqual(info["cached_tokens"], cached)

    def test_uneven_groups_with_routing_beside_trimmed_rows(self):
        """The first chunks of `len700` end at the last KV source, while the other group runs every layer."""
        cases = [("len700", 0, {}), ("len301", 1, ROUTING), ("len2", 1, ROUTING), ("len17", 0, PROMPT_LOGPROBS)]
        requests = [
            request_for(GOLDENS[name], routed_dp_rank=group, **asks, **fresh_salt()) for name, group, asks in cases
        ]
        for (name, *_), request, reply in zip(
            cases, requests, self.server.post_together("/generate", requests), strict=True
        ):
            assert_exact(reply, request, GOLDENS[name])

    def test_a_conversation_returns_to_the_group_that_has_its_prefix(self):
        salt = fresh_salt()
        check_alone(self.server, GOLDENS["len300"], routed_dp_rank=1, **salt)
        self.assertEqual(check_alone(self.server, GOLDENS["len300"], **salt)["cached_tokens"], 256)

    def test_requests_are_spread_and_commands_reach_every_group(self):
        def cached_tokens():
            return self.server.load()["num_cached_tokens"]

        self.server.post("/flush_cache")
        request = request_for(GOLDENS["len300"])
        request["sampling_params"] |= {"n": 6, "max_new_tokens": 2}  # too many for the group that has the prefix
        self.server.post("/generate", request)
        self.assertEqual(cached_tokens(), 2 * 256)
        self.server.post("/flush_cache")
        self.assertEqual(cached_tokens(), 0)


class TestGroupsOfTwo(unittest.TestCase):
    def test_tp_4_dp_2_ep_2(self):
        with serve("--tp-size", 4, "--attn-dp-size", 2, "--ep-size", 2, "--enable-return-routed-experts") as server:
            check_together(server, MIXED, **ROUTING)


class TestTwoMachines(unittest.TestCase):
    def start_second_machine(self, *flags):
        shared = two_machines()
        second, self.log_path = self.enterContext(launch_second_machine(*small_server(), *shared, *flags))
        return second, shared

    def test_they_serve_together_and_end_together(self):
        second, shared = self.start_second_machine()
        with serve(*shared) as server:
            check_together(server, MIXED, **PROMPT_LOGPROBS)
            (own_rank,), (other_rank,) = children(server.process.pid), children(second.pid)
            os.kill(other_rank, signal.SIGKILL)
            self.assertEqual((second.wait(30), server.process.wait(30)), (1, 1))
            wait_until(lambda: not is_running(own_rank))

    def test_the_second_ends_with_one_line_when_the_first_is_stopped(self):
        second, shared = self.start_second_machine()
        with serve(*shared) as server:
            server.process.terminate()
            self.assertEqual((server.process.wait(60), second.wait(60)), (0, 1))
        self.assertNotIn("Traceback", log := self.log_path.read_text())
        self.assertRegex(log, r"error: Another rank has stopped or cannot be reached \(.*\)\.\n\Z")

    def test_differing_settings_are_refused(self):
        second, shared = self.start_second_machine("--page-size", "8")
        with self.assertRaisesRegex(AssertionError, "given different --page-size"), serve(*shared):
            pass
        self.assertEqual(second.wait(30), 1)


if __name__ == "__main__":
    unittest.main()
