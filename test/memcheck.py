"""Run the kernels' tests under compute-sanitizer's memcheck, synccheck or racecheck, side by side on one GPU.

python test/memcheck.py [--tools TOOL ...] [--jobs N] [--timeout SECONDS] [-k WORD ...]

It fails if a tool finds an error, a test fails, or a tool's time runs out. Warm kernel caches make it much quicker.
Tests that need CUDA graphs are skipped, and those that find the GPU's memory full are run again by fewer workers.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

KERNEL_TESTS = Path(__file__).with_name("registered") / "kernels"
# Parts of the names of torch's and cuBLAS's kernels. The references run on those, and checking them would take hours.
FOREIGN_KERNELS = ("at6native", "at4cuda", "at_cuda_detail", "cutlass", "cublas", "nvjet", "xmma", "gemv", "gemmSN")
FOREIGN_TESTS = "test_library_kernels"
TOOLS = {"memcheck": ["--padding=256"], "synccheck": [], "racecheck": []}  # with their own options
MAX_JOBS = 8  # twice as many fill an 80 GB GPU


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for member in suite:
        yield from cases(member) if isinstance(member, unittest.TestSuite) else [member]


def work(claims: Path, words: list[str]) -> bool:
    """Run the tests that no other worker has claimed, and say whether they all passed."""
    import torch

    passed = True
    no_graphs = unittest.SkipTest("graphs need the caching allocator")
    for case in cases(unittest.defaultTestLoader.discover(str(KERNEL_TESTS), "test_*_kernels.py")):
        if case.id().startswith(FOREIGN_TESTS) or (words and not any(word in case.id() for word in words)):
            continue
        try:
            (claims / case.id()).mkdir()
        except FileExistsError:
            continue
        result, start = unittest.TestResult(), time.monotonic()
        with mock.patch.object(torch.cuda, "graph", side_effect=no_graphs):
            unittest.TestSuite([case]).run(result)
        verdict = "FAILED" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"
        traces = [trace for _, trace in result.errors + result.failures]
        if any("out of memory" in trace for trace in traces):
            print(f"The GPU's memory ran out in {case.id()}.", flush=True)
            break
        print(f"{time.monotonic() - start:5.1f} s  {verdict:7}  {case.id()}", *traces, sep="\n", flush=True)
        (claims / case.id() / "done").touch()
        passed &= result.wasSuccessful()
    return passed


def succeeds(worker: subprocess.Popen[bytes], deadline: float) -> bool:
    try:
        return worker.wait(max(deadline - time.monotonic(), 0)) == 0
    except subprocess.TimeoutExpired:
        os.killpg(worker.pid, signal.SIGKILL)
        print("A worker ran out of time.")
        return False


def supervise(tool: str, jobs: int, timeout: float) -> bool:
    if shutil.which("compute-sanitizer") is None:
        sys.exit("compute-sanitizer is not on PATH. It comes with the CUDA toolkit.")
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no", *TOOLS[tool]]
    sanitizer += [word for part in FOREIGN_KERNELS for word in ("--kernel-name-exclude", f"kns={part}")]
    # Within a block of the caching allocator, an access past a tensor's end would go unnoticed.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as claims:
        command = [*sanitizer, sys.executable, *sys.argv, "--claims", claims]
        deadline = time.monotonic() + timeout
        while True:
            workers = [subprocess.Popen(command, env=environment, start_new_session=True) for _ in range(jobs)]
            outcomes = [succeeds(worker, deadline) for worker in workers]
            claimed = list(Path(claims).iterdir())
            unfinished = [claim for claim in claimed if not (claim / "done").exists()]
            if not (unfinished and all(outcomes) and (jobs := jobs // 2)):
                break
            for claim in unfinished:
                claim.rmdir()
    print(f"{len(claimed) - len(unfinished)} tests ran under {tool}.")
    for claim in unfinished:
        print(f"Unfinished: {claim.name}")
    return bool(claimed) and not unfinished and all(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=["memcheck", "synccheck"])
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), MAX_JOBS))
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS")
    parser.add_argument("-k", dest="words", nargs="+", default=[], metavar="WORD", help="only tests so named")
    parser.add_argument("--claims", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.claims:
        sys.exit(not work(options.claims, options.words))
    passed = [supervise(tool, options.jobs, options.timeout) for tool in options.tools]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
