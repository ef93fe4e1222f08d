"""Mixed models with several optima, unidentified components or a tiny residual variance."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxreg as jr

pytestmark = pytest.mark.filterwarnings("ignore:.*boundary:jaxreg.FitWarning")


def generate_unequal_groups():
    """The REML criterion of a random intercept has two minima."""
    rng, sizes = np.random.default_rng(82), np.array([1, 1, 1, 2, 30, 30, 40])
    group = np.repeat(np.arange(7), sizes)
    x = rng.normal(size=len(group))
    effect = rng.normal(0, 1.5, 7)[group] * (sizes[group] < 5)
    return {"g": group, "x": x, "y": 1 + effect + 0.5 * x + rng.normal(size=len(group))}


def compute_reml_deviance(data, effects, loading):
    """Return it by dense linear algebra, for the fixed effects 1 + x."""
    design, scaled = np.c_[np.ones(len(effects)), data["x"]], effects @ loading
    covariance = np.eye(len(design)) + (data["g"] == data["g"][:, None]) * (scaled @ scaled.T)
    lower, df = np.linalg.cholesky(covariance), len(design) - 2
    diagonal = np.abs(
        np.linalg.qr(np.linalg.solve(lower, np.c_[design, data["y"]]), "r").diagonal()
    )
    logs = np.log(lower.diagonal()).sum() + np.log(diagonal[:2]).sum()
    return 2 * logs + df * (1 + np.log(2 * np.pi * diagonal[2] ** 2 / df))


def test_the_lower_of_two_minima_is_found():
    """The expected values are lme4's."""
    data, model = generate_unequal_groups(), jr.Mixed("y ~ x + (1 | g)")
    fit = model.fit(data)
    assert_allclose([fit.deviance, *fit.stderr], [319.90785, 0.106921698, 0.106626282], rtol=1e-6)


@pytest.mark.slow
def test_estimate_finds_the_lower_minimum_and_a_tiny_residual_variance():
    data, model = generate_unequal_groups(), jr.Mixed("y ~ x + (1 | g)")
    for y in (data["y"], data["g"] ** 2 + 1e-8 * data["y"]):
        estimate, fit = model.estimate(data | {"y": y}), model.fit(data | {"y": y})
        assert_allclose(list(estimate.stderr.values()), fit.stderr, rtol=1e-5)
        assert_allclose(list(estimate.df.values()), fit.df_test, rtol=1e-4)


@pytest.mark.slow
def test_batches_and_bootstraps_find_the_lower_minimum():
    data, model = generate_unequal_groups(), jr.Mixed("y ~ x + (1 | g)")
    fits = model.fit_many(data | {"y": np.array([data["y"], -data["y"]])})
    assert_allclose(fits.deviance, 319.90785, rtol=1e-6)
    bootstrap = model.fit(data).bootstrap(200, "parametric", seed=1)
    grid, ones = np.r_[0, np.geomspace(0.03, 8, 25)], np.ones((105, 1))
    ratios = np.sqrt(bootstrap.auxiliary.iloc[:, 0] / bootstrap.auxiliary.iloc[:, 1])
    for rep in ratios.nlargest(8).index:
        resampled = data | {"y": bootstrap.resample(rep)[1]}
        values = [
            compute_reml_deviance(resampled, ones, [[ratio]]) for ratio in (ratios[rep], *grid)
        ]
        assert values[0] <= min(values) + 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5, 14])
def test_the_global_minimum_of_random_slopes_is_found(seed):
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(6), [1, 2, 2, 3, 20, 30])
    x, noise = rng.normal(size=(2, len(group)))
    intercept, slope = rng.normal(size=(2, 6))[:, group]
    data, effects = {"g": group, "x": x, "y": intercept + slope * x + noise}, np.c_[x**0, x]

    def compute_deviance(entries):
        return compute_reml_deviance(data, effects, [[entries[0], 0], entries[1:]])

    minima = [minimize(compute_deviance, start).fun for start in rng.normal(size=(10, 3))]
    assert np.ptp(minima) > 0.5
    assert jr.Mixed("y ~ x + (x | g)").fit(data).deviance == pytest.approx(min(minima), abs=1e-5)


@pytest.mark.slow
def test_a_double_bar_makes_the_contrasts_of_a_factor_independent():
    """The expected values are lme4's, with one dummy term for each contrast."""
    rng, subject, code = np.random.default_rng(2), np.arange(288) // 12, np.arange(288) % 3
    effects = rng.normal(size=(24, 3)) * [2.0, 1.0, 1.2]
    y = 5 + 0.6 * code + effects[subject, 0] + (code > 0) * effects[subject, code]
    data = {"g": subject, "arm": np.array(list("abc"))[code], "y": y + rng.normal(size=288)}
    fit = jr.Mixed("y ~ arm + (arm || g)").fit(data)
    assert_allclose(fit.stderr, [0.384244849, 0.222059057, 0.272426479], rtol=1e-5)
    assert np.count_nonzero(fit.re_cov) == 3


def generate_trial(rng):
    """Each subject is in one arm, and the arms have different variances."""
    subject, week = np.divmod(np.arange(150), 5)
    treated = subject % 2
    effect = rng.normal(size=30)[subject] * (1 + treated)
    y = 10 + 0.5 * week + 1.5 * treated + effect + rng.normal(size=150)
    return {"g": subject, "week": 1.0 * week, "arm": np.array(["a", "b"])[treated], "y": y}


@pytest.mark.slow
def test_an_unidentified_covariance_keeps_the_standard_errors():
    """The expected values are lme4's, with one dummy term for each arm."""
    data = generate_trial(np.random.default_rng(1))
    with pytest.warns(jr.FitWarning, match=r"unidentified: cov\(g: arm\[a\], arm\[b\]\)\.$"):
        fit = jr.Mixed("y ~ week + arm + (0 + arm | g)").fit(data)
    assert_allclose(fit.stderr, [0.292801482, 0.053728551, 0.49587716], rtol=1e-5)
    assert np.isnan(fit.re_cov).to_numpy().tolist() == [[False, True], [True, False]]
    assert fit.df_test["Intercept"] == pytest.approx(18.5, abs=2)
    assert np.isnan(fit.random_effects.loc[0]).tolist() == [False, True]
    assert np.isfinite(fit.predict_interval(data, "prediction")).all(axis=None)


@pytest.mark.slow
def test_a_study_counts_replicates_with_an_unidentified_covariance():
    def run_study(random_term):
        study = jr.Study(generate_trial, jr.Mixed(f"y ~ week + arm + {random_term}"))
        with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
            return study.run(20, seed=1).summary().select_dtypes(float)

    assert_allclose(run_study("(0 + arm | g)"), run_study("(0 + arm || g)"), rtol=1e-4)


@pytest.mark.slow
def test_only_the_standard_errors_that_depend_on_an_unidentified_variance_are_nan():
    data = generate_trial(np.random.default_rng(1))
    with pytest.warns(jr.FitWarning, match="are NaN: Intercept, factor"):
        fit = jr.Mixed("y ~ week + factor(g) + (1 | g)").fit(data)
    expected = jr.OLS("y ~ week + factor(g)").fit(data).stderr["week"]
    assert fit.stderr.dropna().to_dict() == pytest.approx({"week": expected})
    assert np.isfinite(fit.cov).to_numpy().sum() == 1


@pytest.mark.slow
def test_two_visits_determine_the_paired_t_test_but_no_variance():
    y = np.random.default_rng(0).normal(size=(20, 2)) @ [[1, 1], [0, 2]]
    with pytest.warns(jr.FitWarning, match=r"var\(residual\)"):
        fit = jr.Mixed("y ~ t + (t | g)").fit(y=y.ravel(), g=np.arange(40) // 2, t=[0, 1] * 20)
    assert_allclose([fit.stderr["t"], fit.df_test["t"]], [np.diff(y).std(ddof=1) / 20**0.5, 19])
    assert np.isnan([fit.residual_sd, *fit.auxiliary, *fit.fitted]).all()


@pytest.mark.slow
def test_a_sparse_design_with_more_effects_than_rows_is_fitted():
    """The expected values are nlme's."""
    rng, sizes = np.random.default_rng(5), np.repeat([1, 2, 4], [70, 10, 20])
    subject, visit = np.repeat(np.arange(100), sizes), np.concatenate(list(map(np.arange, sizes)))
    intercept, slope = 3 + rng.normal(0, 2, 100), 1 + rng.normal(0, 0.8, 100)
    y = intercept[subject] + slope[subject] * visit + rng.normal(0, 0.7, len(subject))
    fit = jr.Mixed("y ~ visit + (visit | g)").fit(g=subject, visit=visit, y=y)
    assert_allclose([fit.deviance, *fit.stderr], [639.296983, 0.195358806, 0.169106876], rtol=2e-5)


def generate_balanced_table(residual_sd):
    """Return a balanced table of 12 rows by 6 columns, in long form."""
    rng = np.random.default_rng(4)
    y = rng.normal(size=(12, 1)) + residual_sd * rng.normal(size=(12, 6))
    return pd.DataFrame({"g": np.arange(72) // 6, "column": np.arange(72) % 6, "y": y.ravel()})


@pytest.mark.parametrize("residual_sd", [1e-4, 1e-9, 0])
def test_a_tiny_residual_variance_gives_the_anova_estimates(residual_sd):
    table = generate_balanced_table(residual_sd)
    groups, fit = table.groupby("g")["y"], jr.Mixed("y ~ 1 + (1 | g)").fit(table)
    assert fit.status == ("converged" if residual_sd else "boundary")
    assert_allclose([fit.stderr.iloc[0], fit.df_test.iloc[0]], [groups.mean().sem(), 11], rtol=1e-6)
    assert_allclose(fit.dispersion, groups.var().mean(), 1e-5, 0 if residual_sd else 1e-11)


@pytest.mark.slow
def test_a_tiny_residual_variance_with_crossed_factors_in_a_batch():
    tables = [
        generate_balanced_table(residual_sd).eval("y = y + column**0.5")
        for residual_sd in (1e-8, 0.1)
    ]
    model = jr.Mixed("y ~ 1 + (1 | g) + (1 | column)")
    fits = model.fit_many(pd.concat(tables, keys=[0, 1]).reset_index(), by="level_0")
    for index, table in enumerate(tables):
        y = table["y"].to_numpy().reshape(12, 6)
        error = np.sum((y - y.mean(0) - y.mean(1)[:, None] + y.mean()) ** 2) / 55
        expected = [y.mean(1).var(ddof=1) - error / 6, y.mean(0).var(ddof=1) - error / 12, error]
        assert_allclose(fits.auxiliary.loc[index], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_tiny_residual_variance_in_a_cluster_bootstrap_of_nested_factors():
    table = generate_balanced_table(1e-7).assign(room=np.arange(72) // 2)
    table["y"] += 0.3 * np.random.default_rng(0).normal(size=36)[table["room"]]
    fit = jr.Mixed("y ~ 1 + (1 | g/room)").fit(table)
    assert_allclose(fit.with_cov("CR1").stderr, table.groupby("g")["y"].mean().sem(), rtol=1e-6)
    bootstrap = fit.bootstrap(4, seed=1)
    y = table["y"].to_numpy().reshape(12, 3, 2).repeat(bootstrap.weights(0)[::6].astype(int), 0)
    rooms = y.mean(2).var(1, ddof=1).mean()
    expected = [rooms, y.mean((1, 2)).var(ddof=1) - rooms / 3, y.var(2, ddof=1).mean()]
    assert_allclose(bootstrap.auxiliary.loc[0], expected, rtol=1e-5)


@pytest.mark.slow
def test_prediction_encodes_group_labels_like_the_fit():
    table, model = generate_balanced_table(1), jr.Mixed("y ~ 1 + (1 | g)")
    fit = model.fit(table.assign(g=10**17 + table["g"]))
    assert_allclose(fit.predict({"g": [10**17 + 1]}), model.fit(table).predict({"g": [1]}))
    with pytest.raises(jr.InputError, match="differ only in case"):
        model.fit(table.assign(g="a" + table["g"].astype(str))).predict({"g": ["A1"]})
