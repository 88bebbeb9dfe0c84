"""The distribution that tokens are drawn from."""

import unittest

import torch

from sgl_kernel_ext.reference.sampling import NO_TOKEN, Draws, sample
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

ROWS = 20_000
PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])


def draw(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, vary="seeds"):
    rows = len(logits)
    seeds, positions = (torch.arange(rows) * (vary == name) for name in ("seeds", "positions"))
    settings = (torch.full((rows,), value) for value in (temperature, top_k, top_p, min_p))
    return sample(logits, Draws(*settings, seeds, positions.int(), filtered=bool(top_k or top_p < 1)))


class TestTokenDraws(unittest.TestCase):
    def assert_drawn_as(self, weights, **settings):
        counts = draw(PROBABILITIES.log().repeat(ROWS, 1), **settings).bincount(minlength=5)
        expected = torch.as_tensor(weights) / sum(weights)
        spread = (ROWS * expected * (1 - expected)).sqrt()
        self.assertTrue(((counts - ROWS * expected).abs() <= 4 * spread).all(), counts)

    def test_seeds_and_positions_each_give_fresh_noise(self):
        self.assert_drawn_as(PROBABILITIES)
        self.assert_drawn_as(PROBABILITIES, vary="positions")

    def test_temperature(self):
        self.assert_drawn_as(PROBABILITIES**2, temperature=0.5)
        self.assert_drawn_as([0, 1.0, 0, 0, 0], temperature=0.0)

    def test_filters(self):
        self.assert_drawn_as([0, 0.4, 0, 0.25, 0], top_k=2)
        self.assert_drawn_as([0, 0.4, 0, 0.25, 0.2], top_p=0.7)
        self.assert_drawn_as([0.1, 0.4, 0, 0.25, 0.2], min_p=0.2)
        self.assert_drawn_as([0, 0.4, 0, 0.25, 0], top_k=3, top_p=0.5)
        self.assert_drawn_as([0, 1.0, 0, 0, 0], top_p=1e-9)

    def test_rows_without_a_distribution_get_no_token(self):
        inf, nan = torch.inf, torch.nan
        logits = torch.tensor([[0, nan], [inf, 0], [-inf, -inf], [-inf, 0]])
        for temperature in (0.0, 1.0):
            self.assertEqual(draw(logits, temperature).tolist(), [NO_TOKEN] * 3 + [1])


if __name__ == "__main__":
    unittest.main()
