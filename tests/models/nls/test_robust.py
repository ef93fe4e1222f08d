"""Robust losses, against SciPy and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import least_squares

import jaxreg as jr
from jaxreg.core.median import compute_weighted_median

RNG = np.random.default_rng(0)
X = np.linspace(0, 4, 40)
NOISE = RNG.standard_t(1.5, (30, 40)) / 20


@pytest.mark.parametrize("loss", ["soft_l1", "cauchy"])
def test_a_fixed_scale_matches_scipy(loss):
    y = 3 * np.exp(-X) + NOISE[0]
    fit = jr.NLS(lambda x, a, k: a * jnp.exp(-k * x), start=[2, 2], loss=loss, loss_scale=0.1).fit(
        x=X, y=y
    )
    tolerances = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-14)
    expected = least_squares(
        lambda p: p[0] * np.exp(-p[1] * X) - y, [2, 2], loss=loss, f_scale=0.1, **tolerances
    )
    np.testing.assert_allclose(
        [*fit.params, fit.deviance], [*expected.x, 2 * expected.cost], rtol=1e-6
    )


@pytest.mark.slow
def test_the_default_scale_is_that_of_statsmodels_in_any_units():
    model, ys = jr.NLS(lambda x, a, b: a + b * x, start=[0, 0], loss="huber"), 1 + 2 * X + NOISE
    fits = model.fit_many(x=X, y=ys)
    for key in range(5):
        expected = sm.RLM(ys[key], sm.add_constant(X)).fit(
            cov="H2", tol=1e-13, conv="coefs", maxiter=999
        )
        fit = model.fit(x=X, y=ys[key] * 1e12)
        for params, stderr in (
            (fit.params / 1e12, fit.stderr / 1e12),
            (fits.params.loc[key], fits.stderr.loc[key]),
        ):
            np.testing.assert_allclose([params, stderr], [expected.params, expected.bse], rtol=1e-5)


@pytest.mark.slow
def test_the_size_of_an_outlier_does_not_matter_even_without_a_start():
    model, y = jr.NLS(lambda x, a, k: a * jnp.exp(-k * x), loss="huber"), 3 * np.exp(-X)
    is_last = np.arange(40) == 39
    moderate, extreme = (model.fit(x=X, y=y + NOISE[0] + size * is_last) for size in (100, 1e15))
    np.testing.assert_allclose(moderate.params, [3, 1], atol=0.1)
    np.testing.assert_allclose(extreme.params, moderate.params, rtol=1e-7)
    np.testing.assert_allclose(model.fit(x=X, y=y + is_last).params, [3, 1], rtol=1e-7)


def test_the_median_of_many_rows_is_that_of_the_rows_repeated():
    rng, compiled = np.random.default_rng(0), jax.jit(jax.value_and_grad(compute_weighted_median))
    for trial in range(60):
        counts, values = rng.integers(0, 3, 3000), rng.standard_cauchy(3000)
        values = [values, np.round(values), np.abs(values) * 1e200][trial % 3]
        values[(counts == 0) & (rng.random(3000) < 0.5)] = np.nan
        median, slopes = compiled(values, 1.0 * counts)
        assert median == np.median(np.repeat(values, counts))
        np.testing.assert_allclose(slopes.sum(), 1)
