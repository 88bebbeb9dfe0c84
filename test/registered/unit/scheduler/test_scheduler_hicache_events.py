"""The host cache's copies end as events between steps. They block no step, and leave nothing stale."""

import socket
import unittest
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from sgl_engram.configs.ranks import RankLayout
from sgl_engram.distributed.completions import Completions
from sgl_engram.distributed.groups import Parallel
from sgl_engram.distributed.step_exchange import SocketExchange
from sgl_engram.mem_cache.host_pools import HostSizes
from sgl_engram.protocol.messages import Cancel, Continue, FlushCache, Pause, SetWeightVersion
from sgl_engram.scheduler.ranks import Ranks
from sgl_engram.scheduler.waiting_queue import MAX_OVERTAKEN
from testkit.hash_model import LAYERS, NAN_TOKEN, plain_reply, routed
from testkit.hash_server import HashServer, prompt
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

HOST = HostSizes(pages=64, windows=8)


class HicacheCase(unittest.TestCase):
    def setUp(self):
        self.server = HashServer(pages=12, windows=2, host=HOST)
        self.copies = self.server.copies

    def run_alone(self, ids, new_tokens=2, **fields):
        reply = self.server.submit(ids, new_tokens, **fields)
        self.server.drain()
        self.assertEqual(reply.tokens, plain_reply(ids, new_tokens, (), 0)[0])
        return reply

    def move_to_host(self, ids, **fields):
        """Caches `ids`, then fills the device with other pages and windows."""
        self.run_alone(ids, **fields)
        for salt in "ab":
            self.run_alone(prompt(3, 45), salt=salt)

    def stall(self):
        self.copies.ends = lambda: False

    def resume(self):
        self.copies.ends = lambda: True
        self.server.drain()

    def steps(self, count):
        for _ in range(count):
            self.server.step()

    def loads(self):
        return [copy for copy in self.copies.started if not copy.to_host]


class TestHits(HicacheCase):
    def test_pages_window_and_routing_come_back(self):
        self.move_to_host(prompt(0), routing_start=0)
        replayed = self.server.scheduler.load().num_replayed_tokens
        reply = self.run_alone(prompt(0, 27), routing_start=0)
        states = plain_reply(prompt(0, 27), 2, (), 0)[1]
        self.assertEqual(reply.routing_rows(LAYERS, 1).tolist(), list(map(routed, states)))
        load = self.server.scheduler.load()
        self.assertEqual((reply.cached_tokens, load.num_host_hit_tokens, load.num_replayed_tokens), (24, 24, replayed))
        self.assertEqual([(copy.pages, copy.windows) for copy in self.loads()], [(6, 1)])

    def test_a_hit_on_the_device_copies_nothing(self):
        self.run_alone(prompt(0))
        started = len(self.copies.started)
        self.assertEqual(self.run_alone(prompt(0)).cached_tokens, 24)
        self.assertEqual((len(self.copies.started), self.server.scheduler.load().num_host_hit_tokens), (started, 0))

    def test_only_the_evicted_part_is_loaded(self):
        self.run_alone(prompt(0))
        self.run_alone(prompt(1, 29))
        self.assertEqual(self.run_alone(prompt(0)).cached_tokens, 24)
        self.assertEqual((self.loads()[0].pages, self.server.scheduler.load().num_host_hit_tokens), (2, 8))

    def test_a_window_comes_back_for_pages_that_never_left(self):
        for first in range(3):
            self.run_alone(prompt(first, 13))
        self.run_alone(prompt(0, 13))
        self.assertEqual([(copy.pages, copy.windows) for copy in self.loads()], [(0, 1)])
        self.assertEqual(self.server.scheduler.load().num_replayed_tokens, 0)

    def test_samples_of_one_prompt_share_a_load(self):
        self.move_to_host(prompt(0))
        replies = [self.server.submit(prompt(0), 1) for _ in range(3)]
        self.server.drain()
        self.assertEqual(([reply.cached_tokens for reply in replies], len(self.loads())), ([24] * 3, 1))

    def test_the_host_evicts_its_least_recently_used(self):
        self.server = HashServer(pages=7, host=HostSizes(12, 2))
        cached = [self.run_alone(prompt(first)).cached_tokens for first in (0, 1, 0, 2, 0, 1)]
        self.assertEqual(cached, [0, 0, 24, 0, 24, 0])

    def test_a_salt_keeps_others_out(self):
        self.move_to_host(prompt(0), salt="mine")
        self.assertEqual(self.run_alone(prompt(0)).cached_tokens, 0)

    def test_a_retracted_request_resumes_from_the_host(self):
        replies = [self.server.submit(prompt(first, 13), 34) for first in range(2)]
        self.server.drain()
        self.assertEqual(
            [reply.tokens for reply in replies], [plain_reply(prompt(f, 13), 34, (), 0)[0] for f in (0, 1)]
        )
        self.assertEqual(replies[1].retractions, 1)
        self.assertGreater(self.loads()[0].pages, 4)
        self.assertLessEqual(self.server.scheduler.load().num_prefilled_tokens, 2 * 13 + 4)


class TestSlowCopies(HicacheCase):
    def test_streams_and_other_requests_go_on_during_a_load(self):
        self.server = HashServer(pages=16, host=HOST)
        self.copies = self.server.copies
        self.move_to_host(prompt(0))
        self.stall()
        loaded, other = self.server.submit(prompt(0), 2), self.server.submit(prompt(1, 5), 8)
        self.steps(9)
        self.assertEqual((len(other.tokens), loaded.tokens), (8, []))
        self.resume()
        self.assertEqual((loaded.tokens, loaded.cached_tokens), (plain_reply(prompt(0), 2, (), 0)[0], 24))

    def test_a_load_costs_one_step_and_does_not_wait_for_the_step_in_flight(self):
        self.server = HashServer(pages=16, host=HOST)
        self.copies = self.server.copies
        self.move_to_host(prompt(0))
        self.server.submit(prompt(1, 2), 12)
        self.server.submit(prompt(2, 2), 3)
        self.steps(4)  # the second has just ended, and the step in flight may use its pages
        reply, position = self.server.submit(prompt(0), 1), len(self.copies.used)
        self.steps(3)
        self.assertEqual(len(reply.tokens), 1)
        self.assertLess(self.loads()[0].after.position, position)

    def test_a_load_into_pages_that_the_step_in_flight_reads_waits_for_it(self):
        self.move_to_host(prompt(0))
        self.server.submit(prompt(3, 45), 3, salt="b")
        self.steps(2)
        self.server.scheduler.handle(Cancel([len(self.server.replies) - 1]))
        self.server.submit(prompt(1, 2), 1)  # which takes the only page that was freed
        self.assertEqual(self.run_alone(prompt(0)).cached_tokens, 24)  # SlowCopies checks the fence

    def test_only_so_many_requests_pass_one_that_is_loading(self):
        self.move_to_host(prompt(0))
        self.stall()
        loaded = self.server.submit(prompt(0), 1)
        others = [self.server.submit([1], 1) for _ in range(MAX_OVERTAKEN + 9)]
        self.steps(2 * MAX_OVERTAKEN)
        self.assertEqual(sum(len(reply.tokens) for reply in others), MAX_OVERTAKEN)
        self.resume()
        self.assertEqual((loaded.cached_tokens, len(others[-1].tokens)), (24, 1))

    def test_only_a_round_without_a_step_waits_for_a_copy(self):
        for overlap in (True, False):
            self.server = HashServer(host=HOST, disable_overlap_schedule=not overlap)
            self.copies = self.server.copies
            self.stall()
            with self.subTest(overlap=overlap), mock.patch("sgl_engram.mem_cache.host_cache.wait") as wait:
                for first in range(2):
                    reply = self.server.submit(prompt(first), 5)
                    self.steps(5 + overlap)
                    self.assertEqual((len(reply.tokens), wait.call_count), (5, 0))
                self.steps(1)
                self.assertEqual(wait.call_count, 1)

    def test_pages_are_not_reused_while_they_are_written(self):
        self.server = HashServer(pages=12, windows=0, host=HOST)
        self.copies = self.server.copies
        self.stall()
        self.server.submit(prompt(0, 45), 1)
        self.steps(3)
        waiting = self.server.submit(prompt(1, 45), 1)
        self.steps(5)
        self.assertEqual(waiting.tokens, [])
        self.resume()
        self.assertEqual((len(waiting.tokens), self.run_alone(prompt(0, 45)).cached_tokens), (1, 44))

    def test_a_write_that_holds_pages_causes_no_retraction(self):
        self.stall()
        self.server.submit(prompt(0), 1)
        stream = self.server.submit(prompt(1, 5), 30)
        self.steps(40)
        self.assertEqual(len(stream.tokens), 20)  # six pages are locked, and it has filled the other six
        self.resume()
        self.assertEqual((stream.tokens, stream.retractions), (plain_reply(prompt(1, 5), 30, (), 0)[0], 0))

    def test_an_idle_or_paused_scheduler_takes_events_in(self):
        for mode in (None, "in_place", "retract", "abort"):
            with self.subTest(mode):
                self.setUp()
                self.stall()
                self.server.submit(prompt(0), 9 if mode else 1)
                self.steps(3)
                if mode:
                    self.server.command(Pause(mode))
                self.steps(2)
                self.assertTrue(self.server.scheduler.busy)  # so its loop does not sleep
                launched = len(self.server.runner.launched)
                self.resume()
                self.assertEqual((len(self.server.runner.launched), self.server.memory.copying), (launched, False))
                self.assertEqual(self.server.scheduler.load().num_used_tokens, 28 if mode == "in_place" else 0)

    def test_a_failed_copy_stops_the_scheduler(self):
        self.stall()
        self.server.submit(prompt(0), 1)
        self.steps(3)
        self.copies.in_flight.popitem()[0].set_exception(RuntimeError("CUDA error"))
        self.assertRaisesRegex(RuntimeError, "CUDA error", self.server.step)


class TestInterruptedCopies(HicacheCase):
    def begin(self, direction):
        """A request whose copy is in flight."""
        self.setUp()
        if direction == "load":
            self.move_to_host(prompt(0))
        self.stall()
        reply = self.server.submit(prompt(0), 2)
        self.steps(4)
        self.assertEqual(self.copies.started[-1].to_host, direction == "write")
        self.assertTrue(self.copies.in_flight)
        return reply

    def test_an_abort_keeps_the_targets_until_the_load_has_ended(self):
        self.begin("load")
        self.server.scheduler.handle(Cancel([len(self.server.replies) - 1]))
        newcomer = self.server.submit(prompt(1, 9), 8)
        self.steps(4)
        self.resume()
        self.assertEqual(newcomer.tokens, plain_reply(prompt(1, 9), 8, (), 0)[0])
        self.assertEqual((self.run_alone(prompt(0)).cached_tokens, len(self.loads())), (24, 1))

    def test_a_flush_or_a_weight_update_leaves_nothing_in_either_tier(self):
        for direction in ("write", "load"):
            for command in (FlushCache(), SetWeightVersion("new", 1)):
                with self.subTest(direction=direction, command=command):
                    reply = self.begin(direction)
                    self.server.command(Pause("in_place"))
                    self.assertIsNone(self.server.command(command).error)
                    self.resume()
                    load = self.server.scheduler.load()
                    held = load.num_used_tokens, load.num_cached_tokens, load.num_host_tokens, load.num_stored_windows
                    self.assertEqual((held, len(self.server.memory.host.windows)), ((0, 0, 0, 0), 0))
                    self.server.command(Continue())
                    self.server.drain()
                    self.assertEqual((reply.tokens, reply.cached_tokens), (plain_reply(prompt(0), 2, (), 0)[0], 0))

    def test_the_pages_of_a_failed_request_leave_the_host_too(self):
        self.server = HashServer(chunk=8, host=HOST)
        self.copies = self.server.copies
        self.stall()
        reply = self.server.submit([*prompt(0), NAN_TOKEN], 2)
        self.steps(8)
        self.assertEqual((reply.finish.reason, bool(self.copies.in_flight)), ("error", True))
        self.resume()
        self.assertEqual(
            (self.server.scheduler.load().num_host_tokens, self.run_alone(prompt(0)).cached_tokens), (0, 0)
        )


class TestRanks(unittest.TestCase):
    def test_ranks_that_share_one_copy_take_the_same_events_in_the_same_step(self):
        memory = torch.zeros(1 << 16, dtype=torch.uint8)

        def rank(index, delay, link):
            completions, exchange = Completions(2), mock.Mock(wraps=SocketExchange([link], not index, 30))
            ranks = Ranks(Parallel(RankLayout(index, 2)), LAYERS + 1, completions=completions, exchange=exchange)
            options = {"memory": memory, "writes": not index, "completions": completions}
            server = HashServer(pages=12, host=HOST, host_options=options, ranks=ranks)
            asked = iter(range(10**6))
            server.copies.ends = lambda: next(asked) % delay == 0
            replies, steps = [server.submit(prompt(first, 33), 6) for first in (0, 1, 2, 0, 1, 2)], []
            while server.scheduler.busy:
                steps.append((server.step(), server.scheduler.load()))
            self.assertLessEqual(exchange.call_count, len(steps))
            return [(reply.tokens, reply.cached_tokens) for reply in replies], steps

        expected = [(plain_reply(prompt(first, 33), 6, (), 0)[0], hit) for hit in (0, 32) for first in range(3)]
        for delays in ((1, 5), (5, 1)):
            with ThreadPoolExecutor(2) as threads:
                first, second = threads.map(rank, range(2), delays, socket.socketpair())
            self.assertEqual(first, second)
            self.assertEqual(first[0], expected)


if __name__ == "__main__":
    unittest.main()
