"""The working correlation of estimating equations: hard roots, inadmissible ones, and lags."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import jaxreg as jr


def generate_unequal_groups(seed, family="gaussian"):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(16), np.r_[rng.integers(2, 6, 14), 30, 45])
    x, z = rng.normal(size=len(group)), group % 2
    y = 0.3 * x + 0.2 * z + rng.normal(0, 0.15, 16)[group] + rng.normal(size=len(group))
    y = y if family == "gaussian" else 1.0 * (y > 0)
    return pd.DataFrame({"group": group, "x": x, "z": z, "y": y})


def build_model(family="gaussian", correlation="exchangeable", formula="y ~ x + z", **options):
    return jr.GEE(formula, family, groups="group", correlation=correlation, **options)


def solve_gls(table, compute_correlation):
    """Return the coefficients of y on 1 and x, given each group's correlation matrix."""
    total = 0
    for _, rows in table.groupby("group"):
        columns = np.column_stack([np.ones(len(rows)), rows["x"], rows["y"]])
        total += columns[:, :2].T @ np.linalg.solve(compute_correlation(rows), columns)
    return np.linalg.solve(total[:, :2], total[:, 2])


def list_pairs(table, residuals):
    pairs = table.assign(r=residuals, row=np.arange(len(table)))[["group", "time", "r", "row"]]
    return pairs.merge(pairs, on="group").query("row_x < row_y")


def test_root_at_which_the_fixed_point_iteration_oscillates():
    """geeglm(y ~ x + z, id = group, corstr = "exchangeable") with maxit = 5000."""
    fit = build_model().fit(generate_unequal_groups(29))
    assert_allclose(fit.alpha, 0.0237983188, rtol=1e-6)
    assert_allclose(fit.params, [-0.0974830714, 0.29823076, 0.406590975], rtol=1e-6)
    assert_allclose(fit.stderr, [0.135628293, 0.0708562748, 0.213432979], rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_batch_solves_its_equations_or_uses_independence(family):
    tables = [generate_unequal_groups(seed, family) for seed in range(40)]
    with pytest.warns(jr.FitWarning, match="boundary"):
        fits = build_model(family).fit_many(
            pd.concat(table.assign(key=key) for key, table in enumerate(tables)), by="key"
        )
    assert set(fits.status) == {"converged", "boundary"}
    reference_family = sm.families.Binomial() if family == "binomial" else sm.families.Gaussian()
    for key, table in enumerate(tables):
        alpha, structure = fits.auxiliary.loc[key, "alpha"], sm.cov_struct.Exchangeable()
        structure.dep_params, structure.update = alpha, lambda params: None
        design = sm.add_constant(table[["x", "z"]])
        model = sm.GEE(table["y"], design, table["group"], None, reference_family, structure)
        expected = model.fit(ctol=1e-9, start_params=fits.params.loc[key].to_numpy())
        assert_allclose(fits.params.loc[key], expected.params, atol=1e-6)
        assert_allclose(fits.stderr.loc[key], expected.bse, rtol=1e-5)
        pairs = list_pairs(table.assign(time=0), expected.resid_pearson)
        moment = np.mean(pairs["r_x"] * pairs["r_y"]) / np.mean(expected.resid_pearson**2)
        assert_allclose(alpha, moment if fits.status[key] == "converged" else 0, atol=1e-6)


def generate_centered_groups():
    """Each group's errors sum to zero, so the moment estimate is below −1/(largest − 1)."""
    rng = np.random.default_rng(3)
    group = np.repeat(np.arange(8), [3, 4, 4, 5, 6, 7, 9, 14])
    x, errors = rng.normal(size=(2, len(group)))
    errors -= 0.8 * pd.Series(errors).groupby(group).transform("mean").to_numpy()
    return pd.DataFrame({"group": group, "x": x, "z": group % 2, "y": x + errors})


def test_inadmissible_negative_correlation_gives_independence():
    table = generate_centered_groups()
    with pytest.warns(jr.FitWarning, match="independent working correlation"):
        fit = build_model().fit(table)
    expected = jr.OLS("y ~ x + z", cov="CR0", cluster="group").fit(table)
    assert (fit.status, fit.alpha) == ("boundary", 0)
    assert_allclose([fit.params, fit.stderr], [expected.params, expected.stderr], rtol=1e-8)
    assert_allclose(fit.with_cov("CR3").stderr, expected.with_cov("CR3").stderr, rtol=1e-8)
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
        assert fit.bootstrap(30, seed=1).params.notna().mean(axis=None) > 0.95


@pytest.mark.slow
def test_estimate_and_its_derivative_under_the_fallback():
    table, model = generate_centered_groups(), build_model()
    columns = {name: table[name].to_numpy() for name in ("group", "x", "z")}

    def compute_slope(y):
        return model.estimate(**columns, y=y).params["x"]

    row = np.linalg.pinv(sm.add_constant(table[["x", "z"]]))[1]
    slope, gradient = jax.value_and_grad(compute_slope)(table["y"].to_numpy())
    assert_allclose(np.append(gradient, slope), np.append(row, row @ table["y"]), atol=1e-9)


def test_moment_estimate_above_one_gives_the_bounded_estimate():
    rng = np.random.default_rng(1)
    group = np.repeat(np.arange(10), [2] * 8 + [20, 20])
    x, errors = rng.normal(size=(2, len(group)))
    y = x + 0.3 * errors + np.r_[rng.normal(0, 0.3, 8), 3, -3][group]
    table = pd.DataFrame({"group": group, "x": x, "y": y, "time": 0})
    with pytest.warns(jr.FitWarning, match="bounded estimate"):
        fit = build_model(formula="y ~ x").fit(table)
    pairs = list_pairs(table, fit.residuals("response"))
    expected = 2 * (pairs["r_x"] @ pairs["r_y"]) / np.sum(pairs["r_x"] ** 2 + pairs["r_y"] ** 2)
    assert_allclose(fit.alpha, expected, rtol=1e-8)
    params = solve_gls(table, lambda rows: expected + (1 - expected) * np.eye(len(rows)))
    assert_allclose(fit.params, params, rtol=1e-7)


def generate_series(draw_gaps, group_count, size, correlation):
    rng, tables = np.random.default_rng(14), []
    for group in range(group_count):
        time = np.cumsum(draw_gaps(rng, size)) + rng.integers(0, 7000)
        lower = np.linalg.cholesky(correlation ** np.abs(np.subtract.outer(time, time)))
        x, errors = rng.normal(size=(2, size))
        tables.append(pd.DataFrame({"group": group, "time": time, "x": x, "y": x + lower @ errors}))
    return pd.concat(tables, ignore_index=True).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("draw_gaps", "group_count", "size", "correlation", "unit"),
    [
        (lambda rng, size: rng.integers(1, 4, size), 60, 5, 0.7, 1),
        (lambda rng, size: rng.integers(1, 4, size), 60, 5, -0.6, 0.1),
        (lambda rng, size: np.full(size, 7), 40, 4, 0.9, 86400),
        (lambda rng, size: rng.exponential(2, size), 60, 5, 0.7, 1),
        (lambda rng, size: rng.choice([0.01, 400], size) * rng.uniform(1, 2, size), 60, 6, 1e-9, 1),
        (lambda rng, size: np.ones(size, int), 3, 300, 0.4, 1),
    ],
    ids=["days", "negative", "weeks_in_seconds", "continuous", "bursts", "long_series"],
)
def test_autoregression_uses_the_exact_lags(draw_gaps, group_count, size, correlation, unit):
    table = generate_series(draw_gaps, group_count, size, correlation)
    model = build_model(correlation="ar1", formula="y ~ x", time="time")
    fit = model.fit(table.assign(time=table["time"] * unit))
    pairs = list_pairs(table, fit.residuals("response") / fit.residual_sd)
    lags, products = np.abs(pairs["time_x"] - pairs["time_y"]), pairs["r_x"] * pairs["r_y"]

    def compute_alpha(log_rate):
        return np.sign(correlation) * np.exp(-np.exp(log_rate))

    center = np.log(-np.log(abs(correlation)))
    log_rate = minimize_scalar(
        lambda value: np.sum((products - compute_alpha(value) ** lags) ** 2),
        bounds=(center - 2, center + 2),
        options={"xatol": 1e-9},
    ).x
    assert_allclose(np.log(-np.log(abs(fit.alpha)) * unit / fit.time_step), log_rate, atol=2e-5)
    alpha = compute_alpha(log_rate)
    params = solve_gls(table, lambda rows: alpha ** abs(np.subtract.outer(*[rows.time.values] * 2)))
    assert_allclose(fit.params, params, atol=1e-5)
    tables = [table.assign(key=0), table.assign(key=1, time=table["time"] + 10**6)]
    assert_allclose(model.fit_many(pd.concat(tables), by="key").params, [params] * 2, atol=1e-5)


def test_unstructured_correlation_of_too_few_groups_becomes_exchangeable():
    rng, group = np.random.default_rng(2), np.repeat(np.arange(4), 6)
    x, errors = rng.normal(size=(2, 24))
    y = x + errors + np.array([-2, 1, 0, 2])[group]
    table = pd.DataFrame({"group": group, "x": x, "y": y})
    with pytest.warns(jr.FitWarning, match="exchangeable working correlation"):
        fit = build_model(correlation="unstructured", formula="y ~ x").fit(table)
    expected = build_model(formula="y ~ x").fit(table)
    assert_allclose([*fit.params, fit.alpha.iloc[0, 1]], [*expected.params, expected.alpha])


def test_study_with_random_times_matches_its_fits():
    def generate_data(rng):
        group, (x, errors) = np.repeat(np.arange(12), 4), rng.normal(size=(2, 48))
        time = rng.integers(1, 4, 48).cumsum() + rng.integers(0, 7000, 12)[group]
        return {"group": group, "time": time, "x": x, "y": errors + rng.normal(size=12)[group]}

    result = jr.Study(generate_data, build_model("gaussian", "ar1", "y ~ x", time="time")).run(
        9, seed=1
    )
    replicate = result.replicates().query("rep == 8")
    fit = result.fit(8)
    assert_allclose(replicate[["estimate", "stderr"]].T, [fit.params, fit.stderr], rtol=1e-5)
