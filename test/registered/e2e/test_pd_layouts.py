"""More pairs of layouts behind the router."""

import unittest

from testkit import split_cases
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=90, suite="base-b-test-cpu", nightly=True)


class TestTowardsMoreRanks(split_cases.SplitCase):
    PREFILL = ("--decoder-replay", "off", "--max-stored-windows", 0)
    DECODE = ("--tp-size", 2, "--ep-size", 2, *split_cases.SplitCase.DECODE)


@split_cases.needs("nixl_cu12")
class TestTowardsMoreRanksOverNixl(TestTowardsMoreRanks):
    BACKEND = "nixl"


class TestOnlyPrefillHasDraftsAndHostTables(split_cases.SplitCase):
    PREFILL = ("--engram-config", '{"placement": "cpu"}', "--speculative-algorithm", "DSPARK")
    DECODE = ("--disable-radix-cache", "--disable-overlap-schedule")


if __name__ == "__main__":
    unittest.main()
