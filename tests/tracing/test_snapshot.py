"""A snapshot changes with every value that a function reads, or else is None."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import erf

from jaxreg.tracing.snapshot import take_snapshot


def test_a_snapshot_covers_called_functions_and_rejects_unknown_objects():
    table = {"rate": [1.0]}

    def scale(x):
        return [x * rate for rate in table["rate"]]

    def compute_mean(x):
        return jnp.exp(erf(scale(x)[0]))

    before = take_snapshot(compute_mean)
    assert before is not None
    assert take_snapshot(compute_mean) == before
    table["rate"][0] = 2.0
    assert take_snapshot(compute_mean) != before
    table["rate"][0] = object()
    assert take_snapshot(compute_mean) is None


def import_inside(x):
    import os

    return x * os.getpid()


@pytest.mark.parametrize(
    "function",
    [
        import_inside,
        lambda x: x * np.random.rand(),
        lambda x: [(lambda: np.loadtxt("scale.txt"))(), x],
        lambda x: x * float(input()),
    ],
)
def test_an_impure_function_has_no_snapshot(function):
    assert take_snapshot(function) is None
    assert take_snapshot(lambda x: x * math.pi) is not None
