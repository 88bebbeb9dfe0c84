"""Which file a benchmark's figures go to."""

import unittest
from unittest import mock

import torch

from benchmark.record import parser
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=1, suite="base-a-test-cpu")


class TestResultFiles(unittest.TestCase):
    def test_each_kind_of_card_has_its_own(self):
        for device, card in [
            (None, "cpu"),
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("NVIDIA H100 PCIe", "h100-pcie"),
            ("NVIDIA H200", "h200"),
            ("NVIDIA GeForce RTX 5090", "rtx-5090"),
        ]:
            cuda = {
                "is_available": mock.Mock(return_value=bool(device)),
                "get_device_name": mock.Mock(return_value=device),
            }
            with mock.patch.multiple(torch.cuda, **cuda):
                self.assertEqual(parser("").parse_args([]).output.name, f"flash-slice-{card}.json")


if __name__ == "__main__":
    unittest.main()
