"""The expert cache's kernels, against their references."""

import copy
import random
import unittest

from testkit.kernels import DEVICE

import torch

from sgl_kernel_ext.hopper import expert_layout, expert_striping
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.expert_cache import NOWHERE, Directory
from sgl_kernel_ext.table import PORTABLE
from sgl_kernel_ext.weights import Fp4Experts
from testkit.op_cases import ON_GPU
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=12, suite="base-a-test-cpu")
register_cuda_ci(est_time=40, stage="base-b", runner_config="1-gpu-small")

KERNELS = Ops(PORTABLE)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


class TestAdmission(unittest.TestCase):
    def compare(self, layers, experts, slots, records, calls, row_counts):
        """A rank that has the middle third of each layer. Without `records`, the host has every expert."""
        draw, total, own = random.Random(slots), layers * experts, range(experts, 2 * experts)
        expected = Directory.empty(total, slots, records, torch.device(DEVICE))
        recorded = integers(draw.sample(range(total), records or total))
        expected.record_of[recorded] = integers(range(len(recorded)))
        expected.record_owners.copy_(recorded[:records])
        found, counts = copy.deepcopy(expected), torch.zeros(2, 4, dtype=torch.int64, device=DEVICE)
        for call in range(calls):
            chosen = (torch.randn(draw.choice(row_counts), 3, device=DEVICE) * experts / 2 + 1.5 * experts).int()
            chosen = chosen.clamp(-1, 3 * experts - 1).masked_fill(torch.tensor(call % 13 == 5, device=DEVICE), -1)
            for directory in (found, expected):
                directory.locked.zero_()[call % slots :][: (slots - experts) // 2] = 1
            layer = chosen, own, draw.randrange(layers) * experts
            moves = KERNELS.admit_experts(*layer, found, counts[0], call % 7 > 0)
            due = Ops.admit_experts(*layer, expected, counts[1], call % 7 > 0)
            for name, tensor in (vars(found) | moves._asdict()).items():
                self.assertTrue(torch.equal(tensor, (vars(expected) | due._asdict())[name]), (call, name))
        self.assertEqual(*counts.tolist())
        self.assertEqual([count > 0 for count in counts[0].tolist()], [True, bool(records), True, bool(records)])

    def test_from_the_host(self):
        self.compare(4, 6, 9, 0, 30, (1, 2, 200))

    def test_from_the_host_and_the_disk(self):
        self.compare(5, 6, 6, 11, 40, (1, 2, 5))

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_at_the_published_size(self):
        for slots, records in [(3400, 0), (7000, 5000), (384, 700)]:
            self.compare(41, 384, slots, records, 400, (1, 1, 2, 6, 64, 8000))


class TestCopies(unittest.TestCase):
    def test_only_the_listed_experts_move(self):
        records = random_bytes(5, 40_000 + 96)
        sources = [records[:, :40_000].unflatten(1, (50, 800)), records[:, 40_000:].view(torch.int32)]
        for pairs in ([[3, 0, -1], [1, 2, -1]], [[4], [0]], [[-1], [-1]]):
            found = [random_bytes(3, 50, 800), random_bytes(3, 96).view(torch.int32)]
            expected = [each.clone() for each in found]
            KERNELS.copy_experts(sources, found, integers(pairs))
            Ops.copy_experts(sources, expected, integers(pairs))
            self.assertTrue(all(map(torch.equal, found, expected)), pairs)

    def test_stored_experts_get_the_bytes_that_loading_gives(self):
        forms = [
            (KERNELS.store_experts, Ops.prepare_experts),
            (expert_striping.store_experts, expert_layout.prepare_experts),
        ]
        for outputs, inputs in [(32, 32), (64, 288), *[(4608, 5120), (5120, 2304)] * ON_GPU]:
            codes, scales = (
                random_bytes(3, outputs, inputs // 2),
                random_bytes(3, outputs, inputs // 32, low=105, high=122),
            )
            codes[1, ::2, :16], scales[1, ::2, 0], scales[0, 3], scales[0, 5, 0] = 0x80, 200, 0, 255
            stored = Fp4Experts(codes, scales)
            for store, prepare in forms:
                prepared = prepare(stored)
                pool = prepared.resized(4)
                pool.codes.fill_(7), pool.scales.fill_(7)
                store(stored, pool, integers([3, 1, NOWHERE]))
                for found, due in [(pool.codes, prepared.codes), (pool.scales, prepared.scales)]:
                    torch.testing.assert_close(found[[3, 1]], due[:2], rtol=0, atol=0, equal_nan=True)
                    self.assertTrue((found[::2] == 7).all())


if __name__ == "__main__":
    unittest.main()
