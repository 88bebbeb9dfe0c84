"""`--enable-deterministic-inference` is accepted where the same bits are promised, and names the cause elsewhere."""

import tempfile
import unittest

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.same_bits import why_bits_vary
from sgl_engram.configs.server_args import ServerArgs
from testkit.fixtures import TINY_CHECKPOINT
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci
from testkit.tiny_llama import write_llama

register_cpu_ci(est_time=3, suite="base-a-test-cpu")


def cause(providers, model=TINY_CHECKPOINT):
    return why_bits_vary(ModelConfig.load(ServerArgs(model_path=str(model))), "cuda", providers)


class TestSameBits(unittest.TestCase):
    def test_v41_on_our_kernels_has_them(self):
        self.assertIsNone(cause({"hopper", "portable"}))
        self.assertIsNone(cause({"portable", "reference"}))  # such as for the weights' layouts

    def test_each_refusal_names_its_cause(self):
        llama = self.enterContext(tempfile.TemporaryDirectory())
        write_llama(llama)
        self.assertIn("LlamaForCausalLM", cause({"portable"}, llama))
        self.assertIn("flashinfer", cause({"hopper", "flashinfer"}))
        self.assertIn("--kernels reference", cause({"reference"}))

    def test_a_cpu_does_not_start(self):
        with self.assertRaisesRegex(StartupError, "--enable-deterministic-inference cannot be honoured: a CPU"):
            InProcess(device="cpu", enable_deterministic_inference=True)


if __name__ == "__main__":
    unittest.main()
