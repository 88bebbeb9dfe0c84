"""Watching the processes that a test has started."""

import time
from pathlib import Path


def wait_until(condition, seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return value


def children(pid):
    return [int(file.parent.name) for file in Path("/proc").glob("[0-9]*/stat") if _status(file)[1] == pid]


def is_running(pid):
    return _status(Path(f"/proc/{pid}/stat"))[0] not in "ZX"


def _status(file):
    """The state's letter and the parent's id."""
    try:
        state, parent = file.read_text(errors="replace").rpartition(")")[2].split()[:2]
    except OSError:
        return "X", None
    return state, int(parent)
