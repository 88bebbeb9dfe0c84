"""The suite runner, on the real test tree and on small trees of its own."""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

from testkit.fixtures import REPOSITORY
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=8, suite="base-a-test-cpu")

CPU = 'register_cpu_ci(est_time=1, suite="base-a-test-cpu")'
CUDA = 'register_cuda_ci(est_time=1, stage="base-b", runner_config="1-gpu-small")'
FILE = """\
import os, pathlib, subprocess, time, unittest
from testkit.registry import register_cpu_ci, register_cuda_ci
{registration}
class Test(unittest.TestCase):
    def test(self):
{body}
{ending}
"""
# The child holds a pipe open for as long as it lives, so the pipe's reader sees it end.
START_A_CHILD_AND_HANG = """
subprocess.Popen(["sleep", "60"], stdout=open("pipe", "w"))
time.sleep(60)
"""


class TestTheRealTree(unittest.TestCase):
    def test_every_file_is_registered_and_ends_by_running_itself(self):
        listed = set()
        for hw in ("cpu", "cuda"):
            command = [sys.executable, REPOSITORY / "test/run_suite.py", "--hw", hw, "--nightly", "--list"]
            listed.update(subprocess.check_output(command, text=True).splitlines())
        self.assertIn("registered/unit/testkit/test_run_suite.py", listed)
        for path in (REPOSITORY / "test/registered").rglob("*.py"):
            self.assertTrue(path.name.startswith("test_"), f"pytest would pass {path} by")
            self.assertTrue(path.read_bytes().endswith(b"    unittest.main()\n"), path)


class TestSmallTrees(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copy(REPOSITORY / "test/run_suite.py", self.root)
        shutil.copytree(REPOSITORY / "test/testkit", self.root / "testkit")

    def add(self, name, registration=CPU, body="pass", ending="unittest.main()"):
        path = self.root / "registered" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(FILE.format(registration=registration, body=textwrap.indent(body, " " * 8), ending=ending))

    def start(self, *args):
        command = [sys.executable, self.root / "run_suite.py", *args]
        return self.enterContext(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))

    def run_suite(self, *args, status):
        process = self.start(*args)
        output = process.communicate()[0]
        self.assertEqual(process.returncode, status, output)
        return output

    def test_hardware_suite_and_nightly_choose_the_files(self):
        self.add("test_a.py")
        self.add("test_b.py", 'register_cpu_ci(9, "other")')
        self.add("test_both.py", f"{CPU}\n{CUDA}")
        self.add("test_night.py", 'register_cpu_ci(1, "other", nightly=True)')
        for args, expected in (
            ("--hw cpu", ["b", "a", "both"]),
            ("--hw cpu --suite base-a-test-cpu", ["a", "both"]),
            ("--hw cpu --suite other --nightly", ["b", "night"]),
            ("--hw cuda --suite base-b-test-1-gpu-small", ["both"]),
        ):
            output = self.run_suite(*args.split(), "--list", status=0)
            self.assertEqual(output.split(), [f"registered/test_{name}.py" for name in expected])

    def test_each_file_gets_a_line_and_a_failure_its_output(self):
        self.add("unit/test_good.py", body='assert os.environ["CUDA_VISIBLE_DEVICES"] == ""')
        self.add("unit/test_bad.py", body='self.fail("the cause")')
        self.add("unit/test_idle.py", ending="")
        self.add("unit/test_off.py", 'register_cpu_ci(1, "x", disabled="a reason")', body="self.fail()")
        self.add("unit/test_skips.py", body='self.skipTest("no GPU")')
        output = self.run_suite("--hw", "cpu", status=1)
        self.assertIn("PASSED registered/unit/test_good.py", output)
        self.assertRegex(output, r"(?s)FAILED registered/unit/test_bad.py.*the cause")
        self.assertRegex(output, r"FAILED registered/unit/test_idle.py.*\nNo test ran")
        self.assertIn("DISABLED registered/unit/test_off.py: a reason", output)
        self.assertRegex(output, r"PASSED registered/unit/test_skips.py.*skipped=1")
        self.assertTrue(output.endswith("2 of 4 files passed\n"))

    def test_bare_names_run_only_those_files(self):
        self.add("unit/deep/test_one.py")
        self.add("e2e/test_two.py", CUDA)
        self.add("test_bad.py", body="self.fail()")
        self.assertIn("2 of 2 files passed", self.run_suite("test_one.py", "test_two", status=0))
        self.assertIn("Did you mean test_one.py?", self.run_suite("test_onne.py", status=2))

    def test_jobs_run_side_by_side(self):
        os.mkfifo(self.root / "pipe")
        self.add("test_reader.py", body='assert pathlib.Path("pipe").read_text() == "hello"')
        self.add("test_writer.py", body='pathlib.Path("pipe").write_text("hello")')
        self.run_suite("--hw", "cpu", "--jobs", "2", "--timeout-per-file", "60", status=0)

    def test_mistakes_in_the_tree_are_errors_that_name_the_file(self):
        self.add("test_good.py")
        for registration, message in (
            ("", "test_wrong.py calls neither"),
            (f"if True: {CPU}", "test_wrong.py calls neither"),
            ("register_cpu_ci(est_time=1)", "test_wrong.py:3.*suite"),
            ("register_cpu_ci(1, suite=os.name)", "test_wrong.py:3.*literals"),
        ):
            self.add("test_wrong.py", registration)
            self.assertRegex(self.run_suite("--hw", "cpu", status=2), message)
        self.add("test_wrong.py")
        self.assertIn("suites are: base-a-test-cpu", self.run_suite("--hw", "cpu", "--suite", "typo", status=2))
        self.add("unit/test_good.py")
        self.assertIn("have the same name", self.run_suite("--hw", "cpu", status=2))

    def test_a_file_that_hangs_is_stopped(self):
        self.add("test_hangs.py", body="time.sleep(60)")
        self.assertIn("STOPPED", self.run_suite("--hw", "cpu", "--timeout-per-file", "0.1", status=1))

    def test_ending_the_runner_ends_what_the_files_started(self):
        os.mkfifo(self.root / "pipe")
        self.add("test_hangs.py", body=START_A_CHILD_AND_HANG)
        runner = self.start("--hw", "cpu")
        with (self.root / "pipe").open() as pipe:
            runner.terminate()
            self.assertEqual(runner.wait(), 128 + signal.SIGTERM)
            self.assertEqual(select.select([pipe], [], [], 30)[0], [pipe])


if __name__ == "__main__":
    unittest.main()
