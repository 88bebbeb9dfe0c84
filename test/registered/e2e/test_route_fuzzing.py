"""No request fails the server, hangs it or changes another's tokens. `test_route_fuzzing_long.py` draws many more."""

import unittest

from testkit.fuzzing import REAL_MODEL, fuzz
from testkit.parrot_scheduler import ENVIRONMENT
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=55, suite="base-b-test-cpu")
register_cuda_ci(est_time=50, stage="base-b", runner_config="1-gpu-small")


class TestRouteFuzzing(unittest.TestCase):
    def test_the_front_alone(self):
        self.assertEqual(fuzz(cases=1500, admin_cases=100, env=ENVIRONMENT), [])

    def test_with_the_model(self):
        self.assertEqual(fuzz(*REAL_MODEL, cases=120, admin_cases=0), [])


if __name__ == "__main__":
    unittest.main()
