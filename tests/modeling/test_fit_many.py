"""Batches agree with one fit at a time."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr

X = np.linspace(-4, 4, 24)
CURVE = jr.NLS(
    lambda x, low, high, mid, slope: low + (high - low) / (1 + jnp.exp(slope * (mid - x))),
    start={"low": 0, "high": 1, "mid": 0, "slope": 1},
)


def simulate_curves(count):
    rng = np.random.default_rng(0)
    return 1 / (1 + np.exp(rng.uniform(1, 2, (count, 1)) * (0.5 - X))) + 0.05 * rng.standard_normal(
        (count, 24)
    )


def assert_same_fit(fits, key, fit):
    assert fits.status[key] == fit.status
    has_stderr = fit.stderr.notna()
    assert ((fits.params.loc[key] - fit.params).abs() / fit.stderr)[
        has_stderr[has_stderr].index
    ].max() < 1e-5
    np.testing.assert_allclose(fits.stderr.loc[key, fit.stderr.index], fit.stderr, rtol=1e-5)
    assert fits.deviance[key] == pytest.approx(fit.deviance)


def assert_same_inference(fits, key, fit):
    np.testing.assert_allclose(fits.pvalues.loc[key], fit.pvalues, rtol=1e-3)
    np.testing.assert_allclose(fits.confint(0.9).loc[key], fit.confint(0.9), atol=1e-5)


def test_stacked_curves_with_missing_values_and_failures():
    ys = simulate_curves(700)
    ys[3, 5], ys[4, 2:], ys[5, 0] = np.nan, np.nan, np.inf
    with pytest.warns(jr.FitWarning, match="Of 700 fits: 1 non_finite, 1 too_few_rows") as caught:
        fits = CURVE.fit_many(x=X, y=ys)
    assert len(caught) == 1
    assert fits.status[[4, 5]].tolist() == ["too_few_rows", "non_finite"]
    assert fits.params.loc[[4, 5]].isna().all(axis=None)
    for key in [3, *range(6, 700, 3)]:
        assert_same_fit(fits, key, CURVE.fit(x=X, y=ys[key]))
    assert fits[3].dropped_rows == [5]
    assert_same_inference(fits, 3, fits[3])
    assert fits.confint().loc[4].isna().all(axis=None)


def test_results_do_not_depend_on_tiles_or_threads(monkeypatch):
    ys = simulate_curves(700)
    ys[3, 5] = np.nan
    expected = CURVE.fit_many(x=X, y=ys)
    monkeypatch.setenv("JAXREG_TILE", "7")
    monkeypatch.setenv("JAXREG_THREADS", "3")
    fits = CURVE.fit_many(x=X, y=ys)
    assert ((fits.params - expected.params).abs() / fits.stderr).max(axis=None) < 1e-6


def test_each_data_set_can_have_its_own_start():
    model = jr.NLS(lambda x, width: jnp.exp(-((x / width) ** 2)), start={"width": 1})
    fits = model.fit_many(
        x=X, y=np.exp(-((X / 2) ** 2)) + simulate_curves(3) / 1e3, start={"width": [1, -1, 3]}
    )
    np.testing.assert_allclose(fits.params["width"], [2, -2, 2], rtol=1e-2)
    assert fits[1].params["width"] == pytest.approx(fits.params["width"][1])


@pytest.mark.slow
def test_ragged_groups_learn_their_own_transforms():
    rng = np.random.default_rng(1)
    sizes = {"b": 20, "a": 150, "d": 2, "c": 33}
    table = pd.DataFrame({"plate": np.repeat(list(sizes), list(sizes.values()))})
    table = table.assign(
        x=rng.normal(size=205), g=rng.choice(["u", "v"], 205), w=rng.uniform(1, 2, 205)
    )
    table = table.assign(y=rng.poisson(np.exp(1 + table.x / 2))).sample(frac=1, random_state=0)
    table.loc[30, "x"] = np.nan
    model = jr.GLM("y ~ scale(x) + g", "poisson", weights="w", cov="HC3")
    with pytest.warns(jr.FitWarning, match="1 too_few_rows"):
        fits = model.fit_many(table, by="plate")
    assert list(fits) == ["a", "b", "c", "d"]
    assert fits.nobs.tolist() == [149, 20, 33, 2]
    for key in "abc":
        assert_same_fit(fits, key, model.fit(table[table.plate == key]))
        assert_same_fit(fits, key, fits[key])


@pytest.mark.slow
def test_a_group_without_the_reference_level_reports_no_contrast():
    table = pd.DataFrame(
        {"by": [0] * 6 + [1] * 6, "g": [*"aabbcc", *"bbbccc"], "y": [1, 2, 3, 5, 8, 13.0] * 2}
    )
    with pytest.warns(jr.FitWarning, match="1 unidentified"):
        fits = jr.OLS("y ~ g").fit_many(table, by="by")
    np.testing.assert_allclose(fits.params, [[1.5, 2.5, 9], [np.nan] * 3])


@pytest.mark.slow
def test_a_shared_wide_design_with_separated_and_invalid_data_sets():
    rng = np.random.default_rng(2)
    x = rng.standard_normal((60, 7))
    ys = 1.0 * (rng.random((40, 60)) < 0.5)
    ys[0], ys[1, 0] = x[:, 0] > 0, 2
    model = jr.GLM("y ~ x", "binomial", "probit")
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
        fits = model.fit_many(x=x, y=ys)
        np.testing.assert_array_equal(fits.params.loc[0], model.fit(x=x, y=ys[0]).params)
    assert fits.status[:2].tolist() == ["separated", "non_finite"]
    assert fits.params.loc[0, "x[0]"] == np.inf
    for key in range(2, 40):
        assert_same_fit(fits, key, model.fit(x=x, y=ys[key]))


def test_shared_disambiguates_a_square_matrix():
    rng = np.random.default_rng(3)
    x, ys = rng.standard_normal((2, 6, 6))
    model = jr.OLS("y ~ 0 + I(x[:, 0])")
    np.testing.assert_allclose(
        model.fit_many(x=x, y=ys, shared="x").params.iloc[:, 0], ys @ x[:, 0] / (x[:, 0] @ x[:, 0])
    )


@pytest.mark.parametrize("contrast", ["treatment", "sum", "helmert", "poly"])
def test_data_set_without_the_first_level_has_no_contrasts(contrast):
    table = {
        "g": list("abc" * 6 + "bc" * 9),
        "by": np.repeat([0, 1], 18),
        "y": np.sin(np.arange(36)),
    }
    with pytest.warns(jr.FitWarning, match="1 unidentified"):
        params = jr.OLS(f"y ~ C(g, contr.{contrast})").fit_many(table, by="by").params
    assert params.loc[0].notna().all()
    assert params.loc[1].isna().all()
