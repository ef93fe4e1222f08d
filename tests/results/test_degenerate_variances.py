"""Robust and bootstrap variances that are zero in exact arithmetic are NaN, and no others."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg as jr

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")


def generate_regions(seed=7, size=6):
    rng = np.random.default_rng(seed)
    region = np.repeat(list("abcdefgh"), size)
    x, y = rng.normal(size=(2, len(region)))
    columns = {"region": region, "x": x, "y": y, "count": rng.poisson(5, len(region))}
    table = pd.DataFrame(columns | {"period": np.arange(len(region)) % 3})
    return table.assign(centred=x - table.groupby("region")["x"].transform("mean"))


@pytest.mark.parametrize("cov", ["CR0", "CR1", "CR2", "CR3"])
@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e8, 1), (0, 1e-30), (0, 1e30)])
def test_cluster_means_have_no_standard_error(cov, offset, unit):
    table = generate_regions().assign(y=lambda table: offset + unit * table["y"])
    model = jr.OLS("y ~ region", cov=cov, cluster="region")
    with pytest.warns(jr.FitWarning, match="undefined"):
        fit = model.fit(table)
    assert np.isnan([fit.stderr, fit.pvalues, *fit.cov.to_numpy()]).all()
    assert fit.anova()["pvalue"].isna().all()
    assert fit.predict_interval(table)["lower"].isna().all()
    with pytest.raises(jr.InputError, match="singular or undefined"):
        fit.test("region")
    fits = model.fit_many(pd.concat([table.assign(key=0), table.assign(key=1)]), by="key")
    assert fits.stderr.isna().all(axis=None)


@pytest.mark.parametrize(
    "model",
    [
        jr.GLM("count ~ region", "poisson", cluster="region"),
        jr.GLM("I(count + 1) ~ region", "gamma", "log", cluster="region"),
        jr.GEE("count ~ region", "poisson", groups="region"),
        jr.GEE("y ~ region", groups="region", correlation="ar1"),
        jr.OLS("y ~ region * x", cluster="region"),
    ],
    ids=["poisson", "gamma", "gee", "gee_ar1", "slopes"],
)
def test_cluster_means_of_other_models_have_no_standard_error(model):
    tables = [generate_regions(seed).assign(key=seed) for seed in range(4)]
    assert model.fit(tables[0]).stderr.isna().all()
    assert model.fit_many(pd.concat(tables), by="key").stderr.isna().all(axis=None)


def test_other_coefficients_keep_their_standard_errors():
    table = generate_regions()
    fit = jr.OLS("y ~ centred + region", cluster="region").fit(table)
    groups = {"groups": pd.factorize(table["region"])[0]}
    expected = smf.ols("y ~ centred + region", table).fit(cov_type="cluster", cov_kwds=groups)
    assert_allclose(fit.stderr.dropna(), [expected.bse["centred"]])
    assert_allclose(fit.test("centred").statistic, expected.tvalues["centred"] ** 2)


def test_contrast_with_zero_variance_among_coefficients_with_some():
    table = generate_regions()
    fit = jr.OLS("y ~ x + region", cluster="region").fit(table)
    means = table.groupby("region", as_index=False)["x"].mean()
    assert fit.stderr.notna().all()
    assert fit.predict_interval(means)["lower"].isna().all()
    assert fit.predict_interval(means.assign(x=means["x"] + 1))["lower"].notna().all()
    assert fit.delta(lambda Intercept, x: Intercept + x * means["x"][0])["stderr"].isna().all()
    assert fit.bootstrap(99, "wild", seed=1).bands(means)["lower"].isna().all()


def test_two_way_clusters():
    """Each period has the same mean within a region, so all three meats vanish."""
    table = generate_regions()
    errors = table["y"] - table.groupby(["region", "period"])["y"].transform("mean")
    fit = jr.OLS("y ~ region").fit(table.assign(y=errors + np.arange(48) // 6))
    assert fit.with_cov("CR1", cluster=["region", "period"]).stderr.isna().all()


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3", "HAC"])
def test_level_without_residuals(cov):
    table = generate_regions()
    table.loc[table["region"] == "c", "y"] = 0.1
    model = jr.OLS("y ~ 0 + region", cov=cov)
    fits = model.fit_many(table.assign(key=0), by="key")
    for stderr in (model.fit(table).stderr, fits.stderr.loc[0]):
        assert stderr.index[stderr.isna()].tolist() == ["region[c]"]


def test_variances_of_very_different_sizes_are_kept():
    table = generate_regions()
    table["y"] *= np.geomspace(1e-4, 1e3, 8).repeat(6)
    fit = jr.OLS("y ~ 0 + region", cov="HC0").fit(table)
    assert_allclose(fit.stderr, table.groupby("region")["y"].std(ddof=0) / 6**0.5)


@pytest.mark.parametrize("scheme", ["cluster", "wild", "bayesian"])
def test_cluster_bootstraps(scheme):
    table = generate_regions(size=20)
    model = jr.OLS("y ~ 0 + region + centred", cluster="region")
    boot = model.fit(table).bootstrap(99, scheme, seed=1)
    assert boot.stderr.dropna().index.tolist() == ["centred"]
    assert boot.params.notna().any().all()
    for method in ("percentile", "normal", "bca", "studentized"):
        with pytest.warns(jr.FitWarning, match="same in every resample"):
            assert boot.confint(method=method).dropna().index.tolist() == ["centred"]
    boots = model.fit_many(table.assign(key=0), by="key").bootstrap(99, scheme, seed=1)
    assert boots.stderr.loc[0].dropna().index.tolist() == ["centred"]


def test_study_of_a_treatment_in_one_of_two_clusters():
    def generate(rng):
        return {"arm": np.repeat([0, 1], 10), "y": rng.normal(size=20)}

    model = jr.OLS("y ~ arm", cluster="arm")
    methods = {"wald": model, "bootstrap": jr.Bootstrapped(model, 19, "wild")}
    replicates = jr.Study(generate, methods).run(6, seed=1).replicates()
    assert replicates["estimate"].notna().all()
    assert replicates["stderr"].isna().all()


@pytest.mark.slow
def test_estimate_gives_no_standard_error_for_cluster_means():
    table = generate_regions()
    columns = {"g": pd.factorize(table["region"])[0], "y": table["y"].to_numpy()}
    stderr = jr.OLS("y ~ factor(g)", cluster="g").estimate(**columns).stderr
    assert np.isnan(list(stderr.values())).all()


def test_penalty_is_no_variance_where_the_factor_is_the_cluster():
    """Under Firth's penalty, each cluster's score is the penalty's gradient and not zero."""
    table = {"region": np.repeat(list("abcd"), 10), "y": 1 * (np.arange(40) % 7 < 3)}
    with pytest.warns(jr.FitWarning, match="undefined"):
        fit = jr.GLM("y ~ region", "binomial", firth=True, cluster="region").fit(table)
    assert fit.stderr.isna().all()
