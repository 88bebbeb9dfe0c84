"""Run registered test files, each in a process of its own, and print a line for each.

python3 test/run_suite.py --hw cpu --suite base-a-test-cpu
python3 test/run_suite.py --hw cuda --jobs 8
python3 test/run_suite.py test_ngram_embedding_manager.py
"""

import argparse
import contextlib
import difflib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testkit.suites import RegistrationError, find_test_files, read_registrations

TEST_ROOT = Path(__file__).resolve().parent
IMPORT_ROOTS = (TEST_ROOT.parent / "python", TEST_ROOT.parent, TEST_ROOT)
# As in scripts/test.sh: a heap that keeps its pages, and huge ones.
HEAP = "glibc.malloc.mmap_threshold=0x40000000:glibc.malloc.trim_threshold=0x40000000:glibc.malloc.hugetlb=1"


class Run:
    """One test file's process. It leads a process group, so that ending it ends the servers it started."""

    def __init__(self, path, env):
        self.name = str(path.relative_to(TEST_ROOT))
        self.started = time.monotonic()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, self.name, "-f"],
            cwd=TEST_ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    @property
    def seconds(self):
        return time.monotonic() - self.started

    def finish(self):
        """End whatever still runs, print the file's line, and say whether it passed."""
        status = self.process.poll()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        with self._output:
            self._output.seek(0)
            output = self._output.read()
        if status == 0 and "\nRan " not in output.replace("\nRan 0 tests", ""):
            status, output = 1, output + "No test ran. Does the file end with unittest.main()?\n"
        verdict = {0: "PASSED", None: "STOPPED"}.get(status, "FAILED")
        skipped = output.rpartition("\nOK")[2].partition("\n")[0] if status == 0 else ""
        print(f"{verdict} {self.name} in {self.seconds:.1f} s{skipped}", flush=True)
        if status != 0:
            print(output, flush=True)
        return status == 0


def run_files(paths, env, jobs, timeout):
    """The number of files that did not pass."""
    waiting, running, failures = list(paths), [], 0
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(Run(waiting.pop(0), env))
            time.sleep(0.05)
            for run in [run for run in running if run.process.poll() is not None or run.seconds > timeout]:
                running.remove(run)
                failures += not run.finish()
    finally:
        for run in running:
            run.finish()
    return failures


def choose_by_name(names):
    files, chosen = find_test_files(TEST_ROOT), []
    for name in names:
        bare = Path(name).with_suffix(".py").name
        if bare not in files:
            hints = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(bare, files, n=1))
            raise RegistrationError(f"No test file is called {bare}.{hints}")
        read_registrations(files[bare])
        chosen.append(files[bare])
    return list(dict.fromkeys(chosen))


def choose_by_suite(hw, suite, nightly):
    """The longest files come first, so that parallel jobs end together."""
    declared = [entry for path in find_test_files(TEST_ROOT).values() for entry in read_registrations(path)]
    on_hardware = [entry for entry in declared if entry.hw == hw]
    wanted = [entry for entry in on_hardware if suite in (None, entry.suite) and (nightly or not entry.nightly)]
    if not wanted:
        known = ", ".join(sorted({entry.suite for entry in on_hardware})) or "none"
        raise RegistrationError(f"No file is registered for that. The {hw} suites are: {known}.")
    for entry in wanted:
        if entry.disabled:
            print(f"DISABLED {entry.path.relative_to(TEST_ROOT)}: {entry.disabled}")
    wanted.sort(key=lambda entry: -entry.est_time)
    return list(dict.fromkeys(entry.path for entry in wanted if not entry.disabled))


def environment(hw):
    env = {"OMP_NUM_THREADS": "1", "GLIBC_TUNABLES": HEAP, **os.environ}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, IMPORT_ROOTS), env.get("PYTHONPATH")]))
    if hw == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    return env


def has_gpu():
    import torch

    return torch.cuda.is_available()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="FILE", help="bare file names to run, in place of a suite")
    parser.add_argument("--hw", choices=["cpu", "cuda"], help="the hardware to use; cpu hides any GPU")
    parser.add_argument("--suite", help="one suite; by default, all of the hardware's")
    parser.add_argument("--nightly", action="store_true", help="include the files registered as nightly")
    parser.add_argument("--jobs", "-j", type=int, default=1, help="how many files run side by side")
    parser.add_argument("--timeout-per-file", type=float, default=1200, metavar="SECONDS")
    parser.add_argument("--list", action="store_true", help="print the files and run nothing")
    args = parser.parse_args()
    if not (args.names or args.hw):
        parser.error("give --hw, or the names of files")
    if args.names and (args.suite or args.nightly):
        parser.error("give either the names of files or a suite")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        paths = choose_by_name(args.names) if args.names else choose_by_suite(args.hw, args.suite, args.nightly)
    except RegistrationError as error:
        parser.error(str(error))
    if args.list:
        print(*(path.relative_to(TEST_ROOT) for path in paths), sep="\n")
        return 0
    if args.hw == "cuda" and not has_gpu():
        parser.error("--hw cuda needs a GPU, and torch sees none")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # unwind, to end the running files
    failures = run_files(paths, environment(args.hw), args.jobs, args.timeout_per_file)
    print(f"{len(paths) - failures} of {len(paths)} files passed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
