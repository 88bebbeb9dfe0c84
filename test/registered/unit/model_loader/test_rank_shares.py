"""A rank reads its own share of a checkpoint and no more, and its progress bar counts just that."""

import os
import re
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import WHOLE, Share
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader import loader
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.models.base import ModelOptions
from sgl_kernel_ext.ops import Ops
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci
from testkit.tables import write_sparse
from testkit.trainer import read_tensors

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

DIVIDED = re.compile(r"^head\.|(?<!indexer)\.wq_b\.|\.wo_[ab]\.|attn_sink|experts\.|engram\.embed\.")


def bytes_through_system_calls():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


class TestRankShares(unittest.TestCase):
    def load(self, rank, dtype, **flags):
        """The bytes that came through system calls or out of mappings, and the bar."""
        args = ServerArgs(model_path=str(TINY_CHECKPOINT), language_only=True, **flags)
        model, layout = loader.ModelLoader(ModelConfig.load(args), False, args.layout(rank)), args.layout(rank)
        options = ModelOptions(1, 16, range(1536), keep_routing=False, round_wo_a_input=True)
        with mock.patch.object(np, "copyto", wraps=np.copyto) as copies, mock.patch.object(loader, "tqdm") as bar:
            before = bytes_through_system_calls()
            model.load(options, Ops(), torch.device("cpu"), dtype, Parallel(layout))
            read = bytes_through_system_calls() - before
        mapped = sum(call.args[1].nbytes for call in copies.call_args_list if not call.args[1].flags.writeable)
        shown = sum(call.args[0] for call in bar.return_value.__enter__.return_value.update.call_args_list)
        return read + mapped, shown, bar.call_args.kwargs["total"]

    @unittest.skipUnless(Path("/proc/self/io").exists(), "needs the kernel's count of bytes read")
    def test_bytes_read(self):
        text = ("layers.", "embed.", "head.", "norm.")
        sizes = {name: tensor.nbytes for name, tensor in read_tensors(TINY_CHECKPOINT).items() if name.startswith(text)}
        share = sum(size // 4 if DIVIDED.search(name) else size for name, size in sizes.items())
        for rank, dtype, experts in [(1, torch.bfloat16, 1), (3, torch.float32, 2)]:
            read, shown, total = self.load(rank, dtype, tp_size=4, ep_size=experts)
            self.assertEqual((shown, total), (share, share))
            self.assertAlmostEqual(read, share, delta=4096)  # the count itself is read from a file

    def test_columns_past_four_gibibytes_and_a_file_that_shrinks(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        file, values = folder / "model.safetensors", torch.randn(5, 1000)
        offset = write_sparse(file, {"before": ("U8", [2**32 + 4]), "w": ("F32", [5, 1000])})["w"]
        with file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(values.numpy().tobytes())
        checkpoint, part = Checkpoint(folder, False), Part.share("w", "matrix", torch.empty(5, 250), WHOLE, Share(3, 4))
        checkpoint.fill([part])
        self.assertTrue(part.destination.equal(values[:, 750:]))
        os.truncate(file, offset + 100)
        with self.assertRaisesRegex(StartupError, "shrank"):
            checkpoint.fill([part])


if __name__ == "__main__":
    unittest.main()
