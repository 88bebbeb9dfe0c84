"""What V4's float32 goldens cannot see: its quantisers, the Hadamard rotation, and where each rounding happens."""

import unittest

import numpy as np
import torch

from sgl_kernel_ext.formats import MixedFormat, q8
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.moe import NO_EXPERT, HashRouter, Padding
from sgl_kernel_ext.reference.norm import hadamard_rotate
from testkit import plain_v4
from testkit.in_process import InProcess
from testkit.make_v4_fixture import Shape
from testkit.plain_v4 import ROUNDINGS, PlainV4
from testkit.registry import register_cpu_ci
from testkit.tiny_v4 import V4_GOLDENS, v4_checkpoint

register_cpu_ci(est_time=10, suite="base-a-test-cpu")


def values(width):
    """Rows from far below the least scale to far above the published model's largest, and one of zeros."""
    x = torch.randn(64, width, generator=torch.Generator().manual_seed(width))
    return (x * 2.0 ** torch.linspace(-24, 20, 64)[:, None]).bfloat16().index_fill(0, torch.tensor(0), 0)


class TestFormats(unittest.TestCase):
    def test_a_gemms_input_has_a_scale_for_every_128(self):
        x = values(1024)
        self.assertTrue(torch.equal(q8(128).round(x).float(), plain_v4.q8(x.float(), 128)))

    def test_a_record_holds_the_plain_values(self):
        for width, rotated, size in [(512, 64, 584), (128, 64, 200), (256, 128, 392)]:
            x, form = values(width), MixedFormat(kept=rotated)
            records = form.pack(x)
            self.assertEqual((records.shape[1], form.record_bytes(width)), (size, size))
            self.assertTrue(torch.equal(form.unpack(records), plain_v4.qkv(x.float(), rotated)))

    def test_a_record_is_codes_then_rotated_features_then_scales(self):
        x = torch.cat([(2.0 ** torch.arange(7)).repeat_interleave(64) * 448, torch.full([64], -2.0)]).bfloat16()
        self.assertEqual(MixedFormat(64).pack(x).tolist(), [0x7E] * 448 + [0, 0xC0] * 64 + [*range(127, 134), 0])

    def test_the_hadamard_rotation(self):
        x = values(128).float()[1:]
        errors = (hadamard_rotate(x) - plain_v4.hadamard(x)).norm(dim=1) / x.norm(dim=1)
        self.assertLess(errors.max(), 1e-6)

    def test_an_expert_that_a_token_lists_twice_runs_once(self):
        router = HashRouter(torch.zeros(4, 8), torch.tensor([[2, 0, 1], [3, 1, 3]], dtype=torch.int32), scale=1.5)
        ids = torch.tensor([1, 0], dtype=torch.int32)
        chosen, weights = Ops.hash_route(torch.ones(2, 8), router, ids, Padding(slots=ids, slot=2))
        self.assertEqual(chosen.tolist(), [[1, 3, NO_EXPERT], [0, 1, 2]])
        torch.testing.assert_close(weights, torch.full((2, 3), 0.5))


class TestRoundingPoints(unittest.TestCase):
    """In a model of one layer, the order of a sum seldom tips a rounding, so most rows agree to the last bit."""

    def check(self, shape, roundings):
        folder, ids = v4_checkpoint(shape), V4_GOLDENS["fork300"].input_ids
        served = InProcess(folder, device="cpu", chunked_prefill_size=75).generate(ids, 1, prompt_start=0)

        def mean_error(kept):
            plain = PlainV4(folder, kept).run(ids).logprobs[range(len(ids) - 1), ids[1:]]
            return np.abs(plain.numpy() - served.prompt_logprobs[1 - len(ids) :]).mean()

        self.assertLess(mean_error(ROUNDINGS), 0.005)
        for left_out in roundings:
            self.assertGreater(mean_error(ROUNDINGS - {left_out}), 0.01, left_out)

    def test_a_layer_of_ratio_4(self):
        self.check(Shape(ratios=(4,), draft_stages=1, hash_layers=0), ROUNDINGS)

    def test_a_layer_of_ratio_128_that_routes_by_token(self):
        self.check(Shape(ratios=(128,), draft_stages=1, hash_layers=1), ["window", "entries"])


if __name__ == "__main__":
    unittest.main()
