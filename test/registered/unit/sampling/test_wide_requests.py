"""Requests that name many tokens get their own values, and do not make every step pay for them."""

import unittest
from types import SimpleNamespace
from unittest import mock

import torch

from sgl_engram.batch.req import Req
from sgl_engram.protocol.messages import Generate, LogprobParams, SamplingParams, TokenLogprobs
from sgl_engram.sampling import penalties
from sgl_engram.sampling.block import Block
from sgl_engram.sampling.logprobs import Scores
from sgl_kernel_ext.ops import Ops
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

VOCABULARY, WIDTH = 500, 3


class TestBias(unittest.TestCase):
    def setUp(self):
        self.penalties = penalties.Penalties(4, VOCABULARY, torch.device("cpu"))

    def seat(self, slot, **sampling):
        req = Req(Generate(slot, [7], SamplingParams(9, **sampling)), slot)
        span = SimpleNamespace(req=req, run=SimpleNamespace(allocation=SimpleNamespace(slot=slot)))
        self.penalties.load_params(span)
        return span

    def apply(self, *spans):
        slots, positions = torch.tensor([span.run.allocation.slot for span in spans]), torch.arange(1, 1 + WIDTH)
        block = Block(spans, slots, positions.expand(len(spans), -1), torch.zeros(len(spans), WIDTH - 1))
        return self.penalties.apply(torch.zeros(len(spans), WIDTH, VOCABULARY), block)

    def test_each_row_gets_its_own_and_none_of_the_last_tenants(self):
        self.seat(1, logit_bias={3: 9.0}, stop_token_ids=(4,), min_new_tokens=5)
        spans = [
            self.seat(3, logit_bias={5: 1.0, 2: -2.0}, stop_token_ids=(5, 6), min_new_tokens=2),
            self.seat(1, stop_token_ids=(4,)),
            self.seat(0, logit_bias={8: 3.0}, stop_token_ids=(9,), min_new_tokens=1),
        ]
        expected = torch.zeros(3, WIDTH, VOCABULARY)
        expected[0, :, 5], expected[0, :, 2], expected[2, :, 8] = 1, -2, 3
        expected[0, :2, 5:7] = expected[2, :1, 9] = penalties._HELD_BACK
        self.assertEqual(self.apply(*spans).tolist(), expected.tolist())

    def test_a_step_uploads_no_more_for_a_longer_bias(self):
        span = self.seat(0, logit_bias={token: float(token) for token in range(VOCABULARY)})
        with mock.patch.object(penalties, "upload", wraps=penalties.upload) as upload:
            self.assertEqual(self.apply(span)[0].tolist(), [list(range(VOCABULARY))] * WIDTH)
        self.assertEqual([torch.tensor(call.args[0]).numel() for call in upload.call_args_list], [3])


class TestScores(unittest.TestCase):
    def test_each_row_gets_what_it_asked_for(self):
        logits = torch.tensor([[0.0, 2, 1, 3]] * 3)
        a, b, c, d = logits[0].log_softmax(0).tolist()
        asked = [LogprobParams(None, 3, (2,)), LogprobParams(), LogprobParams(None, 1, (3, 0))]
        self.assertEqual(
            Scores(Ops(), logits, torch.tensor([0, 1, 2]), asked).read(),
            [
                TokenLogprobs(a, (3, 1, 2), (d, b, c), (c,)),
                TokenLogprobs(b),
                TokenLogprobs(c, (3,), (d,), (d, a)),
            ],
        )


if __name__ == "__main__":
    unittest.main()
