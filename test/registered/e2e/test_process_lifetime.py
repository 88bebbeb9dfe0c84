"""However a real server ends, it ends whole."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from testkit.fixtures import TINY_CHECKPOINT
from testkit.processes import children, is_running, wait_until
from testkit.registry import register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=15, suite="base-b-test-cpu")

FLAGS = ["--device", "cpu", "--dtype", "float32", "--max-total-tokens", "8192"]
ENDLESS = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 8000, "ignore_eos": True}}

UNGUARDED_SCRIPT = """
import os
import sgl_engram
from testkit.processes import children

engine = sgl_engram.Engine(model_path=os.environ["MODEL"], device="cpu", max_total_tokens=256)
print(len(engine.generate("Hello", {"max_new_tokens": 2, "ignore_eos": True})["output_ids"]), *children(os.getpid()))
"""


class ProcessLifetimeTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_python(self, *arguments):
        environment = os.environ | {"MODEL": str(TINY_CHECKPOINT), "OMP_NUM_THREADS": "1"}
        return subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
        )

    def test_killing_either_process_ends_both_and_frees_the_port(self):
        with launch_server(*FLAGS, env={"TMPDIR": str(self.folder)}) as server:
            (scheduler,) = children(server.process.pid)
            stream = server.stream("/generate", ENDLESS)
            next(stream)
            server.process.kill()
            server.process.wait()
            wait_until(lambda: not is_running(scheduler))
            stream.close()
        self.assertEqual([path for path in self.folder.rglob("*") if not path.is_dir()], [])

        with launch_server(*FLAGS, "--port", server.port) as server:
            stream = server.stream("/generate", ENDLESS)
            next(stream)
            os.kill(children(server.process.pid)[0], signal.SIGKILL)
            self.assertIn("scheduler", list(stream)[-1]["error"]["message"])
            self.assertEqual(server.process.wait(60), 1)

    def test_a_script_needs_neither_a_main_guard_nor_a_shutdown(self):
        script = self.folder / "script.py"
        script.write_text(UNGUARDED_SCRIPT)
        result = self.run_python(script)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertNotIn("Traceback", result.stderr)
        tokens, scheduler = map(int, result.stdout.split())
        self.assertEqual((tokens, is_running(scheduler)), (2, False))

    def test_a_damaged_checkpoint_ends_the_start_with_its_cause(self):
        model = Path(shutil.copytree(TINY_CHECKPOINT, self.folder / "model", copy_function=shutil.copyfile))
        model.chmod(0o700)
        shard = sorted(model.glob("*.safetensors"))[1]
        os.truncate(shard, shard.stat().st_size - 100)
        result = self.run_python("-m", "sgl_engram.launch_server", "--model-path", model, "--port", "0", *FLAGS)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr.splitlines()[-1], f"^error: .*{shard.name}")
        self.assertNotIn("Traceback", result.stderr)


if __name__ == "__main__":
    unittest.main()
