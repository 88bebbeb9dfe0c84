"""The tests that docs/invariants.md names are there."""

import re
import unittest

from testkit.fixtures import REPOSITORY
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=1, suite="base-a-test-cpu")


class TestInvariantNames(unittest.TestCase):
    def test_every_promise_names_tests_that_exist(self):
        files = {path.name: path for path in (REPOSITORY / "test/registered").rglob("test_*.py")}
        promises = re.findall(r"(?m)^\| \d+ \|.*", (REPOSITORY / "docs/invariants.md").read_text())
        self.assertEqual(len(promises), 22)
        for promise in promises:
            named = re.findall(r"`(test_\w+\.py)(?:::(\w+))?`", promise)
            self.assertTrue(named, promise)
            for file, test in named:
                self.assertIn(file, files)
                self.assertTrue(not test or f"def {test}(" in files[file].read_text(), f"{file} has no {test}")


if __name__ == "__main__":
    unittest.main()
