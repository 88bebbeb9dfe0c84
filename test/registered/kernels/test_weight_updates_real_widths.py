"""At the published widths, updates rewrite the kernels' layouts in place and in bounded memory."""

import contextlib
import random
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from sgl_kernel_ext.hopper.expert_layout import StripedExperts
from sgl_kernel_ext.hopper.linear import TiledWeight
from testkit.real_widths import dummy_tensors, real_widths, write_real_widths
from testkit.registry import register_cuda_ci
from testkit.trainer import retrained, trainer_of

register_cuda_ci(est_time=50, stage="base-b", runner_config="1-gpu-small")

FLAGS = {"disable_radix_cache": True, "max_running_requests": 1, "chunked_prefill_size": 64}


def reply(server):
    return server.generate(range(1000, 1300), 16)


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestUpdatesAtRealWidths(unittest.TestCase):
    def test_whole_layers_and_single_matrices(self):
        server = real_widths(**FLAGS, max_total_tokens=4096, context_length=4096)
        updater, fresh, tensors = server.runner.updater, reply(server), dummy_tensors(server.config)
        if torch.cuda.get_device_capability() == (9, 0):
            layouts = {type(packed.weight) for packed in updater._writer._loaded.packed}
            self.assertEqual(layouts, {TiledWeight, StripedExperts})
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        write_real_widths(folder)
        save_file(tensors, folder / "model.safetensors")
        layers = {name: tensor for name, tensor in tensors.items() if name.startswith("layers.")}
        matrices = sorted({name.rpartition(".")[0] for name in layers if name.endswith(".scale")})
        random.Random(0).shuffle(matrices)
        pairs = [{name: layers[name] for name in (f"{stem}.weight", f"{stem}.scale")} for stem in matrices]
        trainer = self.enterContext(contextlib.closing(trainer_of(server)))

        held = torch.cuda.memory_allocated()
        trainer.send(retrained(layers))
        self.assertNotEqual(reply(server).tokens, fresh.tokens)
        updater.from_disk(str(folder))
        self.assertEqual(reply(server), fresh)

        with mock.patch.object(updater, "_check_free_memory"):  # it takes the bound itself
            torch.cuda.reset_peak_memory_stats()
            for pair in pairs:  # each leaves the rest of its stack as it was
                trainer.send(retrained(pair))
            self.assertNotEqual(reply(server).tokens, fresh.tokens)
            for pair in pairs:
                trainer.send(pair)
            self.assertEqual(reply(server), fresh)
            updater.from_disk(str(folder))
        self.assertLess(torch.cuda.max_memory_allocated() - held, updater._writer.scratch_bytes)
        self.assertLess(torch.cuda.memory_allocated() - held, 1 << 20)


if __name__ == "__main__":
    unittest.main()
