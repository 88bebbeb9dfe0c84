"""DeepSeek-V4 with packed weights and KV, on the kernels and under graphs."""

import functools
import random
import unittest

import numpy as np
import torch

from sgl_engram.protocol.messages import Continue, Control, FlushCache, Pause
from sgl_kernel_ext.shadow import Shadow
from testkit.drafts import DRAFTS
from testkit.fixtures import tolerances
from testkit.in_process import InProcess
from testkit.plain_v4 import PlainV4
from testkit.real_widths import V4_LAYERS, V4_PRO_LAYERS, v4_slice
from testkit.registry import register_cuda_ci
from testkit.tiny_v4 import V4_GOLDENS, v4_checkpoint

register_cuda_ci(est_time=240, stage="base-b", runner_config="1-gpu-small")

MODES = {
    "eager, with every row": {"disable_cuda_graph": True, "decoder_replay": "off", "disable_overlap_schedule": True},
    "drafts and chunks": {**DRAFTS, "chunked_prefill_size": 75, "page_size": 256, "max_stored_windows": 0},
    "cached experts": {"expert_config": '{"placement": "cpu", "gpu_experts": 16}', "disable_pdl": True},
}


def tiny(wrap_ops=None, **flags):
    return InProcess(v4_checkpoint(), wrap_ops, **flags)


def random_prompts(*lengths):
    return [random.Random(length).choices(range(3, 600), k=length) for length in lengths]


def rollouts(server, prompts, retract=False):
    """Seeded replies to prompts that run together, with NaN wherever earlier requests have left their state."""
    server.poison_free_memory()
    replies = [server.submit(prompt, 20, temperature=1.0, seed=len(prompt)) for prompt in prompts]
    if retract:
        while not replies[-1].tokens:
            server.step()
        for command in (Pause("retract"), FlushCache(), Continue()):
            server.scheduler.handle(Control(0, command))
    server.drain()
    assert {reply.finish.reason for reply in replies} == {"length"}
    assert any(reply.retractions for reply in replies) == retract
    return [(reply.tokens, reply.logprobs) for reply in replies]


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestSameBits(unittest.TestCase):
    def check(self, start, prompts):
        server = start(disable_radix_cache=True)
        alone = [reply for prompt in prompts for reply in rollouts(server, [prompt])]
        prompt, (tokens, logprobs) = prompts[-1], alone[-1]
        for mode, flags in MODES.items():
            with self.subTest(mode):
                server = start(max_running_requests=8, **flags)
                self.assertEqual(rollouts(server, prompts, retract=True), alone)
                self.assertEqual(rollouts(server, prompts), alone, "after hits")
                scored = server.generate(prompt + tokens, 1, prompt_start=len(prompt) - 1)
                self.assertEqual(scored.prompt_logprobs, logprobs)

    def test_tiny(self):
        self.check(tiny, random_prompts(1, 5, 120, 257, 600))

    def test_flashs_widths(self):
        self.check(functools.partial(v4_slice, V4_LAYERS), random_prompts(1, 120, 2040, 4500))

    def test_pros_widths(self):
        self.check(functools.partial(v4_slice, V4_PRO_LAYERS), random_prompts(1, 120, 4090, 4500))


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestTiny(unittest.TestCase):
    def test_the_shadow_run(self):
        shadow = Shadow()
        server = tiny(shadow, disable_cuda_graph=True, chunked_prefill_size=257, **DRAFTS)
        rollouts(server, random_prompts(1, 120, 600))
        self.assertEqual(shadow.failures(), [])
        own = {"hash_route", "hyper_enter", "pool_groups", "store_index_keys", "pick_entries", "attend_block"}
        self.assertLessEqual(own, {op for op, _ in shadow.comparisons})

    def test_the_kernels_are_as_near_to_float32_as_the_references(self):
        """The shadow run's rule for one op, applied to the whole model's logprobs."""
        plain, errors = PlainV4(v4_checkpoint()), {}
        prompts = [golden.input_ids for golden in V4_GOLDENS.values() if len(golden.input_ids) > 100]
        exact = np.concatenate([plain.run(ids).logprobs[range(len(ids) - 1), ids[1:]] for ids in prompts])
        for kernels in ("reference", "auto"):
            server = tiny(kernels=kernels, disable_cuda_graph=True)
            scores = np.concatenate([server.generate(ids, 1, prompt_start=0).prompt_logprobs for ids in prompts])
            errors[kernels] = np.abs(scores - exact).mean()
        self.assertLessEqual(errors["auto"], min(1.25 * errors["reference"], tolerances("released")["long"]), errors)


if __name__ == "__main__":
    unittest.main()
