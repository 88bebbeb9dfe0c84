"""Comparing kernels with their references. Import this before Triton: without a GPU it turns the interpreter on."""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30)).item()


def assert_as_exact_as_reference(actual, reference, exact):
    """`reference` is the op's definition on the kernel's inputs, and `exact` the same on those inputs in float32."""
    error, allowed = relative_error(actual, exact), max(1.25 * relative_error(reference, exact), 1e-5)
    assert error <= allowed, f"relative error {error:.3g} against float32, where {allowed:.3g} is allowed"
