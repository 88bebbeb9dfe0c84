"""Random schedules of mixed steps on the real runner and each family: every reply equals that of its request alone."""

import random
import tempfile
import unittest
from collections import Counter
from unittest import mock

import numpy as np
from msgspec.structs import replace

from sgl_engram.batch.schedule_batch import StepShape
from sgl_engram.multimodal.canvas import prepare_image
from sgl_engram.protocol.messages import Continue, Control, Guidance, Pause
from testkit.drafts import DRAFTS
from testkit.fixtures import EXACT_TOLERANCE, TINY_CHECKPOINT, TINY_GOLDEN
from testkit.in_process import InProcess, with_slow_link
from testkit.make_v4_fixture import Shape
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.rerun_graphs import use_rerun_graphs
from testkit.tiny_llama import write_llama
from testkit.tiny_longcat import write_longcat
from testkit.tiny_v4 import v4_checkpoint

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

CONTROLS = [
    {},
    {"temperature": 1.0, "seed": 5, "top_k": 4},
    {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "logit_bias": {7: 9.0, 8: 8.5}},
    {"logit_bias": {7: 99.0}},  # which the draft cannot foresee
    {"logit_bias": {1: 99.0}, "stop_token_ids": (1,), "min_new_tokens": 3},
    {"guidance": Guidance(None, 9, 2)},
]


def random_request(draw, config, routed):
    ids = [3 + position * position % 11 for position in range(draw.choice([0, 9, 24]))]  # a start that others share
    ids += draw.choices(range(3, 40), k=draw.choice([1, 2, 13, 70]))
    images = []
    if config.vision and draw.random() < 0.25:
        images = [replace(prepare_image((TINY_GOLDEN / "small.png").read_bytes(), config.vision), start=len(ids))]
        ids += [3] * (images[0].length + 2)
    return draw.choice(CONTROLS) | {
        "ids": ids,
        "images": images,
        "max_new_tokens": draw.choice([0, 1, 2, 9, 9]),
        "prompt_start": draw.choice([None, None, draw.randrange(len(ids))]),
        "routing_start": draw.choice([None, draw.randrange(len(ids))]) if routed else None,
    }


def beside_another_group(server, draw):
    """Now and then the step's shape is that of a data-parallel neighbour which prefills more, and further."""
    stages = len(server.runner.model.stages)

    def agree(batch, copies, _busy):
        own = StepShape.of(batch, stages)
        if draw.random() < 0.7:
            return own, copies
        other = sorted(draw.choices([1, 20, 50], k=draw.choice([2, stages])), reverse=True)
        rows = np.max([rows + [0] * (stages - len(rows)) for rows in (own.rows, other)], 0)
        return StepShape(rows[rows > 0].tolist(), True, own.drafting, own.decoding), copies

    return mock.patch.object(server.loop.ranks, "agree", agree)


@nightly_on_cpu("test_more_schedules")
class TestMixedModels(unittest.TestCase):
    def check(self, model, seeds, routed=True, page=8, **flags):
        common = {"device": "cpu", "dtype": "float32", "page_size": page, "enable_return_routed_experts": routed}
        alone, seen = InProcess(model, disable_radix_cache=True, **common), Counter()
        for seed in seeds:
            draw = random.Random(seed)
            sizes = {"max_total_tokens": 192, "chunked_prefill_size": 48, "mixed_prefill_size": draw.choice([12, 60])}
            server = InProcess(model, **common | sizes | flags)
            use_rerun_graphs(server.runner, [8, 32])
            server.poison_free_memory()
            forward = self.enterContext(mock.patch.object(server.runner, "forward", wraps=server.runner.forward))
            requests, replies = [random_request(draw, server.config, routed) for _ in range(8)], []
            with beside_another_group(server, draw):
                for request in requests:
                    replies.append(server.submit(**request))
                    for _ in range(draw.choice([0, 1, 3])):
                        server.step()
                    if draw.random() < 0.2:
                        server.scheduler.handle(Control(0, Pause(draw.choice(["retract", "in_place"]))))
                        server.step()
                        server.scheduler.handle(Control(0, Continue()))
                server.drain()
            seen["mixed"] += sum(bool(call.args[0].decodes and call.args[0].prefills) for call in forward.mock_calls)
            for number, (request, reply) in enumerate(zip(requests, replies, strict=True)):
                with self.subTest(seed=seed, request=number):
                    self.assert_same(reply, alone.generate(**request))
        self.assertGreater(seen["mixed"], len(seeds))

    def assert_same(self, reply, expected):
        for exact in ("tokens", "routing", "finish"):
            self.assertEqual(getattr(reply, exact), getattr(expected, exact))
        for close in ("logprobs", "prompt_logprobs"):
            np.testing.assert_allclose(getattr(reply, close), getattr(expected, close), atol=EXACT_TOLERANCE, rtol=0)

    def check_families(self, seeds):
        self.check(TINY_CHECKPOINT, seeds, **DRAFTS)
        for write, routed in [(write_llama, False), (write_longcat, True)]:
            with tempfile.TemporaryDirectory() as folder, self.subTest(write.__name__):
                write(folder)
                self.check(folder, seeds, routed)

    def test_a_few_schedules(self):
        self.check_families(range(2))

    def check_layer_by_layer(self, model, seeds, **flags):
        flags |= {"expert_config": '{"gpu_experts": 90}', "chunked_prefill_size": 19, "mixed_prefill_size": None}
        with with_slow_link():
            self.check(model, seeds, **flags)

    def test_a_few_schedules_layer_by_layer(self):
        self.check_layer_by_layer(TINY_CHECKPOINT, [0], **DRAFTS)

    def test_more_schedules(self):
        self.check_layer_by_layer(TINY_CHECKPOINT, range(1, 7))
        self.check_layer_by_layer(v4_checkpoint(Shape(experts=20)), range(4), page=128, max_total_tokens=768)
        self.check_families(range(2, 10))
        self.check(TINY_CHECKPOINT, range(10, 14))


if __name__ == "__main__":
    unittest.main()
