"""The wheel and a git install, each in a new environment outside the checkout, serve the embedded model.

The environments borrow the dependencies of this one, so that nothing is downloaded.
"""

import os
import subprocess
import sysconfig
import tempfile
import unittest
import venv
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from testkit.fixtures import REPOSITORY
from testkit.registry import register_cpu_ci
from testkit.server import launch_server

register_cpu_ci(est_time=15, suite="base-b-test-cpu")


class TestInstalls(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(self.folder)

    def check(self, source):
        root = self.folder / "environment"
        venv.create(root, symlinks=True)
        (packages,), python = root.glob("lib/*/site-packages"), root / "bin" / "python"
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # without its link to the checkout
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
        alone = {"PYTHONPATH": ""}
        subprocess.run([python, "-m", "pip", *install, source], env=os.environ | alone, check=True)
        self.assertTrue(list(packages.glob("sgl_kernel_ext/hopper/csrc/*.cu")))
        with launch_server("--max-total-tokens", 1024, model=None, env=alone, python=python) as server:
            body = {"messages": [{"role": "user", "content": "Count to five."}], "temperature": 0}
            (choice,) = server.post("/v1/chat/completions", body)["choices"]
            self.assertIn("1, 2, 3, 4, 5", choice["message"]["content"])
            self.assertTrue(Path(server.get("/model_info")["model_path"]).is_relative_to(packages))

    def test_the_wheel(self):
        (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(self.folder), versions=["standard"])
        self.check(wheel)

    @unittest.skipUnless((REPOSITORY / ".git").exists(), "this is no git checkout")
    def test_from_git(self):
        self.check(f"git+{REPOSITORY.as_uri()}")


if __name__ == "__main__":
    unittest.main()
