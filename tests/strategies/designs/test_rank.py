"""Aliasing and separation in designs that are too wide for an information matrix."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import jaxreg as jr


@pytest.fixture
def low_dense_limit(monkeypatch):
    """Designs of over 2,500 columns default to L-BFGS. A lower limit tests that path cheaply."""
    monkeypatch.setattr("jaxreg.binding.spec._MAX_DENSE_DESIGN_SIZE", 20)


def simulate_levels(row_count, level_count):
    rng = np.random.default_rng(2)
    g, x = np.arange(row_count) % level_count, rng.normal(size=row_count)
    z = rng.normal(size=level_count)[g]
    return {"g": g, "x": x, "z": z, "y": rng.poisson(np.exp(1 + 0.3 * x))}


@pytest.mark.parametrize("row_count", [600, 30_000])
@pytest.mark.parametrize("empty_level", [None, 0, 7])
@pytest.mark.parametrize("formula", ["y ~ x + factor(g)", "y ~ x + factor(g) + z"])
def test_aliasing_and_separation_beyond_the_dense_limit(
    low_dense_limit, formula, empty_level, row_count
):
    table = simulate_levels(row_count, 40)
    table["y"] *= table["g"] != empty_level
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
        fit = jr.GLM(formula, "poisson").fit(table)
    unseparated = pd.DataFrame(table).query("g != @empty_level")
    expected = smf.glm("y ~ x + C(g)", unseparated, family=sm.families.Poisson()).fit(tol=1e-12)
    is_aliased = formula.endswith("z")
    unseparated_status = "unidentified" if is_aliased else "converged"
    assert fit.status == (unseparated_status if empty_level is None else "separated")
    assert fit.df_resid == row_count - 41
    assert np.isinf(fit.params).sum() == {None: 0, 0: 40, 7: 1}[empty_level]
    assert np.isnan(fit.params).sum() == is_aliased
    assert fit.params["x"] == pytest.approx(expected.params["x"], rel=1e-6)
    assert fit.stderr["x"] == pytest.approx(expected.bse["x"], rel=1e-5)
    np.testing.assert_allclose(fit.fitted[unseparated.index], expected.fittedvalues, rtol=1e-5)


def test_aliasing_in_a_batch_beyond_the_dense_limit(low_dense_limit):
    table = simulate_levels(300, 30)
    table |= {"y": np.stack([table["y"]] * 2), "z": np.stack([table["z"], table["x"] ** 2])}
    with pytest.warns(jr.FitWarning, match="1 unidentified"):
        fits = jr.OLS("y ~ x + factor(g) + z").fit_many(table)
    assert fits.stderr.isna().sum(axis=1).tolist() == [1, 0]
