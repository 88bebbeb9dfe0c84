"""The quantisers, against values worked out by hand."""

import unittest

import torch

from sgl_kernel_ext.formats import Q4C, Q4I, Q8, decode_e2m1, decode_e8m0, encode_e2m1
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")


def block(*values, size=32):
    return torch.tensor([*values, *[0] * (size - len(values))], dtype=torch.bfloat16)


class TestNumberFormats(unittest.TestCase):
    def test_e2m1_ties_go_to_the_even_code(self):
        ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5])
        self.assertEqual(decode_e2m1(encode_e2m1(ties)).tolist(), [0, 1, 1, 2, 2, 4, 4, -4])

    def test_the_even_element_is_the_low_nibble(self):
        self.assertEqual(encode_e2m1(torch.tensor([0.5, -6.0])).tolist(), [0xF1])

    def test_e8m0_ends(self):
        least, one, invalid = decode_e8m0(torch.tensor([0, 127, 255], dtype=torch.uint8))
        self.assertEqual((least, one, invalid.isnan()), (2.0**-127, 1, True))

    def test_scales(self):
        cases = [
            (Q8, 448, 127),
            (Q8, 450, 128),
            (Q8, 0, 105),  # 1e-4 / 448 rounds up to 2^-22
            (Q4I, 6, 127),
            (Q4I, 6.03125, 128),
            (Q4I, 0, 1),
            (Q4C, 6, 0x38),
            (Q4C, 0, 0x01),
            (Q4C, 1e6, 0x7E),
        ]
        for form, peak, scale in cases:
            self.assertEqual(form.quantize(block(-peak, size=form.block))[1].tolist(), [scale], (form, peak))

    def test_rounding(self):
        self.assertEqual(Q8.round(block(448, 17, 19, 2.0**-10))[:4].tolist(), [448, 16, 20, 0])
        self.assertEqual(Q4C.round(block(9, 2, -4, size=16))[:3].tolist(), [9, 2.25, -4.5])

    def test_records_hold_the_rounded_values(self):
        x = torch.randn(5, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
        for form, size in [(Q8, 528), (Q4C, 288), (Q4I, 272)]:
            self.assertEqual(form.pack(x).shape, (5, size))
            self.assertTrue(torch.equal(form.unpack(form.pack(x)), form.round(x).float()))
            self.assertTrue(torch.equal(form.unpack(form.pack(x.float())), x.float()))


if __name__ == "__main__":
    unittest.main()
