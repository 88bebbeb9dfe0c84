"""How a test file declares where it runs. Registering does nothing: the runners read it from the syntax tree."""


def register_cpu_ci(est_time, suite, nightly=False, disabled=None):
    pass


def register_cuda_ci(est_time, stage, runner_config, nightly=False, disabled=None):
    pass


def nightly_on_cpu(*names):
    """Leaves these tests of a class, or else all, to `pytest --nightly` on a CPU. A subclass does not inherit it."""

    def mark(case):
        assert all(hasattr(case, name) for name in names), names
        case.nightly_tests = names or dir(case)
        return case

    return mark
