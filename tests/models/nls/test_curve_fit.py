from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxreg as jr

X = np.linspace(0, 4, 50)
NOISE = np.random.default_rng(408113519974467917).normal(size=50)  # that of SciPy's test_gh4555b
Y = 2.5 * np.exp(-1.3 * X) + 0.5 + 0.2 * NOISE
SD, START = 0.1 + X / 10, [2.0, 1.0, 0.0]
TOLERANCES = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(x, a, b, c, xp=jnp):
    return a * xp.exp(-b * x) + c


def compute_jacobian(x, a, b, c):
    return np.column_stack([np.exp(-b * x), -a * x * np.exp(-b * x), np.ones_like(x)])


def fit_with_scipy(**options):
    return scipy.optimize.curve_fit(
        partial(decay, xp=np), X, Y, START, jac=compute_jacobian, **TOLERANCES, **options
    )


def test_the_covariance_is_that_at_the_exact_optimum():
    exact = np.array(START)
    for _ in range(100):
        residuals = Y - decay(X, *exact, np)
        exact += np.linalg.lstsq(jacobian := compute_jacobian(X, *exact), residuals)[0]
    popt, pcov = jr.curve_fit(decay, X, Y, START)
    assert_allclose(popt, exact, rtol=1e-9)
    assert_allclose(
        pcov, np.linalg.inv(jacobian.T @ jacobian) * (residuals @ residuals) / 47, rtol=1e-8
    )


@pytest.mark.parametrize(
    "options",
    [
        {"absolute_sigma": True},
        {"sigma": SD},
        {"sigma": np.where(X > 3, np.inf, SD)},
        {"sigma": np.outer(SD, SD) * 0.6 ** abs(X - X[:, None]), "absolute_sigma": True},
        {"bounds": ([0, 0, -1], [9, 1.1, 9])},
        {"sigma": SD, "loss": "soft_l1", "f_scale": 0.5, "method": "trf"},
        {"sigma": SD, "loss": "huber", "f_scale": 0.7, "method": "dogbox"},
        {"sigma": SD, "loss": "cauchy", "absolute_sigma": True, "method": "trf"},
        {"loss": "cauchy", "f_scale": 0.05, "method": "trf"},
    ],
    ids=lambda options: "+".join(options),
)
def test_it_agrees_with_scipy(options):
    actual, expected = jr.curve_fit(decay, X, Y, START, **options), fit_with_scipy(**options)
    assert_allclose(actual[0], expected[0], rtol=1e-6)
    assert_allclose(actual[1], expected[1], rtol=1e-5)


@pytest.mark.parametrize(
    "convert",
    [np.asarray, list, pd.Series, lambda times: np.ma.array(times), lambda times: {"t": times}],
)
@pytest.mark.parametrize("dtype", ["m8[s]", "m8[ms]", "M8[s]"])
def test_times_keep_their_unit(convert, dtype):
    counts = np.arange(len(Y))

    def compute_line(times, slope, intercept):
        return intercept + slope * (times["t"] if isinstance(times, dict) else times)

    params = jr.curve_fit(compute_line, convert(counts.astype(dtype)), Y, [1, 1])[0]
    assert_allclose(params, np.polyfit(counts, Y, 1))


def test_missing_times_and_times_without_a_unit_are_rejected():
    times = np.arange(len(Y)).astype("m8[s]")
    with pytest.raises(jr.InputError, match="contains nan"):
        jr.curve_fit(decay, np.ma.array(times, mask=times == times[3]), Y, START)
    with pytest.raises(jr.InputError, match="has no unit"):
        jr.curve_fit(decay, times.tolist(), Y, START)


def test_full_output_matches_scipys_decomposition():
    actual = jr.curve_fit(decay, X, Y, START, SD, full_output=True)[2]
    expected = fit_with_scipy(sigma=SD, full_output=True)[2]
    assert_allclose(actual["fvec"], expected["fvec"], atol=1e-6)
    assert actual["ipvt"].tolist() == expected["ipvt"].tolist()
    assert actual["fjac"].shape == expected["fjac"].shape
    assert_allclose(*(abs(np.triu(info["fjac"].T[:3])) for info in (actual, expected)), rtol=1e-5)


def test_every_kind_of_callable_and_column_shares_one_program(compilations, compiled_tier):
    class Decay:
        def __call__(self, x, a, b, c):
            return decay(x, a, b, c)

    expected = jr.curve_fit(decay, X, Y, START)[0]
    compilations.clear()
    for f in (Decay(), Decay().__call__, partial(decay, xp=jnp), partial(Decay())):
        assert_allclose(jr.curve_fit(f, X, Y, START)[0], expected)
    for column in (list, pd.Series, pl.Series, pa.array):
        assert_allclose(jr.curve_fit(decay, column(X), column(Y), START)[0], expected)
    assert_allclose(jr.curve_fit(decay, X, 2 * Y, START)[0], expected * [2, 1, 2])
    assert not compilations
    assert_allclose(jr.curve_fit(lambda x, *p: decay(x, *p), X, Y, START)[0], expected)


def test_a_repeated_call_reads_the_current_closure():
    def shifted(x, a, b, c):
        return decay(x, a, b, c) + shift

    intercepts = []
    for shift in (0.11, 0.31):  # noqa: B007
        intercepts.append(jr.curve_fit(shifted, X, Y, START)[0][2])
    assert intercepts[0] - intercepts[1] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": np.zeros(50)}, "sigma must be positive"),
        ({"sigma": np.ones(3)}, r"sigma has shape \(3,\)"),
        ({"sigma": np.ones((50, 50))}, "positive definite"),
        ({"bounds": ([0, 0], 9)}, "each one number or 3"),
        ({"bounds": (1, 1)}, "below its upper"),
        ({"ydata": Y[:9]}, r"shape \(9,\)"),
        ({"ydata": Y + 1j}, "is complex"),
        ({"ydata": Y[None].repeat(2, 0)}, "ydata has shape"),
        ({"p0": [1, np.nan, 1]}, "must be finite"),
        ({"maxiter": 5}, "option 'maxiter'"),
        ({"loss": "arctan"}, "loss must be"),
        ({"f": partial(decay, xp=None)}, "failed with AttributeError"),
    ],
)
def test_invalid_input(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.curve_fit(**{"f": decay, "xdata": X, "ydata": Y, "p0": START} | options)
