"""Mean functions: their arguments, their closures, and derivatives that JAX returns as NaN."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import curve_fit

import jaxreg as jr

RNG = np.random.default_rng(2)
X = np.linspace(0, 4, 30)
Y = 3 * np.exp(-0.7 * X) + 0.5 + 0.05 * RNG.standard_normal(30)
START = {"a": 2.0, "k": 1.0, "c": 0.1}
TOLERANCES = {"xtol": 1e-14, "ftol": 1e-14}
RATE = 1.0


def decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def assert_matches_scipy(fit, mean, x, y, start, **options):
    params, cov = curve_fit(mean, x, y, list(start), **TOLERANCES, **options)
    np.testing.assert_allclose(fit.params, params, rtol=1e-6)
    np.testing.assert_allclose(fit.stderr, np.sqrt(np.diag(cov)), rtol=1e-5)


def numpy_decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def test_weights_and_known_errors():
    sd = 0.05 * (1 + X)
    known = jr.NLS(decay, start=START, known_sd="sd").fit(x=X, y=Y, sd=sd)
    assert_matches_scipy(known, numpy_decay, X, Y, START.values(), sigma=sd, absolute_sigma=True)
    assert "normal distribution" in known.summary()
    weighted = jr.NLS(decay, start=START, weights="w").fit(x=X, y=Y, w=sd**-2)
    assert_matches_scipy(weighted, numpy_decay, X, Y, START.values(), sigma=sd)


def test_fixed_values_and_defaults_are_listed_constants():
    def mean(time, a, k, c, *, unit=2.0):
        return a * jnp.exp(-k * time / unit) + c

    fit = jr.NLS(mean, y="signal", start=START, fixed={"c": 0.5}).fit(time=X, signal=Y)
    assert_matches_scipy(fit, lambda x, a, k: numpy_decay(x / 2, a, k, 0.5), X, Y, [2, 1])
    assert "Held constant: c = 0.5, unit = 2.0" in fit.summary()


def test_bounds():
    model = jr.NLS(decay, start={**START, "c": 0.0}, bounds={"c": (0, 0.3), "k": (0, None)})
    with pytest.warns(jr.FitWarning, match="c is at its upper bound, 0.3"):
        fit = model.fit(x=X, y=Y)
    assert fit.status == "boundary"
    expected = curve_fit(lambda x, a, k: numpy_decay(x, a, k, 0.3), X, Y, [2, 1], **TOLERANCES)[0]
    np.testing.assert_allclose(fit.params, [*expected, 0.3], rtol=1e-6)
    assert_matches_scipy(model.fit(x=X, y=Y - 0.3), numpy_decay, X, Y - 0.3, START.values())


def test_matrix_columns_array_parameters_and_integer_indices():
    matrix, group = RNG.standard_normal((30, 2)), np.arange(30) % 3
    model = jr.NLS(
        lambda m, g, beta, level: m @ beta + level[g],
        x=["m", "g"],
        start={"beta": np.zeros(2), "level": np.zeros(3)},
    )
    fit, design = model.fit(m=matrix, g=group, y=Y), np.column_stack([matrix, np.eye(3)[group]])
    assert list(fit.params.index) == ["beta[0]", "beta[1]", "level[0]", "level[1]", "level[2]"]
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(design, Y)[0])


def test_each_fit_captures_the_current_closure(monkeypatch):
    shift, options = np.zeros(1), types.SimpleNamespace(gain=1.0)
    baseline = jr.NLS(jax.jit(lambda x, a: a * jnp.exp(-RATE * x) + shift[0]), start={"a": 1})
    opaque = jr.NLS(lambda x, a: a * options.gain * x, start={"a": 1})
    first = baseline.fit(x=X, y=Y)
    for rate, shift[0], options.gain in ((0.7, 0.0, 1.0), (0.7, 0.3, 7.0), (0.9, 0.3, 9.0)):
        monkeypatch.setitem(globals(), "RATE", rate)
        basis = np.exp(-rate * X)
        assert baseline.fit(x=X, y=Y).params["a"] == pytest.approx(
            basis @ (Y - shift) / (basis @ basis)
        )
        assert opaque.fit(x=X, y=Y).params["a"] == pytest.approx(X @ Y / (X @ X) / options.gain)
    np.testing.assert_allclose(first.predict(x=X), first.params["a"] * np.exp(-X))


@pytest.mark.parametrize(
    "curve",
    [
        lambda xp, x, a, b: a / (1 + (b / x) ** 1.7),
        lambda xp, x, a, b: a * xp.exp(b * xp.log(x)),
        lambda xp, x, a, b: a * xp.sqrt(b * x) + b,
        lambda xp, x, a, b: a * xp.cumsum(xp.exp(-b * x)),
        lambda xp, x, a, b: a + xp.exp(b * (x - x.mean()) / len(x)),
        lambda xp, x, a, b: a * xp.exp(-b * x) + X[::-1],
    ],
    ids=["ratio_power", "exp_log", "root", "cumsum", "centred", "full_length_constant"],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_zero_doses_and_coupled_rows(curve):
    y = curve(np, X, 2.0, 0.8) + 0.02 * np.random.default_rng(0).standard_normal(30)
    fit = jr.NLS(lambda x, a, b: curve(jnp, x, a, b), start=[1.5, 1]).fit(x=X, y=y)
    assert_matches_scipy(fit, functools.partial(curve, np), X, y, [1.5, 1])
    np.testing.assert_allclose(fit.fitted, curve(np, X, *fit.params))


@pytest.mark.slow
def test_a_coupled_mean_in_batches_and_predictions():
    model = jr.NLS(lambda x, a: a * jnp.cumsum(x), start=[1])
    ys = np.cumsum(X) * 2 + RNG.standard_normal((3, 30))
    ys[1, 4] = np.nan
    sums = [np.cumsum(X[np.isfinite(y)]) for y in ys]
    expected = [
        total @ y[np.isfinite(y)] / (total @ total) for total, y in zip(sums, ys, strict=True)
    ]
    fits = model.fit_many(x=X, y=ys)
    np.testing.assert_allclose(fits.params["a"], expected)
    np.testing.assert_allclose(fits[1].predict(x=[1, 2]), expected[1] * np.array([1, 3]))


def test_custom_derivatives_are_part_of_the_function():
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (jnp.exp(x), x), lambda x, cotangent: (cotangent * jnp.exp(x),))
    fit = jr.NLS(lambda x, a, k, c: a * exp(-k * x) + c, start=START).fit(x=X, y=Y)
    assert_matches_scipy(fit, numpy_decay, X, Y, START.values())


def test_integer_columns_do_not_overflow():
    x = np.arange(1, 31) * 100_000
    assert jr.NLS(lambda x, a: a * x**4, start=[1e-24]).fit(x=x, y=3e-24 * x**4.0).params[
        "a"
    ] == pytest.approx(3e-24, abs=0)


def test_history_descends_from_the_start_to_the_estimate():
    fit = jr.NLS(decay, start=START).fit(x=X, y=Y)
    assert dict(fit.history.iloc[0]) == pytest.approx(
        {**START, "objective": np.sum((Y - numpy_decay(X, **START)) ** 2) / 2}
    )
    assert (fit.history["objective"].diff().dropna() < 1e-12).all()
    np.testing.assert_allclose(fit.history.iloc[-1], [*fit.params, fit.deviance / 2])


def test_a_fit_survives_changes_to_its_data_and_missing_values_predict_nan():
    x, y = X.copy(), Y.copy()
    fit = jr.NLS(decay, start=START).fit(x=x, y=y)
    x[:], y[:] = 0, 0
    np.testing.assert_allclose(fit.residuals(), Y - numpy_decay(X, *fit.params), atol=1e-12)
    np.testing.assert_allclose(
        fit.predict(x=[0, np.nan]), [fit.params["a"] + fit.params["c"], np.nan]
    )


@pytest.mark.parametrize(
    ("x_unit", "y_unit"), [(1e12, 1e-12), (1e-12, 1e12), (1e12, 1e12), (1e-12, 1e-12)]
)
@pytest.mark.parametrize("has_start", [True, False])
def test_units_and_row_order_do_not_matter(x_unit, y_unit, has_start):
    units, order = np.array([y_unit, 1 / x_unit, y_unit]), np.random.default_rng(1).permutation(30)
    baseline = jr.NLS(decay, start=START).fit(x=X, y=Y)
    start = units * list(START.values()) if has_start else None
    fit = jr.NLS(decay, start=start).fit(x=X[order] * x_unit, y=Y[order] * y_unit)
    np.testing.assert_allclose(
        [fit.params / units, fit.stderr / units], [baseline.params, baseline.stderr], rtol=1e-8
    )


def test_a_curve_with_many_parameters_matches_scipy():
    def peaks(x, height, centre, xp=jnp):
        return xp.sum(height * xp.exp(-(((x[:, None] - centre) / 0.3) ** 2)), axis=1)

    x, start = np.linspace(0, 7, 60), np.array([np.ones(7), np.arange(7) + 0.5])
    y = peaks(x, *(start + 0.05), np) + 0.02 * RNG.standard_normal(60)
    model = jr.NLS(lambda x, a, b: peaks(x, a, b), start=dict(zip("ab", start, strict=True)))
    fit = model.fit(x=x, y=y)
    params, cov = curve_fit(lambda x, *p: peaks(x, p[:7], p[7:], np), x, y, start.ravel())
    np.testing.assert_allclose([fit.params, fit.stderr], [params, cov.diagonal() ** 0.5], rtol=1e-4)
