"""Plain tensors arrive with their stored values, in every dtype, share and stacking."""

import tempfile
import unittest
from pathlib import Path

import torch
from safetensors.torch import save_file

from sgl_engram.configs.ranks import Share
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.weights import Weights
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_kernel_ext.ops import Ops
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

SHAPES = {"q.weight": (8, 12), "k.weight": (4, 12), "v.weight": (4, 12), "q.bias": (8,), "k.bias": (4,)}
SHAPES |= {f"{expert}.{name}.weight": (6, 12) for expert in range(3) for name in ("gate", "up")}


class TestPlainWeights(unittest.TestCase):
    def each(self):
        """Weights, and what their tensors should hold."""
        folder, generator = Path(self.enterContext(tempfile.TemporaryDirectory())), torch.Generator().manual_seed(0)
        save_file({"q.weight": torch.zeros(1)}, folder / "adapter_model.safetensors")
        for stored in (torch.bfloat16, torch.float16, torch.float32):
            tensors = {name: torch.randn(shape, generator=generator).to(stored) for name, shape in SHAPES.items()}
            save_file(tensors, folder / "model.safetensors")
            for served in (torch.bfloat16, torch.float32):
                weights = Weights(Checkpoint(folder, False), Ops(), torch.device("cpu"), served, Parallel())
                yield weights, {name.removesuffix(".weight"): tensor.to(served) for name, tensor in tensors.items()}

    def assert_same(self, got, wanted):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)

    def test_a_stack_with_a_share_for_each_matrix(self):
        shares = {"q": Share(3, 4), "k": Share(1, 2)}
        for weights, t in self.each():
            self.assert_same(weights.stack({"q": 8, "k": 4}, 12, shares), torch.cat([t["q"][6:], t["k"][2:]]))
            self.assert_same(weights.biases({"q": 8, "k": 4}, shares), torch.cat([t["q.bias"][6:], t["k.bias"][2:]]))

    def test_columns(self):
        for weights, t in self.each():
            for index in range(3):
                got = weights.matrix(["q"], 8, 12, columns=Share(index, 3))
                self.assert_same(got, t["q"][:, 4 * index : 4 * index + 4])

    def test_side_by_side(self):
        for weights, t in self.each():
            self.assert_same(weights.side_by_side(["k", "v"], 4, 12), torch.cat([t["k"], t["v"]], 1))

    def test_experts(self):
        for weights, t in self.each():
            wanted = torch.stack([torch.cat([t[f"{e}.gate"][3:], t[f"{e}.up"][3:]]) for e in (1, 2)])
            self.assert_same(weights.plain_experts(["gate", "up"], range(1, 3), 6, 12, rows=Share(1, 2)), wanted)

    def test_a_table_loaded_or_mapped(self):
        for weights, t in self.each():
            values, files = torch.empty(3, 12, dtype=weights.dtype), weights.source
            weights.fill_plain_table("q", 8, range(2, 5), values)
            self.assert_same(values, t["q"][2:5])
            mapped = torch.tensor(files.map("q.weight").array).view(files.dtype("q.weight"))
            self.assert_same(mapped.to(weights.dtype), t["q"])


if __name__ == "__main__":
    unittest.main()
