"""A complex response, against lmfit."""

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr

TRUTH = {"series": 20, "transfer": 100, "tau": 1e-3, "alpha": 0.8}
FREQUENCIES = np.geomspace(1, 1e5, 30)


def compute_impedance(f, series, transfer, tau, alpha):
    return series + transfer / (1 + (2j * np.pi * f * tau) ** alpha)


Z = compute_impedance(FREQUENCIES, **TRUTH) + np.random.default_rng(0).normal(size=(30, 2)) @ [
    1,
    1j,
]


@pytest.mark.parametrize("known_sd", [None, np.abs(Z) / 50, Z.real / 50 + 1j])
def test_fit_matches_lmfit(known_sd):
    deviations = np.ones(30) if known_sd is None else known_sd
    deviations = deviations if np.iscomplexobj(deviations) else deviations * (1 + 1j)

    def compute_residuals(params):
        return (Z - compute_impedance(FREQUENCIES, **params.valuesdict())).view(
            float
        ) / deviations.view(float)

    options = {"scale_covar": known_sd is None, "xtol": 1e-13, "ftol": 1e-13}
    expected = lmfit.minimize(compute_residuals, lmfit.create_params(**TRUTH), **options)
    table = pd.DataFrame({"f": FREQUENCIES, "y": Z, "sd": known_sd})
    fit = jr.NLS(compute_impedance, known_sd=None if known_sd is None else "sd").fit(table)
    assert_allclose(fit.params, [p.value for p in expected.params.values()], rtol=1e-6)
    assert_allclose(fit.stderr, [p.stderr for p in expected.params.values()], rtol=1e-4)
    assert (fit.nobs, fit.df_resid) == (expected.ndata, expected.nfree)
    assert fit.deviance == pytest.approx(expected.chisqr)


def test_results_are_complex_and_drop_a_row_with_a_missing_part():
    y = Z.copy()
    y[4] = complex(1, np.nan)
    fit = jr.NLS(compute_impedance, start=TRUTH).fit(f=FREQUENCIES, y=y)
    means = compute_impedance(FREQUENCIES, *fit.params)
    assert (fit.nobs, fit.dropped_rows) == (58, [4])
    assert_allclose(fit.predict(f=FREQUENCIES), means)
    assert_allclose(fit.residuals(), np.delete(Z - means, 4))
    assert_allclose(fit.predict_interval()["fit"], fit.fitted)


def test_batch_matches_single_fit():
    model = jr.NLS(compute_impedance, start=TRUTH)
    fits, fit = model.fit_many(f=FREQUENCIES, y=[2 * Z, Z]), model.fit(f=FREQUENCIES, y=Z)
    assert_allclose(fits.fitted[1], fit.fitted, rtol=1e-6)
    assert_allclose([fits.loglik[1], fits.r2[1]], [fit.loglik, fit.r2])


def test_estimate_takes_a_traced_complex_response():
    model = jr.NLS(lambda f, a: a * (f + 1j), start=[1])
    with jax.enable_x64():
        estimate = jax.jit(lambda y: model.estimate(f=np.arange(3.0), y=y).params["a"])
        actual = estimate(jnp.array([1j, 2 + 1j, 3]))
    assert actual == pytest.approx(10 / 8)


def test_real_function_raises():
    with pytest.raises(jr.InputError, match="'y' is complex, but the mean function returns real"):
        jr.NLS(lambda f, a: a * f).fit(f=FREQUENCIES, y=Z)
