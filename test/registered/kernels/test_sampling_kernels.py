import dataclasses
import itertools
import unittest

from testkit.kernels import DEVICE

import torch

from sgl_kernel_ext.portable.logprobs import logprobs
from sgl_kernel_ext.portable.sampling import sample
from sgl_kernel_ext.reference import sampling as reference
from sgl_kernel_ext.reference.sampling import NO_TOKEN, Draws
from testkit.op_cases import ON_GPU
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=10, suite="base-a-test-cpu")
register_cuda_ci(est_time=20, stage="base-b", runner_config="1-gpu-small")

VOCABULARY, REPEATS = (129_280, 20) if ON_GPU else (2500, 1)

# temperature, top_k, top_p, min_p
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (0.0, 5, 0.5, 0.1),
    (1.0, 0, 1.0, 0.0),
    (1e-30, 0, 1.0, 0.0),
    (50.0, 0, 1.0, 0.0),
    (1.0, 1, 1.0, 0.0),
    (2.0, 2, 1.0, 0.0),
    (1.5, 50, 1.0, 0.0),
    (1.5, 1000, 1.0, 0.0),
    (1.0, 2**31 - 1, 1.0, 0.0),
    (0.7, 0, 0.9, 0.0),
    (1.0, 0, 0.1, 0.0),
    (1.0, 0, 1e-9, 0.0),
    (1.0, 0, 1.0, 0.2),
    (1.0, 0, 1.0, 1.0),
    (1.3, 200, 0.3, 0.05),
]


def make_draws(settings):
    temperatures, top_k, top_p, min_p = (torch.tensor(column, device=DEVICE) for column in zip(*settings, strict=True))
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(settings),), device=DEVICE)
    positions = torch.randint(1 << 20, (len(settings),), dtype=torch.int32, device=DEVICE)
    return Draws(temperatures, top_k.int(), top_p, min_p, seeds, positions, filtered=True)


class SampleTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.draws = make_draws(SETTINGS * REPEATS)
        self.logits = torch.randn(len(SETTINGS) * REPEATS, VOCABULARY + 16, device=DEVICE)[:, :VOCABULARY] * 2

    def check(self, logits, draws):
        self.assertEqual(sample(logits, draws).tolist(), reference.sample(logits, draws).tolist())

    def test_draws_the_references_tokens(self):
        self.check(self.logits, self.draws)

    def test_filters_keep_ties(self):
        self.check(self.logits.round().clamp_max(6), self.draws)

    def test_masked_tokens_are_never_drawn(self):
        self.logits[:, :1100] = -torch.inf
        self.check(self.logits.where(torch.rand_like(self.logits) < 0.01, -torch.inf), self.draws)

    def test_a_vocabulary_smaller_than_a_chunk(self):
        self.check(self.logits[:, :37], self.draws)

    def test_a_narrow_winner_is_found_whatever_its_noise(self):
        """Logits that cancel the noise put every token in the race, and the likeliest looking is seldom the best."""
        draws = make_draws([(1.0, 0, 1.0, 0.0)] * 6 * REPEATS)
        logits = -reference.gumbel_noise(draws.seeds, draws.positions, 12)
        winners = torch.arange(len(logits), device=DEVICE) % 12
        logits[torch.arange(len(logits)), winners] += 3e-5
        self.assertEqual(sample(logits, draws).tolist(), winners.tolist())

    def test_a_broken_row_draws_no_token_and_leaves_its_neighbours_alone(self):
        draws = make_draws([(0.0, 0, 1.0, 0.0)] * 4 + [(1.0, 20, 0.9, 0.0)] * 4)
        logits = self.logits[:8]
        logits[0::4, 2000], logits[1::4, 3], logits[2::4] = torch.nan, torch.inf, -torch.inf
        self.assertEqual((sample(logits, draws) == NO_TOKEN).tolist(), [True, True, True, False] * 2)
        self.check(logits, draws)

    def test_a_row_draws_the_same_token_alone(self):
        together = sample(self.logits, self.draws)
        for row in range(0, len(together), 3):
            own = [field[row : row + 1] for field in dataclasses.astuple(self.draws)[:-1]]
            alone = Draws(*own, filtered=bool(own[1] > 0 or own[2] < 1))
            self.assertEqual(sample(self.logits[row : row + 1].clone(), alone), together[row])

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_a_graph_follows_its_inputs(self):
        draws = dataclasses.replace(make_draws([(1.0, 0, 1.0, 0.01)] * len(self.logits)), filtered=False)
        sample(self.logits, draws)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tokens = sample(self.logits, draws)
        draws.positions.add_(1)
        graph.replay()
        self.assertEqual(tokens.tolist(), reference.sample(self.logits, draws).tolist())


class LogprobsTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.logits = torch.randn(6 * REPEATS, VOCABULARY + 3, device=DEVICE)[:, 3:] * 4
        self.logits[0::3] = self.logits[0::3].round().clamp_max(11)  # ties, and zeros of both signs
        self.logits[1, 5:], self.logits[2] = -torch.inf, self.logits[2] + 100
        self.logits[3].clamp_(max=0)
        self.ids = torch.randint(VOCABULARY, (len(self.logits), 130), device=DEVICE)

    def test_against_float64_and_a_stable_sort(self):
        exact = self.logits.double().log_softmax(-1)
        for op, top in itertools.product((logprobs, reference.logprobs), (0, 9, 65)):
            order = self.logits.argsort(descending=True, stable=True)[:, :top]
            named, values, ids = op(self.logits, self.ids, top)
            self.assertTrue(ids.equal(order))
            for actual, wanted in [(named, self.ids), (values, order)]:
                torch.testing.assert_close(actual.double(), exact.gather(1, wanted), rtol=2e-7, atol=4e-6)

    def test_a_row_gets_the_same_bits_alone_whatever_the_others_ask_for(self):
        alone = [logprobs(self.logits[row, None].clone(), self.ids[row, None, :1], 3) for row in range(6)]
        for top in (4, 64, 65) if ON_GPU else (4, 65):
            for together, own in zip(logprobs(self.logits, self.ids, top), map(torch.cat, zip(*alone)), strict=True):
                self.assertTrue(together[:6, : own.shape[1]].equal(own))

    def test_a_broken_row_gets_nan_and_valid_ids(self):
        logits = self.logits[:3]
        logits[0, 2100], logits[1], logits[2] = torch.nan, torch.nan, -torch.inf
        named, _, ids = logprobs(logits, self.ids[:3], 4)
        self.assertTrue(named.isnan().all())
        self.assertTrue(ids.equal(reference.top_tokens(logits, 4)))


if __name__ == "__main__":
    unittest.main()
