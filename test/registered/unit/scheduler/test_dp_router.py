"""Which data-parallel group gets a request."""

import unittest

from sgl_engram.protocol.messages import Cancel, Control, Finish, FlushCache, Generate, Output, Outputs, SamplingParams
from sgl_engram.scheduler.dp_router import DataParallelRouter
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=1, suite="base-a-test-cpu")

SYSTEM = list(range(128))


class TestRouting(unittest.TestCase):
    def setUp(self):
        self.router, self.sent = DataParallelRouter(3, page_size=64, cached_tokens=640), 0

    def group(self, ids, **fields):
        self.sent += 1
        return self.router.route(Generate(self.sent, ids, SamplingParams(1), **fields)).dp_rank

    def test_the_longest_prefix_wins_and_then_the_least_load(self):
        chats = [SYSTEM + [1000 + group] * 100 for group in range(3)]
        for group, chat in enumerate(chats):
            self.group(chat, dp_rank=group)
        self.assertEqual([self.group(chat + [7] * 64) for chat in chats[:0:-1]], [2, 1])
        self.assertEqual(self.group(SYSTEM + [9] * 100), 0)

    def test_an_overloaded_group_is_passed_over_until_its_requests_end(self):
        chat = [5] * 64
        self.assertEqual([self.group(chat) for _ in range(5)], [0, 0, 0, 0, 1])
        self.router.route(Cancel([1, 2]))
        self.router.merge([Outputs([Output(number, finish=Finish("length")) for number in (3, 4)])])
        self.assertEqual(self.group(chat), 0)

    def test_a_prefix_is_forgotten_with_the_cache(self):
        for forget in (lambda: self.router.route(Control(0, FlushCache())), lambda: self.group([6] * 640, dp_rank=2)):
            self.setUp()
            self.group(SYSTEM, dp_rank=2)
            forget()
            self.assertEqual(self.group(SYSTEM), 0)

    def test_another_salt_shares_nothing(self):
        self.group(SYSTEM, dp_rank=2)
        self.assertEqual([self.group(SYSTEM, cache_salt=salt) for salt in ("", "other")], [2, 0])


if __name__ == "__main__":
    unittest.main()
