"""Each scheme has the right distribution, and each replicate equals the fit of its resample."""

import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxreg as jr

RNG = np.random.default_rng(11)
X, GROUP = RNG.uniform(0.5, 3, 60), RNG.permutation(np.repeat(np.arange(6), [5, 7, 9, 11, 13, 15]))
Y = 1 + 0.3 * X + X * RNG.exponential(size=60) + RNG.normal(size=6)[GROUP]
TABLE = pd.DataFrame({"x": X, "y": Y, "g": GROUP, "side": np.where(X > 2, "far", "near")})
DESIGN, LINE = sm.add_constant(X), jr.OLS("y ~ x")


@pytest.fixture(scope="module")
def fit():
    return LINE.fit(TABLE)


@pytest.fixture(scope="module")
def clustered_fit():
    return jr.OLS("y ~ x", cluster="g").fit(TABLE)


def solve_least_squares(rows, y):
    return np.linalg.lstsq(DESIGN[rows], y)[0]


def check_replicates(bootstrap):
    for rep in (0, 1, 3999):
        expected = solve_least_squares(*bootstrap.resample(rep))
        np.testing.assert_allclose(bootstrap.params.loc[rep], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("multipliers", "skewness"), [("rademacher", 0), ("mammen", 1), ("webb", 0)]
)
def test_wild(fit, multipliers, skewness):
    bootstrap = fit.bootstrap(4000, "wild", 1, multipliers=multipliers)
    check_replicates(bootstrap)
    np.testing.assert_allclose(bootstrap.stderr, fit.with_cov("HC2").stderr, rtol=0.04)
    adjusted = fit.residuals() / np.sqrt(1 - np.diag(DESIGN @ np.linalg.pinv(DESIGN)))
    factors = np.ravel([(bootstrap.resample(rep)[1] - fit.fitted) / adjusted for rep in range(300)])
    moments = [np.mean(factors**power) for power in (1, 2, 3)]
    np.testing.assert_allclose(moments, [0, 1, skewness], atol=0.06)
    assert len(np.unique(factors.round(6))) == (6 if multipliers == "webb" else 2)


def test_residuals_are_rescaled_by_their_weights():
    fit = jr.OLS("y ~ x", weights="w").fit(x=X, y=Y, w=X**-2)
    bootstrap = fit.bootstrap(4000, "residual", 1)
    np.testing.assert_allclose(bootstrap.stderr, fit.stderr, rtol=0.05)
    assert (bootstrap.bias.abs() < 4 * fit.stderr / 4000**0.5).all()
    refit = sm.WLS(bootstrap.resample(5)[1], DESIGN, X**-2).fit()
    np.testing.assert_allclose(bootstrap.params.loc[5], refit.params, rtol=1e-9)


def test_strata_keep_their_sizes(fit):
    bootstrap = fit.bootstrap(4000, seed=1, strata="side")
    check_replicates(bootstrap)
    weights = np.array([bootstrap.weights(rep) for rep in range(300)])
    assert (weights[:, X > 2].sum(axis=1) == np.sum(X > 2)).all()
    np.testing.assert_allclose(weights.mean(axis=0), 1, atol=0.25)


@pytest.mark.slow
def test_blocks_are_consecutive_and_circular(fit):
    bootstrap = fit.bootstrap(4000, "block", 1, block_length=7)
    check_replicates(bootstrap)
    rows = np.array([bootstrap.resample(rep)[0] for rep in range(200)])
    assert (np.delete(np.diff(rows) % 60, np.s_[6::7], axis=1) == 1).all()
    assert len(np.unique(rows[:, ::7])) == 60
    assert fit.with_cov("HAC").bootstrap(10, seed=1).scheme == "block"


def test_bayesian_weights_are_dirichlet(fit):
    bootstrap = fit.bootstrap(4000, "bayesian", 1)
    weights = np.array([bootstrap.weights(rep) for rep in range(100)])
    assert stats.kstest(weights.ravel() / 60, stats.beta(1, 59).cdf).pvalue > 0.001
    np.testing.assert_allclose(bootstrap.params.loc[7], sm.WLS(Y, DESIGN, weights[7]).fit().params)


@pytest.mark.slow
def test_a_cluster_drawn_twice_counts_as_two(clustered_fit):
    bootstrap, pivots = clustered_fit.bootstrap(39, seed=1), []
    for rep in range(39):
        copies = bootstrap.weights(rep)[np.unique(GROUP, return_index=True)[1]].astype(int)
        parts = [np.flatnonzero(g == GROUP) for g in np.repeat(np.arange(6), copies)]
        rows, labels = np.concatenate(parts), np.repeat(np.arange(6), list(map(len, parts)))
        refit = sm.OLS(Y[rows], DESIGN[rows]).fit(cov_type="cluster", cov_kwds={"groups": labels})
        pivots.append((refit.params[1] - clustered_fit.params["x"]) / refit.bse[1])
    expected = clustered_fit.params["x"] - clustered_fit.stderr["x"] * np.sort(pivots)[[35, 3]]
    np.testing.assert_allclose(bootstrap.confint(0.8, "studentized").loc["x"], expected, rtol=1e-7)
    doubled = bootstrap.apply(lambda x: 2 * x).confint(0.8, "studentized")
    np.testing.assert_allclose(doubled.iloc[0], 2 * expected, rtol=1e-7)


def test_the_wild_cluster_test_enumerates_sign_patterns(clustered_fit):
    def compute_statistic(y):
        refit = sm.OLS(y, DESIGN).fit(cov_type="cluster", cov_kwds={"groups": GROUP})
        return (refit.params[1] - 1) / refit.bse[1]

    fitted = X + np.mean(Y - X)
    signs = np.array(list(itertools.product([-1, 1], repeat=6)))[:, GROUP]
    expected = np.array([compute_statistic(fitted + (Y - fitted) * pattern) for pattern in signs])
    test = clustered_fit.bootstrap_test({"x": 1}, seed=1)
    assert test.statistic == pytest.approx(compute_statistic(Y))
    np.testing.assert_allclose(np.sort(test.replicates), np.sort(expected), atol=1e-9)
    assert test.pvalue == np.mean(np.abs(expected) >= abs(compute_statistic(Y)) - 1e-9)
    assert "all 64 sign patterns" in test.summary()


def test_a_parametric_test_is_the_f_test(fit):
    test = fit.bootstrap_test({"Intercept": 1.5, "x": 1.1}, 4000, "parametric", 1)
    exact = sm.OLS(Y, DESIGN).fit().f_test((np.eye(2), [1.5, 1.1]))
    assert test.statistic == pytest.approx(2 * exact.fvalue)
    assert abs(test.pvalue - exact.pvalue) < 3.5 * test.pvalue_mcse
    assert stats.kstest(test.replicates / 2, stats.f(2, 58).cdf).pvalue > 0.001


@pytest.mark.slow
def test_permutation_tests_match_enumeration():
    arm, y = np.repeat([0, 1], 5), np.array([1.2, 0.3, 2.2, 1.9, 0.1, 2.5, 1.4, 3.9, 2.0, 2.8])
    exact = stats.permutation_test(
        (y[:5], y[5:]), lambda a, b: b.mean() - a.mean(), alternative="greater"
    )
    test = LINE.fit(x=arm, y=y).permutation_test("x", 4000, 1, alternative="greater")
    assert abs(test.pvalue - exact.pvalue) < 3.5 * test.pvalue_mcse

    counts = np.array([0, 2, 1, 0, 1, 3, 1, 4, 2, 2])
    exact = stats.permutation_test((counts[:5], counts[5:]), lambda a, b: b.mean() - a.mean())
    test = jr.GLM("y ~ x", "poisson").fit(x=arm, y=counts).permutation_test("x", 4000, 1)
    assert abs(test.pvalue - exact.pvalue) < 3.5 * test.pvalue_mcse


def test_the_jackknife(fit, clustered_fit):
    jackknife = fit.jackknife()
    refits = np.array(
        [solve_least_squares(np.arange(60) != row, np.delete(Y, row)) for row in range(60)]
    )
    np.testing.assert_allclose(jackknife.params, refits, rtol=1e-9)
    np.testing.assert_allclose(jackknife.stderr, refits.std(axis=0) * 59**0.5)
    np.testing.assert_allclose(jackknife.bias, 59 * (refits.mean(axis=0) - fit.params))
    refits = [solve_least_squares(g != GROUP, Y[g != GROUP]) for g in range(6)]
    np.testing.assert_allclose(clustered_fit.jackknife().params, refits, rtol=1e-9)


def test_functions_and_bands_use_the_same_replicates(fit):
    bootstrap = fit.bootstrap(4000, seed=1)
    root = bootstrap.apply(lambda p: {"root": -p["Intercept"] / p["x"], "at 2": p[0] + 2 * p[1]})
    np.testing.assert_allclose(
        root.params["root"], -bootstrap.params["Intercept"] / bootstrap.params["x"]
    )
    influence = np.linalg.pinv(DESIGN) * fit.residuals()
    skew = np.sum(influence**3, axis=1) / np.sum(influence**2, axis=1) ** 1.5
    np.testing.assert_allclose(bootstrap.acceleration, skew / 6)
    for method in ("percentile", "bca", "studentized"):
        band = bootstrap.bands(x=[0, np.nan, 2], method=method)[["lower", "upper"]]
        np.testing.assert_allclose(band.loc[0], bootstrap.confint(method=method).loc["Intercept"])
        np.testing.assert_allclose(band.loc[2], root.confint(method=method).loc["at 2"])
        assert band.loc[1].isna().all()
    logs = bootstrap.apply(lambda x: jnp.exp(x)).confint(0.9, "bca")  # BCa respects transforms
    np.testing.assert_allclose(
        np.log(logs.iloc[0]), bootstrap.confint(0.9, "bca").loc["x"], rtol=1e-5
    )


def test_failures_mark_sensitive_intervals_as_fragile():
    fit = LINE.fit(x=np.arange(60) < 2, y=Y)
    with pytest.warns(jr.FitWarning, match="unidentified"):
        bootstrap = fit.bootstrap(999, seed=1)
    missing_count = sum(not bootstrap.weights(rep)[:2].any() for rep in range(999))
    assert bootstrap.counts["unidentified"] == missing_count > 100
    with pytest.warns(jr.FitWarning, match="overturned"):
        limits = bootstrap.confint(method="bca")
    assert fit.params.index[1] in limits.attrs["fragile"]
    assert np.isfinite(limits).all(axis=None)
    assert "could overturn" in bootstrap.summary()


@pytest.mark.slow
def test_every_group_is_bootstrapped_at_once():
    table = pd.concat([TABLE, TABLE[:1].assign(side="single")], ignore_index=True)
    with pytest.warns(jr.FitWarning, match="too_few_rows"):
        bootstraps = LINE.fit_many(table, by="side").bootstrap(999, seed=1)
    assert bootstraps.counts.loc["single", "too_few_rows"] == 999
    assert bootstraps.confint().loc["single"].isna().all(axis=None)
    for side in ("far", "near"):
        group_bootstrap, rows = bootstraps[side], np.flatnonzero(TABLE["side"] == side)
        drawn, y = group_bootstrap.resample(998)
        np.testing.assert_allclose(
            bootstraps.params.loc[side, 998], solve_least_squares(rows[drawn], y)
        )
        np.testing.assert_allclose(
            bootstraps.confint(method="bca").loc[side], group_bootstrap.confint(method="bca")
        )
    separate = LINE.fit_many(TABLE.query("side == 'near'"), by="side").bootstrap(999, seed=1)
    np.testing.assert_allclose(separate.params.loc["near"], bootstraps.params.loc["near"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "jack"}, "scheme must be 'pairs'"),
        ({"scheme": "cluster"}, "needs a model with cluster"),
        ({"scheme": "wild", "multipliers": "normal"}, "multipliers must be 'rademacher'"),
        ({"scheme": "wild", "strata": "side"}, "strata is for"),
        ({"scheme": "block", "block_length": 60}, "blocks of 60 need more than 60 rows"),
        ({"strata": "sides"}, "no column 'sides'"),
        ({"executor": 4}, "must be a concurrent.futures.Executor"),
    ],
)
def test_invalid_options_are_rejected(fit, arguments, message):
    with pytest.raises(jr.InputError, match=message):
        fit.bootstrap(10, **arguments)


def test_residual_bca_mirrors_the_skewness_of_a_slope_as_the_bootstrap_t_does():
    x = np.exp(stats.norm.ppf(np.arange(1, 61) / 61))
    fit = LINE.fit(x=x, y=x + stats.gamma.ppf((np.arange(1, 61) * 0.618034) % 1, 3))
    bootstrap = fit.bootstrap(4000, "residual", 1)
    bca, studentized, percentile = (
        (bootstrap.confint(method=method).loc["x"].mean() - fit.params["x"]) / fit.stderr["x"]
        for method in ("bca", "studentized", "percentile")
    )
    assert bca == pytest.approx(studentized, abs=0.15)
    assert percentile > studentized + 0.3


@pytest.mark.slow
def test_only_dropped_columns_are_fixed_at_zero():
    table = TABLE.assign(far=1.0 * (X > 2), near=1.0 * (X <= 2), set=np.where(GROUP > 3, "b", "a"))
    with pytest.warns(jr.FitWarning, match="aliased"):
        fit = jr.OLS("y ~ far + near").fit(table)
    assert fit.pvalues["far"] < 1e-3
    assert fit.bootstrap_test("far", 999, seed=1).pvalue < 0.01

    table["level"] = np.where((GROUP < 2) & (table["set"] == "a"), "first", table["side"])
    table["level"] = pd.Categorical(table["level"], ["first", "far", "near"])
    with pytest.warns(jr.FitWarning, match="unidentified"):
        fits = jr.OLS("y ~ x + level").fit_many(table, by="set")
    bootstraps = fits.bootstrap(999, "wild", 1)
    assert abs(bootstraps.bias.loc["b", "x"]) < 0.15 * fits.stderr.loc["b", "x"]
    assert bootstraps.params.loc["b", "Intercept"].isna().all()
