"""How decodes and prefill chunks share steps, and which prompts pass which."""

import unittest
from unittest import mock

from sgl_engram.batch.schedule_batch import StepShape
from sgl_engram.model_executor.tail_event import first_tail_stage
from testkit.hash_server import HashServer, prompt
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")


def chunks(server):
    """For each step, its number of decodes and its prefill chunks as (request, rows)."""
    steps = server.runner.launched
    return [(len(batch.decodes), [(s.req.id, s.end - s.start) for s in batch.prefills]) for batch in steps]


def plain(**flags):
    """Every row runs every layer, so that a budget is simply rows."""
    return HashServer(**{"chunk": 16, "mixed_prefill_size": 5, "decoder_replay": "off", "slots": 8} | flags)


class TestMixedSteps(unittest.TestCase):
    def test_an_idle_server_takes_whole_chunks(self):
        server = plain()
        server.submit(prompt(0, 40), 1)
        server.drain()
        self.assertEqual(chunks(server), [(0, [(0, 16)]), (0, [(0, 16)]), (0, [(0, 8)])])

    def test_streams_get_a_token_from_every_step(self):
        server = plain()
        server.submit(prompt(0, 3), 4)
        server.step()
        server.submit(prompt(1, 30), 1)
        server.drain()
        self.assertEqual(chunks(server)[1:], [(1, [(1, 4)])] * 3 + [(0, [(1, 5)]), (0, [(1, 13)])])

    def test_a_step_grows_to_end_the_first_prompt_and_when_prompts_pile_up(self):
        cases = [
            ([4, 4, 4], [(1, 4), (2, 3)]),  # a third of 24, less the decode
            ([10, 4], [(1, 10)]),
            ([20], [(1, 11)]),
            ([20, 20, 20], [(1, 20), (2, 3)]),
        ]
        for lengths, expected in cases:
            server = plain(chunk=64, mixed_prefill_size=24)
            server.submit(prompt(0, 3), 4)
            server.step()
            for first, length in enumerate(lengths, 1):
                server.submit(prompt(first, length), 1)
            server.step()
            self.assertEqual(chunks(server)[1], (1, expected), lengths)

    def test_rows_that_skip_layers_count_for_less(self):
        server = plain(decoder_replay="exact")
        server.submit(prompt(0, 3), 4)
        server.step()
        server.submit(prompt(1, 60), 1)
        server.step()
        self.assertEqual(chunks(server)[1], (1, [(1, 8)]))  # through two of the four layers

    def test_an_interval_may_be_combined_with_mixing(self):
        server = plain(prefill_decode_interval=1, enable_mixed_chunk=True)
        server.submit(prompt(0, 3), 5)
        server.step()
        server.submit(prompt(1, 30), 1)
        server.drain()
        self.assertEqual(chunks(server)[1:5], [(1, []), (1, [(1, 4)])] * 2)

    def test_a_stream_that_waits_for_its_last_drafts_keeps_steps_short(self):
        """Near its limit a request sits out every other step, since the block in flight might end it."""
        sat_out = False
        for first in range(4):  # unless its first drafts are all right
            server = plain(drafts=4)
            stream = server.submit(prompt(first, 3), 6)
            server.step()
            server.submit(prompt(9, 200), 1)
            server.step()
            while not stream.finish:
                server.step()
            sat_out |= 0 in [decodes for decodes, _ in chunks(server)[1:-1]]
            self.assertLessEqual(max(rows for _, ((_, rows),) in chunks(server)), 5)
        self.assertTrue(sat_out)

    def test_another_groups_streams_keep_steps_short(self):
        server = plain()
        server.submit(prompt(0, 40), 1)
        beside_a_stream = StepShape([16] * 5, prefilling=True, drafting=0, decoding=True)
        with mock.patch.object(server.loop.ranks, "agree", return_value=(beside_a_stream, [])):
            server.step()
        server.step()
        server.step()
        self.assertEqual([rows for _, ((_, rows),) in chunks(server)], [16, 5, 16])


class TestTail(unittest.TestCase):
    def test_the_host_resumes_while_the_gpu_still_has_work(self):
        self.assertIsNone(first_tail_stage([8] * 41, eager=False))
        self.assertIsNone(first_tail_stage([64] * 13, eager=False))  # all of it is too little
        self.assertEqual(first_tail_stage([64] * 41, eager=False), 41 - 16)
        self.assertEqual(first_tail_stage([896] * 41, eager=False), 41 - 6)
        self.assertEqual(first_tail_stage([8192] * 21, eager=True), 21 - 5)


class TestPassing(unittest.TestCase):
    def test_a_short_prompt_passes_a_long_one_in_a_short_step(self):
        server = plain(mixed_prefill_size=12)
        server.submit(prompt(0, 100), 1)
        server.step()
        server.submit(prompt(1, 90), 1)
        server.submit(prompt(2, 2), 1)
        server.step()
        server.step()
        self.assertEqual(chunks(server)[1:], [(0, [(0, 3), (2, 2)]), (0, [(0, 16)])])

    def test_several_prompts_are_part_way_and_the_shortest_leads(self):
        server = plain()
        for first, length in enumerate([120, 30, 2]):
            server.submit(prompt(first, length), 1)
            server.step()
        self.assertEqual(chunks(server)[1:], [(0, [(0, 8), (1, 8)]), (0, [(0, 8), (2, 2), (1, 6)])])

    def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_each_step(self):
        server = plain()
        long = server.submit(prompt(0, 80), 1)
        for _ in range(100):
            server.submit([1, 2], 1)
        for _ in range(14):
            server.step()
        self.assertEqual(long.finish.reason, "length")
        for _, (own, *others) in chunks(server)[:10]:
            self.assertGreaterEqual(own[1], sum(rows for _, rows in others))

    def test_only_as_high_a_priority_passes(self):
        server = plain()
        server.submit(prompt(0, 60), 1, priority=1)
        server.step()
        server.submit(prompt(1, 2), 1)
        server.submit(prompt(2, 90), 1, priority=2)
        server.step()
        self.assertEqual(chunks(server)[1], (0, [(0, 8), (2, 8)]))

    def test_sharing_the_start_of_a_long_prompt_does_not_mean_waiting_for_its_end(self):
        server = plain()
        long, short = server.submit(prompt(0, 120), 1), server.submit([*prompt(0, 9), 3], 1)
        for _ in range(5):
            server.step()
        self.assertEqual((long.finish, short.finish.reason, short.cached_tokens), (None, "length", 8))


if __name__ == "__main__":
    unittest.main()
