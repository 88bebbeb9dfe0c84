"""The expert cache's kernels, against their references."""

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

KERNELS, CPU = Ops(PORTABLE), torch.device("cpu")


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


class TestAdmission(unittest.TestCase):
    def compare(self, layers, experts, slots, records, calls, row_counts):
        """A rank that has the middle third of each layer. Without `records`, the host has every expert."""
        draw, total, own = random.Random(slots), layers * experts, range(experts, 2 * experts)
        expected, recorded = Directory.empty(total, slots, records, CPU), draw.sample(range(total), records or total)
        expected.record_of[recorded] = torch.arange(len(recorded), dtype=torch.int32)
        expected.record_owners.copy_(torch.tensor(recorded[:records]))
        found = Directory(*(tensor.to(DEVICE, copy=True) for tensor in vars(expected).values()))
        counts, states = torch.zeros(4, dtype=torch.int64), ([], [])
        sides = (KERNELS, found, counts.to(DEVICE, copy=True), states[0]), (Ops, expected, counts, states[1])
        for call in range(calls):
            chosen = (torch.randn(draw.choice(row_counts), 3) * experts / 2 + 1.5 * experts).int()
            chosen, base = chosen.clamp(-1, -1 if call % 13 == 5 else 3 * experts - 1), draw.randrange(layers) * experts
            for ops, directory, tally, seen in sides:
                directory.locked.zero_()[call % slots :][: (slots - experts) // 2].fill_(1)
                given = chosen.to(tally.device, non_blocking=True)
                moves = ops.admit_experts(given, own, base, directory, tally, call % 7 > 0)
                seen.append(torch.cat([each.flatten() for each in (*vars(directory).values(), *moves, tally.int())]))
        kernels = torch.cat(states[0]).cpu().split([len(state) for state in states[1]])
        self.assertEqual([call for call in range(calls) if not torch.equal(kernels[call], states[1][call])], [])
        self.assertEqual([count > 0 for count in counts.tolist()], [True, bool(records), True, bool(records)])

    def test_from_the_host(self):
        self.compare(4, 6, 9, 0, 30, (1, 2, 200))

    def test_from_the_host_and_the_disk(self):
        self.compare(5, 6, 6, 11, 40, (1, 2, 5))

    @unittest.skipUnless(ON_GPU, "needs a GPU")
    def test_at_the_published_size(self):
        for slots, records in [(3400, 0), (7000, 5000), (384, 700)]:
            self.compare(41, 384, slots, records, 250, (1, 1, 2, 6, 64, 8000))


class TestCopies(unittest.TestCase):
    def test_only_the_listed_experts_move(self):
        def fields(memory):
            return [memory[:, :40_000].unflatten(1, (50, 800)), memory[:, 40_000:].view(torch.int32)]

        for copies in ([[1, 2, 0, 3, -1], [4, -1, 1, -1, -1], [3, 0, -1, -1, -1]], [[0], [-1], [4]], [[-1]] * 3):
            found = [random_bytes(4, 40_096), random_bytes(5, 40_096)]
            expected = [each.clone() for each in found]
            KERNELS.copy_experts(*map(fields, found), integers(copies))
            Ops.copy_experts(*map(fields, expected), integers(copies))
            self.assertTrue(all(map(torch.equal, found, expected)), copies)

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
            self.assertTrue(torch.equal(expert_striping.prepare_experts(stored).codes, prepared.codes))


if __name__ == "__main__":
    unittest.main()
