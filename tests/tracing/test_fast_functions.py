"""The replacements in a user's trace, against SciPy and closed forms."""

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special

from jaxreg.tracing.config import use_config
from jaxreg.tracing.fast_functions import bind_fast_functions
from jaxreg.tracing.jaxprs import evaluate, list_equations

Z = np.concatenate([np.linspace(-37, 37, 1481), -np.geomspace(37, 1e12, 200)])


@pytest.fixture(autouse=True)
def use_float64():
    with use_config():
        yield


def replace_functions(function):
    closed = jax.make_jaxpr(function)(1.0)
    return lambda z: evaluate(closed, [z], bind_fast_functions)[0]


def evaluate_at(function, z):
    return np.asarray(jax.jit(jax.vmap(function))(z))


def test_the_normal_log_cdf_and_its_derivatives_are_accurate_in_both_tails():
    function = replace_functions(norm.logcdf)
    assert len(list_equations(jax.make_jaxpr(function)(1.0).jaxpr)) < 100
    np.testing.assert_allclose(evaluate_at(function, Z), special.log_ndtr(Z), 3e-13)
    ratio = np.sqrt(2 / np.pi) / special.erfcx(-Z / np.sqrt(2))
    np.testing.assert_allclose(evaluate_at(jax.grad(function), Z), ratio, 1e-12)
    expected = np.where(Z > -1e3, -ratio * (ratio + Z), 1 / np.minimum(Z, -1) ** 2 - 1)
    np.testing.assert_allclose(evaluate_at(jax.grad(jax.grad(function)), Z), expected, 1e-9)


def test_the_normal_cdf_matches_scipy_and_keeps_its_limits():
    z = np.append(Z, [-np.inf, np.inf, np.nan])
    np.testing.assert_allclose(evaluate_at(replace_functions(norm.cdf), z), special.ndtr(z), 5e-13)
    limits = evaluate_at(replace_functions(norm.logcdf), z[-3:])
    np.testing.assert_array_equal(limits, [-np.inf, 0, np.nan])


def test_a_function_of_the_user_with_the_same_name_is_kept():
    @jax.jit
    def log_ndtr(z):
        return 2 * z

    assert evaluate_at(replace_functions(log_ndtr), np.array([3.0])) == 6


@pytest.mark.parametrize("function", [norm.cdf, norm.logcdf])
def test_a_derivative_that_the_user_takes_is_not_replaced_by_the_function(function):
    slope = jax.grad(function)
    closed = jax.make_jaxpr(slope)(0.7)
    actual = jax.jit(lambda z: evaluate(closed, [z], bind_fast_functions)[0])(0.7)
    expected = np.exp(-(0.7**2) / 2) / np.sqrt(2 * np.pi)
    expected /= special.ndtr(0.7) if function is norm.logcdf else 1
    np.testing.assert_allclose(actual, expected, 1e-13)


@pytest.mark.parametrize(("exponent", "expected"), [(1.0, 0), (2.0, 2), (3.0, 0)])
def test_the_second_derivative_of_a_power_at_zero(exponent, expected):
    closed = jax.make_jaxpr(jax.lax.pow)(1.0, 1.0)
    slope = jax.jacfwd(lambda *inputs: evaluate(closed, inputs, bind_fast_functions)[0])
    assert jax.jit(jax.jacfwd(slope))(0.0, exponent) == expected
