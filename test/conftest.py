"""Makes pytest treat the registered files as `run_suite.py` does."""

import functools
import gc

# pytest imports every file into one process, so Triton's mode must be settled before any of them loads it.
from testkit.kernels import DEVICE

import pytest

from testkit.suites import read_registrations


@functools.cache
def _registrations(path):
    entries = read_registrations(path)
    return [entry for entry in entries if entry.hw == DEVICE] or entries


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that the files import stay to the end, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    # The longest files come first, so that parallel workers end together.
    items.sort(key=lambda item: -max(entry.est_time for entry in _registrations(item.path)))
    for item in items:
        reasons = [entry.disabled or (entry.nightly and "nightly") for entry in _registrations(item.path)]
        if all(reasons):
            item.add_marker(pytest.mark.skip(reason=reasons[0]))
