"""pytest imports every test file into one process, so Triton's mode is settled here, before any of them loads it."""

import testkit.kernels  # noqa: F401
