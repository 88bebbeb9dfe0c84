"""Makes pytest treat the registered files as `run_suite.py` does."""

import functools

# pytest imports every file into one process, so Triton's mode must be settled before any of them loads it.
import testkit.kernels  # noqa: F401

import pytest

from testkit.suites import read_registrations


def pytest_collection_modifyitems(items):
    registrations = functools.cache(read_registrations)
    for item in items:
        reasons = [entry.disabled or (entry.nightly and "nightly") for entry in registrations(item.path)]
        if all(reasons):
            item.add_marker(pytest.mark.skip(reason=reasons[0]))
