"""Who is admitted when, and how much work the scheduler does to decide that."""

import sys
import unittest

from sgl_engram.protocol.messages import Cancel
from sgl_engram.scheduler.waiting_queue import MAX_OVERTAKEN
from testkit.hash_server import HashServer, admissions, prompt
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=6, suite="base-a-test-cpu")


class TestOrder(unittest.TestCase):
    def test_a_flood_of_higher_priorities_passes_no_request_more_often_than_the_bound(self):
        for policy in ("fcfs", "lpm"):
            server, old = HashServer(slots=1, schedule_policy=policy), 150
            for number in range(old + 2 * MAX_OVERTAKEN):
                server.submit([1], 0, priority=number >= old)
            server.scheduler.handle(Cancel([old - 1, 0]))
            server.drain()
            self.assertEqual(admissions(server)[MAX_OVERTAKEN:][: old - 2], list(range(1, old - 1)))

    def test_priorities_count_again_once_the_old_requests_are_served(self):
        server = HashServer(slots=1)
        for priority in [0, *[1] * MAX_OVERTAKEN, 0, 1]:
            server.submit([1], 0, priority=priority)
        server.drain()
        self.assertEqual(admissions(server)[-3:], [0, MAX_OVERTAKEN + 2, MAX_OVERTAKEN + 1])

    def test_short_requests_keep_passing_a_long_prompt_that_another_waits_for(self):
        for second in (prompt(0, 4000), prompt(1, 4000)):  # for its pages, or for its turn
            with self.subTest(same=second[0] == 0):
                server = HashServer(pages=2100, slots=8, chunk=4, context=5000)
                server.runner.skip_model()
                long = [server.submit(ids, 1) for ids in (prompt(0, 4000), second)]
                for _ in range(MAX_OVERTAKEN + 20):
                    short = server.submit([2], 1)
                    server.step()
                    server.step()
                    self.assertEqual((len(short.tokens), long[0].tokens), (1, []))
                server.drain()
                self.assertEqual([len(reply.tokens) for reply in long], [1, 1])

    def test_short_requests_stop_passing_an_overdue_one_that_lacks_memory(self):
        server = HashServer(pages=1100, slots=8, chunk=4, context=5000)
        server.runner.skip_model()
        for first in range(2):
            server.submit(prompt(first, 4000), 1)
        for _ in range(MAX_OVERTAKEN + 20):
            server.submit([2], 1)
            server.step()
        self.assertEqual(sum(len(reply.tokens) for reply in server.replies.values()), MAX_OVERTAKEN)
        server.drain()
        self.assertTrue(all(reply.tokens for reply in server.replies.values()))

    def test_another_client_waits_for_a_sample_or_two_of_a_batch(self):
        for policy in ("fcfs", "lpm"):
            for steps in (0, 50):
                server = HashServer(slots=1, schedule_policy=policy)
                for index in range(100):
                    server.submit(prompt(0, 9), 0, batch_index=index)
                for _ in range(steps):
                    server.step()
                before = len(admissions(server))
                server.submit(prompt(1, 9), 0)
                server.drain()
                self.assertLessEqual(admissions(server).index(100) - before, 3)

    def test_two_batches_take_turns_and_single_requests_keep_their_order(self):
        server = HashServer(slots=1)
        for index in [*range(4), *range(4), 0, 0]:
            server.submit([1], 0, batch_index=index)
        server.drain()
        self.assertEqual(admissions(server), [0, 4, 8, 9, 1, 5, 2, 6, 3, 7])


class TestWork(unittest.TestCase):
    """Counts the lines of Python that run in the scheduler and the cache. The model's part is left out."""

    def busiest_step(self, pages, arrive_late):
        length, lines = 4 * pages + 1, 0
        server = HashServer(pages=pages + 400, slots=16, chunk=length, context=2 * length, schedule_policy="lpm")
        server.runner.skip_model()

        def trace(frame, event, _):
            nonlocal lines
            lines += 1
            return trace if "sgl_engram" in frame.f_code.co_filename else None

        server.submit(prompt(0, length), 1)
        if arrive_late:
            server.drain()
        replies = [server.submit(prompt(0, length) + [number % 4], 2) for number in range(128)]
        counts = []
        while server.scheduler.busy:
            lines = 0
            sys.settrace(trace)
            try:
                server.step()
            finally:
                sys.settrace(None)
            counts.append(lines)
        self.assertEqual({reply.cached_tokens for reply in replies}, {length - 1})
        return max(counts), sum(counts)

    def test_longest_prefix_first_does_not_cost_more_with_the_prefix(self):
        for arrive_late in (True, False):
            with self.subTest(arrive_late=arrive_late):
                short, long = (self.busiest_step(pages, arrive_late) for pages in (100, 10_000))
                self.assertLess(long[0], 1.25 * short[0])
                self.assertLess(long[1], 1.05 * short[1])


if __name__ == "__main__":
    unittest.main()
