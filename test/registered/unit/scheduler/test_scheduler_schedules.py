"""Thousands of seeded random schedules: every reply is right, every request ends, and nothing leaks."""

import random
import unittest
from collections import Counter
from unittest import mock

from sgl_engram.mem_cache.host_pools import HostSizes
from sgl_engram.protocol.messages import Cancel, Continue, FlushCache, Pause
from sgl_engram.scheduler import cached_routing, waiting_queue
from sgl_engram.scheduler.prefill_budget import MAX_SCORES
from testkit.hash_model import LAYERS, NAN_TOKEN, VOCABULARY, WINDOW, plain_reply, routed
from testkit.hash_server import HashServer
from testkit.registry import nightly_on_cpu, register_cpu_ci

register_cpu_ci(est_time=40, suite="base-a-test-cpu")

SEEDS = range(2000)
STEP_KINDS = "mixed", "mixed with drafts", "several part-way"


class Schedule:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        page_size = draw.choice([1, 2, 4, 8])
        self.capacity = draw.choice([24, 40, 64])
        self.replay = draw.choice(["exact", "exact", "bounded", "off"])
        pages, link = self.capacity // page_size, random.Random(-seed)
        host = link.choice([None, HostSizes(pages // 2, 1), HostSizes(2 * pages, 0), HostSizes(4 * pages, 5)])
        slowness = link.choice([0, 0.5, 0.9])  # the chance that a copy outlasts a step, so they end in any order
        self.link, self.overlap = link, 0 if self.replay == "bounded" else [0, 0, 1, 0, 4][seed % 5]
        self.server = HashServer(
            page_size,
            pages,
            slots=draw.choice([1, 2, 5]),
            windows=draw.choice([0, 1, 6]),
            chunk=draw.choice([1, 3, 8, 64, 64]),
            drafts=draw.choice([0, 0, 1, 4]),
            overlap=self.overlap,
            decoder_replay=self.replay,
            disable_overlap_schedule=draw.random() < 0.25,
            disable_radix_cache=(uncached := draw.random() < 0.1),
            host=None if uncached else host,
            host_options={"ends": lambda: link.random() >= slowness},
            schedule_policy=draw.choice(["fcfs", "lpm"]),
            prefill_decode_interval=draw.choice([None, None, None, 0, 1, 3]),
            enable_mixed_chunk=draw.random() < 0.3,
            mixed_prefill_size=draw.choice([1, 4, 8, 12, 1792]),
        )
        self.sent, self.cut_short = [], set()

    def run(self):
        draw, server = self.draw, self.server
        for _ in range(10):
            if server.copies and self.link.random() < 0.3:  # as if others had filled the device's pool
                device = server.memory.device
                device.release(server.memory._cache.take(device, device.available))
            event = draw.random()
            if event < 0.75 or not self.sent:
                self.submit()
            elif event < 0.85:
                self.cut_short.add(number := draw.randrange(len(self.sent)))
                server.scheduler.handle(Cancel([number]))
            elif event < 0.89:
                server.command(FlushCache())
            else:
                server.command(Pause(draw.choice(["retract", "retract", "in_place", "abort"])))
                server.step()
                server.command(draw.choice([FlushCache(), Continue()]))
                server.command(Continue())
            for _ in range(draw.choice([0, 0, 1, 2, 5, 12])):
                server.step()
        server.drain()

    def submit(self):
        draw, start = self.draw, []
        if self.sent and draw.random() < 0.7:  # a next turn, or a branch
            earlier, reply = draw.choice(self.sent)
            start = earlier["prompt"] + reply.tokens
            start = start[: draw.choice([len(start), draw.randint(0, len(start))])]
        prompt = (start + draw.choices(range(VOCABULARY), k=draw.choice([0, 1, 4, 20])))[: self.capacity - 1] or [0]
        if draw.random() < 0.03:
            prompt[-1] = NAN_TOKEN
        request = {
            "prompt": prompt,
            "max_new_tokens": min(draw.choice([0, 1, 5, 14]), self.capacity - len(prompt)),
            "stop": draw.choice([(), (), (0,)]),
            "prompt_start": draw.choice([None, None, None, 0, draw.randrange(len(prompt))]),
            "routing_start": draw.choice([None, None, None, 0, draw.randrange(len(prompt) + 3)]),
            "salt": draw.choice(["", "", "", "other"]),
            "priority": draw.choice([0, 0, 1]),
            "top": draw.choice([0, 0, MAX_SCORES // 3]),
        }
        self.sent.append((request, self.server.submit(**request)))

    def expected(self, prompt, max_new_tokens, stop, prompt_start, routing_start, **_):
        scores = prompt_start is not None and prompt_start < len(prompt) - 1
        trimmed = self.replay == "bounded" and not scores and routing_start is None
        floor = max(len(prompt) - WINDOW, 0) if trimmed else 0
        tokens, states = plain_reply(prompt, max_new_tokens, stop, floor, self.overlap)
        return (
            tokens,
            [state[-1] for state in states[prompt_start : len(prompt) - 1]] if scores else [],
            [] if routing_start is None else [routed(state) for state in states[routing_start:]],
        )


@nightly_on_cpu("test_the_other_schedules")
class TestRandomSchedules(unittest.TestCase):
    def check(self, schedule, seen):
        for number, (request, reply) in enumerate(schedule.sent):
            reason = reply.finish.reason if reply.finish else "cancelled"
            seen[reason] += 1
            seen.update({"hit": reply.cached_tokens > 0, "retracted": reply.retractions > 0})
            self.assertTrue(reply.finish or number in schedule.cut_short)
            if NAN_TOKEN in request["prompt"] and request["max_new_tokens"]:
                self.assertEqual(reply.tokens, [])
                self.assertIn(reason, ("error", "abort", "cancelled"))
                continue
            actual = reply.tokens, reply.prompt_logprobs, reply.routing_rows(LAYERS, 1).tolist()
            expected = schedule.expected(**request)
            if reason in ("abort", "cancelled"):
                expected = tuple(whole[: len(part)] for whole, part in zip(expected, actual, strict=True))
            else:
                self.assertEqual(reason, "stop" if set(reply.tokens) & set(request["stop"]) else "length")
            self.assertEqual(actual, expected)

        steps = schedule.server.runner.launched
        seen["mixed"] += any(batch.decodes and batch.prefills for batch in steps)
        seen["mixed with drafts"] += any(batch.drafts and batch.prefills for batch in steps)
        seen["several part-way"] += any(sum(s.end < s.run.prefill_end for s in batch.prefills) > 1 for batch in steps)
        schedule.server.memory.check_idle()
        load = schedule.server.command(FlushCache()).load
        self.assertEqual((load.num_used_tokens, load.num_cached_tokens, load.num_stored_windows), (0, 0, 0))
        self.assertEqual((load.num_host_tokens, len(schedule.server.memory.host.windows)), (0, 0))
        seen["host hit"] += load.num_host_hit_tokens > 0
        self.assertEqual((load.num_running_reqs, load.num_waiting_reqs), (0, 0))

    def test_the_first_schedules(self):
        self.check_all(SEEDS[:500])

    def test_the_other_schedules(self):
        self.check_all(SEEDS[500:])

    def check_all(self, seeds):
        seen = Counter()
        for seed in seeds:
            schedule = Schedule(seed)
            try:
                with (
                    mock.patch.object(cached_routing, "MAX_CACHED_ROWS", [3, 100][seed % 2]),
                    mock.patch.object(waiting_queue, "MAX_OVERTAKEN", [1, 2, 256][seed % 3]),
                ):
                    schedule.run()
                self.check(schedule, seen)
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
        for outcome in ("stop", "length", "abort", "error", "cancelled", "hit", "host hit", "retracted", *STEP_KINDS):
            self.assertGreater(seen[outcome], len(seeds) // 20, outcome)


if __name__ == "__main__":
    unittest.main()
