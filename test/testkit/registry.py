"""How a test file declares where it runs. The calls do nothing: `run_suite.py` reads them from the syntax tree."""


def register_cpu_ci(est_time, suite, nightly=False, disabled=None):
    pass


def register_cuda_ci(est_time, stage, runner_config, nightly=False, disabled=None):
    pass
