"""Variance functions and correlated errors, against R and against the dense likelihood."""

import json
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import jaxreg as jr

ROW_COUNT, TRUTH = 64, {"top": 10.0, "half": 2.0}


def saturation(x, top, half):
    return top * x / (half + x)


def growth(Time, Asym, xmid, scal):
    return Asym / (1 + jnp.exp((xmid - Time) / scal))


def exponential_factor(mean, rate=0.1):
    return jnp.exp(rate * mean)


def generate_table(rng, alpha=0.5, power=0.7):
    """Unsorted rows in groups of unequal size with text labels, of which one is a singleton."""
    groups = np.repeat(np.arange(10), [1, 3, 5, 6, 7, 8, 8, 8, 9, 9])
    visits = np.cumsum(rng.choice([1, 1, 2, 3], ROW_COUNT))
    x, weights = rng.uniform(0.2, 10, ROW_COUNT), rng.uniform(0.5, 2, ROW_COUNT)
    correlation = alpha ** np.abs(visits - visits[:, None]) * (groups == groups[:, None])
    noise = np.linalg.cholesky(correlation) @ rng.normal(size=ROW_COUNT)
    mean = saturation(x, **TRUTH)
    columns = {
        "x": x,
        "y": mean + np.hypot(0.15, 0.15 * mean**power) * noise / weights**0.5,
        "subject": [f"s{group}" for group in groups],
        "visit": visits,
        "hours": visits + rng.uniform(-0.3, 0.3, ROW_COUNT),
        "w": weights,
        "sd": 0.2 / weights**0.5,
    }
    return pd.DataFrame(columns).iloc[rng.permutation(ROW_COUNT)]


TABLE = generate_table(np.random.default_rng(3))


def compute_dense_cov(options, table, mean, auxiliary):
    sd = {
        None: lambda residual_sd=1, **_: residual_sd + 0 * mean,
        "proportional": lambda residual_sd, **_: residual_sd * mean,
        "power": lambda power, residual_sd=1, **_: residual_sd * mean**power,
        "combined": lambda additive_sd, proportional_sd, **_: np.hypot(
            additive_sd, proportional_sd * mean
        ),
        exponential_factor: lambda residual_sd, rate, **_: residual_sd * np.exp(rate * mean),
    }[options.get("variance")](**auxiliary)
    sd = sd * (table["sd"].to_numpy() if "known_sd" in options else 1)
    sd = sd / (table["w"].to_numpy() ** 0.5 if "weights" in options else 1)
    groups = pd.factorize(table["subject"])[0] * ("groups" in options)
    times = table[options["time"]] if "time" in options else table.groupby(groups).cumcount()
    lags = np.abs(np.subtract.outer(*[times.to_numpy()] * 2))
    lags = np.minimum(lags, 1) if options.get("correlation") == "exchangeable" else lags
    same_group = groups == groups[:, None]
    return auxiliary.get("alpha", 0.0) ** (lags * same_group) * same_group * sd * sd[:, None]


def compute_dense_loglik(options, table, names, values):
    mean = saturation(table["x"].to_numpy(), *values[:2])
    cov = compute_dense_cov(options, table, mean, dict(zip(names, values[2:], strict=True)))
    factor = np.linalg.cholesky(cov)
    standardized = np.linalg.solve(factor, table["y"].to_numpy() - mean)
    return stats.norm.logpdf(standardized).sum() - np.log(factor.diagonal()).sum()


def create_dense_loglik(fit, options, table):
    """Return the log-likelihood, the estimates, and the names of the free auxiliary ones."""
    is_combined = options.get("variance") == "combined"
    auxiliary = fit.auxiliary.drop("residual_sd") if is_combined else fit.auxiliary
    estimates = np.append(fit.params, auxiliary)
    return (
        partial(compute_dense_loglik, options, table, auxiliary.index),
        estimates,
        auxiliary.index,
    )


def read_entry(reference, entry_id):
    entries = json.loads((reference / "r_mixed/reference.json").read_text())
    entry = next(entry for entry in entries if entry["id"] == entry_id)
    return pd.read_csv(reference / "r_mixed" / entry["data"]), entry["expected"]


def test_power_variance_matches_reference(reference):
    table, expected = read_entry(reference, "soybean")
    fit = jr.NLS(growth, y="weight", variance="power").fit(table)
    assert_allclose([*fit.params, *fit.auxiliary], list(expected["params"].values()), rtol=1e-6)
    assert_allclose([*fit.stderr, *fit.auxiliary_stderr], list(expected["se"].values()), rtol=1e-5)
    assert_allclose(fit.loglik, expected["loglik"], atol=1e-7)
    assert fit.residual_sd == pytest.approx(expected["params"]["residual_sd"])


def test_ar1_matches_gls(reference):
    table, expected = read_entry(reference, "sleepstudy_ar1")
    fit = jr.OLS("Reaction ~ Days", correlation="ar1", groups="Subject").fit(table)
    assert_allclose(fit.params, list(expected["coef"].values()), rtol=1e-6)
    assert_allclose(fit.stderr, list(expected["se"].values()), rtol=1e-5)
    assert_allclose(fit.auxiliary["alpha"], expected["alpha"], rtol=1e-6)
    assert_allclose(fit.loglik, expected["loglik"], atol=1e-7)


AR1 = {"correlation": "ar1", "groups": "subject", "time": "visit"}
EXCHANGEABLE = {"correlation": "exchangeable", "groups": "subject"}
OPTIONS = {
    "power": {"variance": "power", "weights": "w"},
    "proportional": {"variance": "proportional"},
    "combined": {"variance": "combined", "weights": "w"},
    "function": {"variance": exponential_factor},
    "gaps": AR1,
    "irregular": AR1 | {"time": "hours", "weights": "w"},
    "table_order": {"correlation": "ar1", "groups": "subject"},
    "one_series": {"correlation": "ar1", "time": "visit", "known_sd": "sd"},
    "exchangeable": EXCHANGEABLE,
    "power_ar1": AR1 | {"variance": "power", "known_sd": "sd"},
    "combined_exchangeable": EXCHANGEABLE | {"variance": "combined"},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_fit_maximizes_the_dense_likelihood(options):
    fit = jr.NLS(saturation, start=[5, 1], **options).fit(TABLE)
    compute_loglik, estimates, names = create_dense_loglik(fit, options, TABLE)
    assert_allclose(fit.loglik, compute_loglik(estimates), atol=1e-8)
    assert_allclose(fit.aic, 2 * len(estimates) - 2 * fit.loglik)
    cov = np.linalg.inv(-approx_hess(estimates, compute_loglik))
    stderr, step = (
        cov.diagonal() ** 0.5,
        cov @ approx_fprime(estimates, compute_loglik, centered=True),
    )
    assert np.abs(step / stderr).max() < 1e-5
    if "variance" in options:
        assert_allclose([*fit.stderr, *fit.auxiliary_stderr[names]], stderr, rtol=2e-3)
        return
    x = TABLE["x"].to_numpy()
    jacobian = approx_fprime(estimates[:2], lambda params: saturation(x, *params), centered=True)
    dense_cov = compute_dense_cov(options, TABLE, x, fit.auxiliary)
    factor = 1 if "known_sd" in options else ROW_COUNT / (ROW_COUNT - 2)
    expected = factor * np.linalg.inv(jacobian.T @ np.linalg.solve(dense_cov, jacobian))
    assert_allclose(fit.cov, expected, rtol=1e-6)
    assert_allclose(fit.auxiliary_stderr, stderr[2:], rtol=2e-2)


def test_negative_alpha_with_dates_and_missing_rows():
    table = generate_table(np.random.default_rng(1), alpha=-0.7, power=0)
    table.iloc[[3, 20], table.columns.get_loc("y")] = np.nan
    dates = table.assign(visit=pd.Timestamp("2020-01-01") + pd.to_timedelta(table["visit"], "D"))
    fit = jr.NLS(saturation, start=TRUTH, **AR1).fit(dates)
    compute_loglik, estimates, _ = create_dense_loglik(fit, AR1, table.dropna())
    assert fit.auxiliary["alpha"] < -0.4
    assert_allclose(fit.loglik, compute_loglik(estimates), atol=1e-8)
    weekly = jr.NLS(saturation, start=TRUTH, **AR1).fit(table.assign(visit=7 * table["visit"]))
    assert_allclose(weekly.auxiliary["alpha"] ** 7, fit.auxiliary["alpha"], rtol=1e-6)


def test_exchangeable_matches_a_random_intercept(reference):
    table = read_entry(reference, "sleepstudy_ar1")[0].iloc[5:]
    fit = jr.OLS("Reaction ~ Days", correlation="exchangeable", groups="Subject").fit(table)
    mixed = jr.Mixed("Reaction ~ Days + (1 | Subject)", reml=False).fit(table)
    assert_allclose([*fit.params, fit.loglik], [*mixed.params, mixed.loglik], rtol=1e-7)
    assert_allclose(fit.df_test, mixed.df_test, rtol=0.02)


def test_batch_matches_single_fits(each_tier):
    tables = [generate_table(np.random.default_rng(seed)) for seed in (4, 5)]
    tables = [tables[0].iloc[6:], tables[1], pd.concat([TABLE[1:], TABLE[1:2]])]
    model = jr.OLS("y ~ log(x)", variance="proportional", **AR1)
    with pytest.warns(jr.FitWarning, match="1 non_finite"):  # the last has a repeated time
        fits = model.fit_many(pd.concat(t.assign(k=k) for k, t in enumerate(tables)), by="k")
    for index, table in enumerate(tables[:2]):
        compute_loglik = partial(compute_linear_loglik, table)
        estimates = np.append(fits.params.loc[index], fits.auxiliary.loc[index])
        cov = np.linalg.inv(-approx_hess(estimates, compute_loglik))
        step = cov @ approx_fprime(estimates, compute_loglik, centered=True)
        assert np.abs(step / cov.diagonal() ** 0.5).max() < 1e-4
        assert_allclose(fits.stderr.loc[index], cov.diagonal()[:2] ** 0.5, rtol=1e-3)


def compute_linear_loglik(table, values):
    mean = values[0] + values[1] * np.log(table["x"].to_numpy())
    auxiliary = {"residual_sd": values[2], "alpha": values[3]}
    cov = compute_dense_cov(AR1 | {"variance": "proportional"}, table, np.abs(mean), auxiliary)
    return stats.multivariate_normal.logpdf(table["y"], mean, cov)


def test_profile_and_ratio_tests_use_the_full_likelihood():
    options = OPTIONS["power"]
    fit = jr.NLS(saturation, start=TRUTH, **options).fit(TABLE)
    compute_loglik, estimates, _ = create_dense_loglik(fit, options, TABLE)
    upper = fit.confint(method="profile", params="top").loc["top", "upper"]
    restricted = optimize.minimize(
        lambda free: -compute_loglik(np.append(upper, free)), estimates[1:], tol=1e-6
    )
    assert_allclose(2 * (fit.loglik + restricted.fun), stats.chi2.ppf(0.95, 1), rtol=1e-3)
    assert_allclose(fit.test({"top": upper}, "lr").pvalue, 0.05, rtol=1e-3)

    def compare_with(small, large):
        fits = [jr.NLS(saturation, start=TRUTH, **each).fit(TABLE) for each in (small, large)]
        return 2 * (fits[1].loglik - fits[0].loglik), jr.compare(*fits)["pvalue"].iloc[1]

    ratio, pvalue = compare_with({}, {"variance": "power"})
    assert_allclose(pvalue, stats.chi2.sf(ratio, 1))
    ratio, pvalue = compare_with({"variance": "proportional"}, {"variance": "combined"})
    assert_allclose(pvalue, stats.chi2.sf(ratio, 1) / 2)
    assert np.isnan(compare_with(EXCHANGEABLE, AR1 | {"variance": "power"})[1])


def test_sandwich_accounts_for_the_variance_parameters():
    fit = jr.NLS(saturation, start=TRUTH, variance="power", cov="HC0").fit(TABLE)

    def compute_log_densities(values):
        mean = saturation(TABLE["x"].to_numpy(), *values[:2])
        return stats.norm.logpdf(TABLE["y"], mean, values[2] * mean ** values[3])

    estimates = np.append(fit.params, fit.auxiliary)
    hessian = approx_hess(estimates, lambda values: compute_log_densities(values).sum())
    effects = np.linalg.solve(hessian, approx_fprime(estimates, compute_log_densities, 1e-7).T)
    assert_allclose(fit.cov, (effects @ effects.T)[:2, :2], rtol=1e-3)


@pytest.mark.parametrize("name", ["power", "combined", "function"])
def test_prediction_interval_follows_the_variance(name):
    options, table = OPTIONS[name], TABLE[:5]
    fit = jr.NLS(saturation, start=TRUTH, **options).fit(TABLE)
    mean, new = (fit.predict_interval(table, kind) for kind in ("confidence", "prediction"))
    excess = (new["upper"] - new["fit"]) ** 2 - (mean["upper"] - mean["fit"]) ** 2
    variances = compute_dense_cov(options, table, fit.predict(table), fit.auxiliary).diagonal()
    assert_allclose(excess, stats.t.ppf(0.975, fit.df_resid) ** 2 * variances)


def test_residuals_are_decorrelated():
    options = AR1 | {"variance": "power"}
    fit = jr.NLS(saturation, start=TRUTH, **options).fit(TABLE)
    order, errors = np.argsort(TABLE["visit"].to_numpy()), fit.residuals()
    cov = compute_dense_cov(options, TABLE, fit.fitted, fit.auxiliary) / fit.dispersion
    expected = np.linalg.solve(np.linalg.cholesky(cov[order][:, order]), errors[order])
    assert_allclose(fit.residuals("deviance")[order], expected, atol=1e-10)
    assert_allclose(fit.residuals("pearson"), errors / cov.diagonal() ** 0.5)
    assert_allclose(fit.durbin_watson().statistic, np.sum(np.diff(expected) ** 2) / fit.deviance)


def test_influence_is_that_of_weighted_least_squares():
    fit = jr.OLS("y ~ log(x)", variance="power").fit(TABLE)
    table = TABLE.assign(w=fit.fitted ** (-2 * fit.auxiliary["power"]))
    expected = jr.OLS("y ~ log(x)", weights="w").fit(table).influence()
    assert_allclose(fit.influence()["leverage"], expected["leverage"])
    assert_allclose(fit.residuals("studentized"), expected["studentized"], atol=0.1)
    result = fit.cross_validate(3, seed=1)
    assert_allclose(result.deviance, table["w"] @ (table["y"] - result.predictions) ** 2)


@pytest.mark.parametrize("name", ["power_ar1", "exchangeable"])
def test_parametric_bootstrap_draws_from_the_error_model(name):
    options = OPTIONS[name]
    fit = jr.NLS(saturation, start=TRUTH, **options).fit(TABLE)
    bootstrap = fit.bootstrap(40, "parametric", seed=1)
    errors = np.array([bootstrap.resample(rep)[1] for rep in range(40)]) - fit.fitted
    factor = np.linalg.cholesky(compute_dense_cov(options, TABLE, fit.fitted, fit.auxiliary))
    noise, order = np.linalg.solve(factor, errors.T), np.argsort(TABLE["visit"].to_numpy())
    assert abs(np.mean(noise**2) - 1) < 0.1
    assert abs(np.mean(noise[order][1:] * noise[order][:-1])) < 0.06


def test_relative_start_finds_the_slow_component():
    def decay(x, a, fast, b, slow):
        return a * jnp.exp(-fast * x) + b * jnp.exp(-slow * x)

    x, truth = np.repeat([0.1, 0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24, 36, 48], 2), [100, 2, 2, 0.1]
    mean = 100 * np.exp(-2 * x) + 2 * np.exp(-0.1 * x)
    y = mean * (1 + 0.2 * np.random.default_rng(1).normal(size=(12, len(x))))
    fits = jr.NLS(decay, variance="power", start=truth).fit_many(x=x, y=y)
    assert fits.params["slow"].between(0.08, 0.12).all()


def test_negative_means_mirror_positive_ones():
    model = jr.OLS("y ~ log(x)", variance="power")
    fit, mirrored = model.fit(TABLE), model.fit(TABLE.assign(y=-TABLE["y"]))
    assert_allclose([*-mirrored.params, *mirrored.auxiliary], [*fit.params, *fit.auxiliary])


def test_means_of_zero():
    model = jr.NLS(saturation, start=TRUTH, variance="power", cov="HC1")
    table = pd.concat([TABLE[:3].assign(x=0.0, y=0.0), TABLE], ignore_index=True)
    fit, expected = model.fit(table), model.fit(TABLE)
    assert_allclose(fit.t_test(), expected.t_test(), rtol=1e-6)
    assert (fit.nobs, fit.loglik) == (ROW_COUNT, pytest.approx(expected.loglik))
    assert "omits 3 rows" in fit.summary()
    with pytest.raises(jr.InputError, match="omits the rows"):
        jr.compare(jr.NLS(saturation, start=TRUTH).fit(table), fit)
    table.loc[1, "y"] = 0.1
    with pytest.raises(jr.FitError, match=r"mean is 0 in row 1, .*'combined'"):
        model.fit(table)


@pytest.mark.parametrize(
    ("formula", "options", "status", "message"),
    [
        ("I(x + 2 * w / x) ~ x", {"variance": "combined"}, "boundary", "proportional_sd is 0"),
        ("I(2 * x) ~ x", {"variance": "power"}, "unbounded", "fits the data exactly"),
        ("y ~ x + subject", EXCHANGEABLE, "boundary", "boundary alpha = 0"),
        ("I(x + (subject == 's7')) ~ x", AR1, "unbounded", "matrix is singular"),
        ("y ~ x", {"variance": lambda mean, a=1, b=1: a + b * mean}, "unidentified", "duplicates"),
        ("y ~ x + I(2 * x)", AR1, "unidentified", "aliased"),
    ],
)
def test_irregular_optimum_is_reported(formula, options, status, message):
    with pytest.warns(jr.FitWarning, match=message):
        assert jr.OLS(formula, **options).fit(TABLE).status == status


def test_ill_conditioned_design_keeps_its_accuracy():
    model = jr.OLS("y ~ x + I(x^2)", variance="power", **AR1)
    fit, shifted = model.fit(TABLE), model.fit(TABLE.assign(x=TABLE["x"] + 2000))
    assert_allclose(shifted.t_test().iloc[2], fit.t_test().iloc[2], rtol=1e-5)


def test_variance_function_identifies_the_model():
    def serialize(power):
        return jr.OLS("y ~ x", variance=lambda mean: mean**power).serialize()

    assert serialize(0.5) == serialize(0.5) != serialize(0.6)
    assert jr.OLS("y ~ x").serialize()["options"] == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variance": "linear"}, "variance must be one of 'power'"),
        ({"variance": lambda mean, a="1": mean}, "default of 'a'"),
        ({"variance": lambda mean, residual_sd=1: mean}, "Rename"),
        ({"variance": "power", "loss": "huber"}, "unsupported with loss"),
        ({"variance": "power", "separate": {"top": "subject"}}, "formulas="),
        ({"variance": "power", "cov": "HC3"}, "Use 'HC1'"),
        ({"variance": "combined", "known_sd": "sd"}, "unsupported with known_sd"),
        ({"groups": "subject"}, "needs correlation"),
        ({"correlation": "exchangeable"}, "needs groups"),
        ({"correlation": "ar1", "cov": "HC0"}, "cov must be 'model'"),
        ({"correlation": "ar1", "frequencies": "visit"}, "frequencies"),
        ({"correlation": "ar1", "groups": "visit"}, "Every group of 'visit' has one row"),
        ({"correlation": "ar1", "time": "zero"}, "'zero' is 0 for the second time"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(saturation, start=TRUTH, **options).fit(TABLE.assign(zero=0))


def test_invalid_analyses_are_rejected():
    with pytest.raises(jr.InputError, match=r"jr\.GEE"):
        jr.GLM("y ~ x", "gamma", correlation="ar1")
    with pytest.raises(jr.InputError, match="depends on its mean"):
        jr.OLS("y ~ x", variance="power").fit(TABLE).bootstrap(10, "residual")
    with pytest.raises(jr.InputError, match="dependent rows"):
        jr.OLS("y ~ x", **AR1).fit(TABLE).bootstrap(10, "pairs")
