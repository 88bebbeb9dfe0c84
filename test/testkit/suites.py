"""Finding the test files and reading their registrations, without importing them."""

import ast
import inspect
from dataclasses import dataclass
from pathlib import Path

from testkit.registry import register_cpu_ci, register_cuda_ci

_CALLS = {"register_cpu_ci": register_cpu_ci, "register_cuda_ci": register_cuda_ci}


class RegistrationError(Exception):
    pass


@dataclass(frozen=True)
class Registration:
    path: Path
    hw: str
    suite: str
    est_time: float
    nightly: bool = False
    disabled: str | None = None


def find_test_files(test_root):
    """Every Python file under `registered/`, by bare name."""
    files = {}
    for path in sorted((test_root / "registered").rglob("*.py")):
        if files.setdefault(path.name, path) != path:
            raise RegistrationError(f"{files[path.name]} and {path} have the same name.")
    return files


def read_registrations(path):
    calls = [
        statement.value
        for statement in ast.parse(path.read_bytes(), path).body
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    ]
    registrations = [_read_call(path, call) for call in calls if ast.unparse(call.func) in _CALLS]
    if not registrations:
        raise RegistrationError(f"{path} calls neither register_cpu_ci nor register_cuda_ci at module level.")
    return registrations


def _read_call(path, call):
    function = _CALLS[ast.unparse(call.func)]
    try:
        positional = [ast.literal_eval(value) for value in call.args]
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        arguments = inspect.signature(function).bind(*positional, **named).arguments
    except (TypeError, ValueError) as error:
        message = f"{path}:{call.lineno}: {function.__name__} needs its arguments as literals ({error})."
        raise RegistrationError(message) from None
    if function is register_cpu_ci:
        return Registration(path, "cpu", **arguments)
    suite = f"{arguments.pop('stage')}-test-{arguments.pop('runner_config')}"
    return Registration(path, "cuda", suite, **arguments)
