"""A long prompt on cached experts runs in one step, in which each absent expert crosses the link once."""

import json
import random
import unittest
from unittest import mock

import numpy as np
import torch

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.scheduler.prefill_budget import StepLimits
from testkit.fixtures import EXACT_TOLERANCE, text_goldens
from testkit.in_process import InProcess, with_slow_link
from testkit.real_widths import real_widths
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=12, suite="base-a-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")

EXPERTS, PER_LAYER, SLOTS = 144, 12, 80


def cached(**flags):
    with with_slow_link():
        config = json.dumps({"gpu_experts": SLOTS} | flags.pop("experts", {}))
        server = InProcess(device="cpu", dtype="float32", expert_config=config, chunked_prefill_size=24, **flags)
    server.runner.forward = mock.Mock(wraps=server.runner.forward)
    return server


def prompt_rows(server):
    """Of each step that had any."""
    batches = [call.args[0] for call in server.runner.forward.mock_calls]
    return [sum(span.end - span.start for span in batch.prefills) for batch in batches if batch.prefills]


def misses(server):
    return server.scheduler.load().num_expert_misses


class TestLongPrompts(unittest.TestCase):
    GOLDEN = text_goldens()["len300"]
    IDS = GOLDEN.input_ids[:200]

    def test_each_expert_crosses_once_from_host_or_disk(self):
        expected = self.GOLDEN.next_logprobs[: len(self.IDS) - 1]
        for experts in ({"placement": "cpu"}, {"placement": "disk", "host_experts": 20}):
            with self.subTest(**experts):
                server = cached(experts=experts)
                reply = server.generate(self.IDS, 1, prompt_start=0)
                np.testing.assert_allclose(reply.prompt_logprobs, expected, atol=EXACT_TOLERANCE, rtol=0)
                self.assertEqual(prompt_rows(server), [len(self.IDS)])
                self.assertTrue(EXPERTS - SLOTS <= misses(server) <= EXPERTS, misses(server))

    def test_a_running_stream_does_not_cut_the_prompt(self):
        server = cached()
        stream = server.submit([5, 6], 5)
        server.step()
        server.generate(self.IDS, 1)
        self.assertEqual((len(stream.tokens), prompt_rows(server)), (5, [2, len(self.IDS)]))

    def test_a_layers_experts_are_copied_while_the_layer_before_it_runs(self):
        server, events = cached(), mock.Mock()
        stages, cache = server.runner.model.stages, server.runner.layer_by_layer._cache
        for name in ("stage", "release"):
            events.attach_mock(self.enterContext(mock.patch.object(cache, name, wraps=getattr(cache, name))), name)
        for layer, run in enumerate(stages[1:]):
            stages[layer + 1] = lambda *args, layer=layer, run=run: (events.run(layer), run(*args))[1]
        server.generate(self.IDS[:40], 1, prompt_start=0)
        stage, run, release = mock.call.stage, mock.call.run, mock.call.release
        two_layers = [stage(0), stage(1), run(0), run(0), release(0), stage(2), run(1), run(1), release(1)]
        self.assertEqual(events.mock_calls[: len(two_layers)], two_layers)

    def test_a_short_turn_copies_only_what_it_routes_to(self):
        server = cached(enable_return_routed_experts=True)
        routes = server.generate([5, 6], 1, routing_start=0).routing_rows(EXPERTS // PER_LAYER, 3)
        self.assertLessEqual(misses(server), sum(len(np.unique(layer)) for layer in routes.swapaxes(0, 1)))


class TestLimits(unittest.TestCase):
    def rows(self, sweep_seconds, room=10**6, **flags):
        args = ServerArgs(model_path="model", **flags)
        return StepLimits.with_cached_experts(args, 8192, room, sweep_seconds, 40).rows

    def test_a_step_grows_with_the_time_of_its_copies(self):
        self.assertGreater(self.rows(3.0), 100_000)
        self.assertEqual(self.rows(0.01), 8192)

    def test_memory_and_the_flag_bound_it(self):
        self.assertEqual(self.rows(3.0, room=20_000), 20_000)
        self.assertEqual(self.rows(3.0, max_prefill_tokens=30_000), 30_000)


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestOnTheKernels(unittest.TestCase):
    def test_the_bits_of_resident_experts(self):
        draw = random.Random(0)
        prompts = [draw.choices(range(3, 100_000), k=length) for length in (9001, 2100, 2500, 3000)]

        def replies(server):
            stream = server.submit([5, 6, 7], 12)
            server.step()
            scored = server.generate(prompts[0], 4, prompt_start=0, routing_start=0)
            together = [server.submit(prompt, 4) for prompt in prompts[1:]]
            server.drain()
            every = [stream, scored, *together, server.generate(prompts[0][::-1], 4)]
            return [(reply.tokens, reply.logprobs, reply.prompt_logprobs, reply.routing) for reply in every]

        flags = {"experts": 32, "chunked_prefill_size": 2048, "enable_return_routed_experts": True}
        expected = replies(real_widths(**flags))
        for tables in ("gpu", "cpu"):
            with self.subTest(tables=tables), with_slow_link():
                placements = {"expert_config": '{"gpu_experts": 96}', "engram_config": f'{{"placement": "{tables}"}}'}
                server = real_widths(**flags, **placements)
                server.runner.forward = mock.Mock(wraps=server.runner.forward)
                self.assertTrue(replies(server) == expected)
                self.assertEqual(prompt_rows(server), [3, 9001, 7600, 9001])


if __name__ == "__main__":
    unittest.main()
