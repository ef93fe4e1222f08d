"""Regressions from a density and `formulas`, without start values, against statsmodels and R."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.discrete.count_model import ZeroInflatedPoisson
from statsmodels.othermod.betareg import BetaModel

import jaxreg as jr


def create_design(table, *names):
    return np.column_stack(
        [np.ones(len(table)), pd.get_dummies(table[[*names]], drop_first=True)]
    ).astype(float)


def test_zero_inflated_poisson_matches_statsmodels(reference):
    def compute_log_density(y, zero, rate):
        count = jnp.log1p(-zero) + stats.poisson.logpmf(y, rate)
        return jnp.where(y == 0, jnp.logaddexp(jnp.log(zero), count), count)

    table = pd.read_csv(reference / "r/quine.csv")
    fit = jr.MLE(
        compute_log_density,
        y="Days",
        formulas={"zero": "Eth", "rate": "Age + Sex"},
        transforms={"zero": "logit", "rate": "log"},
        mean=lambda zero, rate: (1 - zero) * rate,
    ).fit(table)
    designs = create_design(table, "Age", "Sex"), create_design(table, "Eth")
    peer = ZeroInflatedPoisson(table["Days"].to_numpy(), *designs)
    expected = peer.fit(method="bfgs", maxiter=500, gtol=1e-7, disp=False)
    assert_allclose(fit.params, expected.params, atol=1e-5)
    assert_allclose(fit.predict(table), expected.predict(), rtol=1e-5)
    assert_allclose(fit.fitted, expected.predict(), rtol=1e-5)
    assert fit.loglik == pytest.approx(expected.llf)
    assert_allclose(fit.stderr, expected.bse, rtol=1e-3)


def test_beta_regression_matches_statsmodels():
    def compute_log_density(y, mean, precision):
        a, b = mean * precision, (1 - mean) * precision
        normalizer = gammaln(precision) - gammaln(a) - gammaln(b)
        return normalizer + (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y)

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"year": rng.uniform(1990, 2020, 150), "arm": np.resize(list("abc"), 150)})
    mean = expit((table["year"] - 2000) / 15 - (table["arm"] == "b"))
    table["y"] = rng.beta(20 * mean, 20 * (1 - mean))
    options = {"transforms": {"mean": "logit", "precision": "log"}}
    formulas = {"mean": "year + arm", "precision": "arm"}
    fit = jr.MLE(compute_log_density, formulas=formulas, **options).fit(table)
    designs = create_design(table, "year", "arm"), create_design(table, "arm")
    expected = BetaModel(table["y"].to_numpy(), *designs).fit(method="newton", disp=False)
    assert_allclose(fit.params, expected.params, atol=1e-6)
    assert_allclose(fit.stderr, expected.bse, rtol=1e-5)


def test_weibull_regression_matches_survreg(reference):
    """The figures are from survreg(Surv(pmin(breaks, 40), breaks < 40) ~ wool + tension)."""

    def compute_log_density(time, event, scale, shape):
        return event * jnp.log(shape / time * (time / scale) ** shape) - (time / scale) ** shape

    table = pd.read_csv(reference / "r/warpbreaks.csv")
    table = table.assign(time=table["breaks"].clip(upper=40), event=table["breaks"] < 40)
    options = {"formulas": {"scale": "wool + tension", "shape": "1"}, "y": ["time", "event"]}
    model = jr.MLE(compute_log_density, transforms={"scale": "log", "shape": "log"}, **options)
    fit = model.fit(table)
    assert_allclose(fit.params, [3.2534572, -0.1524173, 0.4717252, 0.2302316, 1.0891514], atol=1e-6)
    assert_allclose(fit.stderr, [0.0918, 0.1051902, 0.1330408, 0.120581, 0.118941], rtol=1e-5)
    assert fit.anova()["deviance"].sum() == pytest.approx(2 * (178.9297524 - 171.7733126))


def test_scale_with_a_formula_stays_positive_and_is_sampled():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"arm": np.resize(list("ab"), 80)})
    table["y"] = rng.normal(3, np.where(table["arm"] == "a", 1, 4))
    fit = jr.MLE(
        lambda y, centre, sd: stats.norm.logpdf(y, centre, sd),
        formulas={"centre": "0 + arm", "sd": "0 + arm"},
        sample=lambda key, centre, sd: centre + sd * jax.random.normal(key),
    ).fit(table)
    groups = table.groupby("arm")["y"]
    assert_allclose(fit.params, [*groups.mean(), *groups.std(ddof=0)], rtol=1e-6)
    assert_allclose(fit.bootstrap(200, "parametric", seed=1).stderr, fit.stderr, rtol=0.2)
