"""Criteria and nested tests between fits."""

import jax
import jax.numpy as jnp
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg as jr


def test_compare_matches_statsmodels_and_checks_its_fits(firms, trees, read_table):
    table, formulas = read_table("grunfeld"), ("invest ~ value", "invest ~ value + capital")
    expected = sm.stats.anova_lm(*(smf.ols(formula, table).fit() for formula in formulas))
    small = jr.OLS(formulas[0]).fit(table)
    assert_allclose(jr.compare(small, firms)[["statistic", "pvalue"]], expected[["F", "Pr(>F)"]])
    assert_allclose(jr.compare(firms, small)["statistic"], expected["F"])
    assert jr.compare(jr.OLS("invest ~ year").fit(table), firms)["pvalue"].isna().all()
    with pytest.raises(jr.InputError, match="different rows"):
        jr.compare(small, jr.OLS(formulas[1]).fit(table.iloc[1:]))
    with pytest.raises(jr.InputError, match="different scales"):
        jr.compare(trees, jr.OLS("Volume ~ Girth + Height").fit(read_table("trees")))


def test_compare_has_one_kind_of_deviance(table):
    def compute_log_density(count, x, a, b):
        return jax.scipy.stats.poisson.logpmf(count, jnp.exp(a + b * x))

    likelihood = jr.MLE(compute_log_density, y="count", start=[1, 0]).fit(table)
    poisson, gaussian = jr.GLM("count ~ x", "poisson").fit(table), jr.OLS("count ~ x").fit(table)
    compared = jr.compare(poisson, likelihood)
    assert [label.split(":")[0] for label in compared.index] == ["poisson", "MLE"]
    expected = -2 * smf.poisson("count ~ x", table).fit(disp=0).llf
    assert_allclose(compared["deviance"], expected)
    other = -2 * smf.ols("count ~ x", table).fit().llf
    assert_allclose(jr.compare(poisson, gaussian)["deviance"], [expected, other])
    assert jr.compare(poisson, poisson)["deviance"].tolist() == [poisson.deviance] * 2
