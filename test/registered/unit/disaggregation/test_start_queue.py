"""Hand-offs that wait for staging start by priority, and neither a batch nor a low priority starves."""

import itertools
import unittest

from sgl_engram.disaggregation.start_queue import StartQueue
from sgl_engram.protocol.messages import Generate, SamplingParams
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=1, suite="base-a-test-cpu")


class TestStartQueue(unittest.TestCase):
    def setUp(self):
        self.queue, self.ids = StartQueue(), itertools.count()

    def add(self, **fields):
        self.queue.add(request := Generate(next(self.ids), [5], SamplingParams(1), **fields))
        return request.id

    def start(self):
        self.queue.start(number := self.queue.first())
        return number

    def start_beside_a_stream(self, count, **fields):
        """Another request comes for each that starts, so the queue is never without one."""
        return [(self.add(**fields), self.start())[1] for _ in range(count)]

    def test_priority_and_then_arrival(self):
        low, first, high, second = (self.add(priority=priority) for priority in (-1, 0, 5, 0))
        self.assertEqual([self.start() for _ in range(4)], [high, first, second, low])

    def test_a_batch_and_single_requests_take_turns(self):
        batch = [self.add(batch_index=index) for index in range(100)]
        single = self.add()
        started = self.start_beside_a_stream(12)
        self.assertIn(single, started[:3])
        self.assertIn(batch[3], started)

    def test_a_low_priority_is_passed_256_times(self):
        low = self.add()
        self.assertEqual(self.start_beside_a_stream(300, priority=1).index(low), 256)

    def test_nothing_is_kept_of_an_aborted_batch(self):
        for number in [self.add(batch_index=index) for index in range(100)]:
            self.queue.discard(number)
        self.assertFalse(any(vars(self.queue).values()))


if __name__ == "__main__":
    unittest.main()
