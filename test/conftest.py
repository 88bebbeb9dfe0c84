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


def _is_nightly(item):
    in_class = DEVICE == "cpu" and item.name in vars(item.cls).get("nightly_tests", ())
    return in_class or all(entry.nightly for entry in _registrations(item.path))


def pytest_addoption(parser):
    parser.addoption("--nightly", action="store_true", help="also run the slow tests that CI leaves out")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that the files import stay to the end, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    # The longest files come first, so that parallel workers end together.
    items.sort(key=lambda item: -max(entry.est_time for entry in _registrations(item.path)))
    for item in items:
        if all(reasons := [entry.disabled for entry in _registrations(item.path)]):
            item.add_marker(pytest.mark.skip(reason=reasons[0]))
        elif _is_nightly(item) and not config.getoption("nightly"):
            item.add_marker(pytest.mark.skip(reason="nightly"))
