"""What the scheduler runs when, as seen from the batches that it launches."""

import unittest

from sgl_engram.protocol.messages import (
    Cancel,
    Continue,
    FlushCache,
    Pause,
    SetWeightVersion,
)
from testkit.hash_model import NAN_TOKEN
from testkit.hash_server import HashServer, admissions, prompt
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=5, suite="base-a-test-cpu")


class TestOrder(unittest.TestCase):
    def test_a_long_prefill_does_not_freeze_a_stream(self):
        server = HashServer(chunk=8, prefill_decode_interval=2)
        server.submit(prompt(0, 4), 50)
        server.step()
        server.submit(prompt(1, 24), 1)
        server.drain()
        modes = "".join("E" if batch.prefills else "D" for batch in server.runner.launched)
        self.assertEqual(modes[:11], "EDDEDDEDDED")

    def test_the_next_step_is_launched_before_results_are_read(self):
        for serial, tokens_after_three_steps in [(False, 2), (True, 3)]:
            server = HashServer(disable_overlap_schedule=serial)
            reply = server.submit(prompt(0, 4), 9)
            for _ in range(3):
                server.step()
            self.assertEqual((len(server.runner.launched), len(reply.tokens)), (3, tokens_after_three_steps))
            server.drain()
            self.assertEqual(len(server.runner.launched), 9)  # no step past the length limit

    def test_policies(self):
        for policy, order in [("fcfs", [0, 3, 1, 2]), ("lpm", [0, 3, 2, 1])]:
            server = HashServer(slots=1, schedule_policy=policy)
            server.submit(prompt(0, 20), 1)
            server.drain()
            server.submit(prompt(1, 20), 1)
            server.submit(prompt(0, 20), 1)
            server.submit(prompt(2, 20), 1, priority=1)
            server.drain()
            self.assertEqual(admissions(server), order)

    def test_a_full_pool_retracts_the_youngest(self):
        server = HashServer(pages=10)
        old, young = server.submit(prompt(0, 8), 28), server.submit(prompt(1, 8), 28)
        server.drain()
        self.assertEqual((old.retractions, young.retractions), (0, 1))
        self.assertEqual((len(old.tokens), len(young.tokens)), (28, 28))

    def test_a_full_pool_retracts_the_lowest_priority_first(self):
        server = HashServer(pages=10)
        old = server.submit(prompt(0, 8), 28)
        server.step()
        urgent = server.submit(prompt(1, 8), 28, priority=1)
        server.drain()
        self.assertEqual((old.retractions, urgent.retractions), (1, 0))
        self.assertEqual((len(old.tokens), len(urgent.tokens)), (28, 28))

    def test_a_cancelled_request_stops_at_once(self):
        for steps in range(8):
            server = HashServer(chunk=4)
            server.submit(prompt(0, 12), 9)
            for _ in range(steps):
                server.step()
            server.scheduler.handle(Cancel([0, 0, 99]))
            server.drain()
            self.assertEqual(len(server.runner.launched), steps)
            server.memory.check_idle()


class TestCaching(unittest.TestCase):
    def test_samples_of_one_prompt_prefill_it_once(self):
        server = HashServer(chunk=200)
        replies = [server.submit(prompt(0, 42), 2) for _ in range(4)]
        server.drain()
        extends = [batch for batch in server.runner.launched if batch.prefills]
        self.assertEqual([span.end - span.start for batch in extends for span in batch.prefills], [42, 2, 2, 2])
        self.assertEqual([reply.cached_tokens for reply in replies], [0, 40, 40, 40])

    def test_the_least_recently_used_prefix_goes_first(self):
        server = HashServer(pages=13, slots=1)
        cached = []
        for first in (0, 1, 0, 2, 0, 3, 0, 1):
            reply = server.submit(prompt(first, 17), 1)
            server.drain()
            cached.append(reply.cached_tokens)
        self.assertEqual(cached, [0, 0, 16, 0, 16, 0, 16, 0])

    def test_a_failed_request_is_not_cached_and_fails_alone(self):
        server = HashServer()
        bad, good = server.submit([*prompt(0, 16), NAN_TOKEN], 4), server.submit(prompt(1, 3), 4)
        server.drain()
        self.assertEqual((bad.finish.reason, good.finish.reason), ("error", "length"))
        again = server.submit(prompt(0, 16), 1)
        server.drain()
        self.assertEqual(again.cached_tokens, 0)

    def test_flushing_needs_running_requests_retracted(self):
        server = HashServer()
        reply = server.submit(prompt(0, 16), 9)
        server.step()
        server.command(Pause("in_place"))
        self.assertIn("1 requests are running", server.command(FlushCache()).error)
        server.command(Pause("retract"))
        self.assertIsNone(server.command(FlushCache()).error)
        server.drain()
        self.assertEqual(len(reply.tokens), 1)
        server.command(Continue())
        server.drain()
        self.assertEqual((len(reply.tokens), reply.retractions), (9, 1))

    def test_a_new_era_finds_nothing_of_the_old(self):
        server = HashServer()
        server.submit(prompt(1, 17), 1)
        survivor = server.submit(prompt(0, 17), 12)
        for _ in range(4):
            server.step()
        server.command(Pause("in_place"))
        queued = server.submit(prompt(0, 17), 1)
        self.assertEqual(server.command(SetWeightVersion("same weights", 0)).load.num_cached_tokens, 16)
        self.assertEqual(server.command(SetWeightVersion("new weights", 1)).load.num_cached_tokens, 0)
        server.command(Continue())
        server.drain()
        next_turn = server.submit(prompt(0, 17) + survivor.tokens, 1)
        server.drain()
        self.assertEqual((len(survivor.tokens), survivor.retractions, queued.cached_tokens), (12, 0, 0))
        self.assertEqual(next_turn.cached_tokens, 16)  # from `queued`, and none of the pages that the survivor wrote

    def test_a_request_that_is_retracted_in_a_new_era_starts_afresh(self):
        server = HashServer()
        server.submit(prompt(0, 17), 12)
        server.step()
        for command in (Pause("in_place"), SetWeightVersion("new weights", 1), Pause("retract"), Continue()):
            server.command(command)
        server.drain()
        self.assertEqual(server.runner.launched[1].spans[0].run.plan.cached, 0)

    def test_a_leak_is_noticed_when_idle(self):
        server = HashServer()
        server.memory.device.free.pop()
        with self.assertRaisesRegex(RuntimeError, "63 of 64 pages"):
            server.step()


if __name__ == "__main__":
    unittest.main()
