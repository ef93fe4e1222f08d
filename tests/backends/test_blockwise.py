"""Fits that run block by block."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import curve_fit
from scipy.stats import norm

import jaxreg as jr

RNG = np.random.default_rng(0)


def test_a_wide_glm_matches_statsmodels_on_any_number_of_threads(monkeypatch):
    x = RNG.standard_normal((270_001, 8))
    y = RNG.poisson(np.exp(x[:, 0] / 2))
    model, expected = (
        jr.GLM("y ~ x", "poisson"),
        sm.Poisson(y, sm.add_constant(x)).fit(disp=0, tol=1e-12),
    )
    fit = model.fit(x=x, y=y)
    assert np.max(np.abs(fit.params - expected.params) / expected.bse) < 1e-5
    np.testing.assert_allclose(fit.stderr, expected.bse, rtol=1e-6)
    np.testing.assert_allclose(fit.fitted, expected.predict(), rtol=1e-7)
    assert fit.loglik == pytest.approx(expected.llf)
    monkeypatch.setenv("JAXREG_THREADS", "1")
    np.testing.assert_allclose(model.fit(x=x, y=y).params, fit.params, rtol=0, atol=1e-13)


@pytest.mark.slow
def test_aliased_columns_and_a_level_that_the_sample_misses():
    x, rare = RNG.standard_normal(70_000), np.arange(70_000) // 2 == 617
    y = x + rare + RNG.standard_normal(70_000)
    with pytest.warns(jr.FitWarning, match="aliased.*: twice"):
        fit = jr.OLS("y ~ x + rare + twice", cov="HC3").fit(x=x, rare=rare, twice=2 * x, y=y)
    expected = sm.OLS(y, np.column_stack([np.ones(70_000), x, rare])).fit()
    np.testing.assert_allclose(
        [fit.params[:3], fit.stderr[:3]], [expected.params, expected.HC3_se], rtol=1e-7
    )


def test_a_curve_matches_scipy_and_detects_modified_data():
    x = np.linspace(0, 5, 100_000)
    y = 2 * np.exp(-x) + RNG.standard_normal(100_000)
    fit = jr.NLS(lambda x, a, k: a * jnp.exp(-k * x), start=[1, 2]).fit(x=x, y=y)
    params, cov = curve_fit(
        lambda x, a, k: a * np.exp(-k * x), x, y, [1, 2], ftol=1e-14, xtol=1e-14
    )
    np.testing.assert_allclose([fit.params, fit.stderr], [params, np.sqrt(np.diag(cov))], rtol=1e-6)
    y *= 2
    with pytest.raises(jr.InputError, match="changed in place"):
        fit.residuals()


def test_sandwiches_summed_over_chunks():
    n, rng = 150_001, np.random.default_rng(1)
    x, weights = rng.standard_normal(n), 1.0 * (rng.random(n) < 0.9)
    firm, year = np.arange(n) // 7, rng.integers(30, size=n)
    y = x + np.sin(np.arange(n) / 9) + rng.standard_normal(n)
    fit = jr.OLS("y ~ x", weights="w").fit({"x": x, "y": y, "w": weights, "a": firm, "b": year})
    is_counted = weights > 0
    reference = sm.OLS(y[is_counted], sm.add_constant(x[is_counted]))
    for robust_fit, kind, options in [
        (fit.with_cov("HAC", lags=12), "HAC", {"maxlags": 12, "use_correction": False}),
        (fit.with_cov("CR1", "a"), "cluster", {"groups": firm[is_counted]}),
        (fit.with_cov("CR1", ["a", "b"]), "cluster", {"groups": np.c_[firm, year][is_counted]}),
    ]:
        expected = reference.fit(cov_type=kind, cov_kwds=options).bse
        np.testing.assert_allclose(robust_fit.stderr, expected, rtol=1e-9)


@pytest.mark.parametrize("max_frequency", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_robust_curve_solves_hubers_equations(max_frequency):
    x, rng = np.linspace(0, 5, 140_001), np.random.default_rng(2)
    y, frequencies = (
        2 * np.exp(-x) + 0.1 * rng.standard_t(2, len(x)),
        rng.integers(0, max_frequency + 1, len(x)),
    )
    y[::1000] = 1e12
    model = jr.NLS(lambda x, a, k: a * jnp.exp(-k * x), start=[1, 2], loss="huber", frequencies="n")
    fit = model.fit(x=x, y=y, n=frequencies)
    x, y, (a, k) = x.repeat(frequencies), y.repeat(frequencies), fit.params
    residuals, jacobian = y - a * np.exp(-k * x), np.exp(-k * x) * [1 + 0 * x, -a * x]
    threshold = 1.345 * np.median(np.abs(residuals)) / norm.ppf(0.75)
    psi, is_inlier = np.clip(residuals, -threshold, threshold), np.abs(residuals) <= threshold
    inverse = np.linalg.inv(jacobian * is_inlier @ jacobian.T)
    correction = 1 + 2 / len(x) * is_inlier.var() / is_inlier.mean() ** 2
    errors = np.sqrt(correction * psi @ psi / (len(x) - 2) / is_inlier.mean() * inverse.diagonal())
    np.testing.assert_allclose(fit.stderr, errors, rtol=1e-5)
    assert np.abs(inverse @ jacobian @ psi / errors).max() < 1e-4
