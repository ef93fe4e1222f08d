"""Generalized linear mixed models, against glmmTMB, lme4, direct integration and simulation."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import jaxreg as jr

pytestmark = pytest.mark.slow
CBPP = "cbind(incidence, size - incidence) ~ factor(period)"
REFERENCE_IDS = [
    *("cbpp_laplace", "cbpp_cloglog", "cbpp_quadrature", "ohio_laplace", "ohio_quadrature"),
    *("grouseticks_nested", "verbagg_crossed", "salamanders_negative_binomial"),
    "sleepstudy_gamma_slopes",
]


@pytest.fixture(scope="module")
def cbpp(reference):
    table = pd.read_csv(reference / "r_mixed/cbpp.csv")
    return table, jr.Mixed(f"{CBPP} + (1 | herd)", "binomial", quadrature_nodes=1).fit(table)


@pytest.fixture(scope="module")
def table():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(16), 4)
    x, effects = rng.normal(size=64), rng.normal(size=16)[group]
    columns = {"g": group, "x": x, "arm": group % 2, "visit": np.tile(np.arange(4), 16)}
    columns["count"] = rng.poisson(np.exp(1.5 + 0.3 * x + 0.6 * effects))
    columns["size"] = rng.gamma(8, np.exp(0.3 * x + 0.4 * effects) / 8)
    return pd.DataFrame(columns | {"repeats": rng.integers(0, 3, 64)})


@pytest.fixture(scope="module")
def poisson_fit(table):
    return jr.Mixed("count ~ x + (1 | g)", "poisson").fit(table)


@pytest.mark.parametrize("entry_id", REFERENCE_IDS)
def test_estimates_match_r(reference, entry_id):
    entries = json.loads((reference / "r_mixed/reference.json").read_text())
    [entry] = [entry for entry in entries if entry["id"] == entry_id]
    expected, is_laplace = entry["expected"], entry["quadrature_nodes"] == 1
    model = jr.Mixed(entry["formula"], entry["family"], entry["link"], 1 if is_laplace else None)
    fit = model.fit(pd.read_csv(reference / "r_mixed" / entry["data"]))
    params, stderr = (np.array(list(expected[key].values())) for key in ("coef", "se"))
    assert np.abs((fit.params - params) / stderr).max() < (1e-3 if is_laplace else 1e-2)
    assert_allclose(fit.stderr, stderr, rtol=0.01)
    assert ("Laplace" if is_laplace else "Gauss-Hermite quadrature") in str(fit.summary())
    if is_laplace:
        assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-6)
    if entry["family"] == "gamma":
        assert fit.residual_sd == pytest.approx(expected["sigma"], rel=1e-4)
        assert fit.aic == pytest.approx(2 * 6 - 2 * expected["loglik"])
    if entry["family"] == "negative_binomial":  # from glmmTMB's vcov and drop1
        assert_allclose([fit.theta, fit.theta_stderr], [expected["sigma"], 0.1272512], rtol=1e-3)
        assert fit.test("mined", "lr").statistic == pytest.approx(31.589591, abs=1e-4)


def test_members_match_glmmtmb_and_lme4(cbpp):
    _, fit = cbpp
    assert_allclose(fit.fitted[:3], [0.3082076, 0.1417483, 0.1259576], rtol=1e-5)
    assert_allclose(fit.residuals("pearson")[:3], [-1.339861, 1.075125, 2.879614], rtol=1e-4)
    # The estimates of glmer differ in the fourth digit.
    assert_allclose(fit.residuals("deviance")[:3], [-1.437708, 0.988472, 2.356688], atol=1e-3)
    assert_allclose(fit.random_effects["Intercept"][:3], [0.58963, -0.29909, 0.40587], atol=1e-3)
    stderr = fit.random_effects_stderr["Intercept"][:3]
    assert_allclose(stderr, [0.348224, 0.365496, 0.297288], atol=1e-3)
    for method, limits in (("wald", [0.3724432, 1.1075515]), ("profile", [0.346092, 1.099943])):
        components = fit.estimate_variance_components(method=method, scale="sd")
        assert_allclose(
            components.loc["sd(herd: Intercept)", ["lower", "upper"]], limits, rtol=1e-4
        )


def test_linear_model_components_match_lme4(reference):
    sleepstudy = pd.read_csv(reference / "r_mixed/sleepstudy.csv")
    fit = jr.Mixed("Reaction ~ Days + (Days | Subject)", False).fit(sleepstudy)
    limits = fit.estimate_variance_components(method="profile", scale="sd")[["lower", "upper"]]
    expected = [[14.38148, 37.71602], [-0.4815, 0.684986], [3.801165, 8.753367], [22.8983, 28.858]]
    assert_allclose(limits, expected, rtol=2e-4)
    assert_allclose(fit.random_effects_stderr.loc[308], [11.872864, 2.271065], rtol=1e-4)
    assert_allclose(fit.predict(sleepstudy[:2], marginal=True), fit.predict(Days=[0, 1]))


def test_variance_test_uses_the_boundary_mixture(cbpp):
    table, fit = cbpp
    test = jr.compare(jr.GLM(CBPP, "binomial").fit(table), fit).iloc[1]
    assert test["statistic"] == pytest.approx(2 * (99.02920 - 92.02628), abs=1e-4)
    assert test["pvalue"] == pytest.approx(stats.chi2.sf(test["statistic"], 1) / 2)


def test_marginal_means_and_slopes_match_direct_integration(cbpp):
    _, fit = cbpp
    sd, beta = fit.re_cov.iloc[0, 0] ** 0.5, fit.params.to_numpy()
    expected = [
        integrate.quad(lambda z, e=eta: special.expit(e + sd * z) * stats.norm.pdf(z), -9, 9)[0]
        for eta in (beta[0], beta[0] + beta[1])
    ]
    assert_allclose(fit.predict(period=[1, 2], herd=[1, 1], marginal=True), expected, rtol=1e-8)
    assert fit.slopes(marginal=True)["estimate"].iloc[0] == pytest.approx(np.diff(expected).item())


def test_marginal_limits_match_the_lognormal_mean(table, poisson_fit):
    """The covariance is from a numerical Hessian of the likelihood on a fixed grid."""
    from statsmodels.tools.numdiff import approx_hess

    grid, fit = np.linspace(-6, 6, 301), poisson_fit
    x, y = (table[name].to_numpy()[:, None] for name in ("x", "count"))

    def compute_loglik(params):
        eta = params[0] + params[1] * x + params[2] ** 0.5 * grid
        logs = (y * eta - np.exp(eta) - special.gammaln(y + 1)).reshape(16, 4, -1).sum(axis=1)
        return special.logsumexp(logs, axis=1, b=0.04 * stats.norm.pdf(grid)).sum()

    params = np.append(fit.params, fit.auxiliary)
    assert fit.loglik == pytest.approx(compute_loglik(params), abs=1e-5)
    cov, gradient = np.linalg.inv(-approx_hess(params, compute_loglik)), np.array([1, 0, 0.5])
    margin = stats.t.isf(0.025, fit.df_test["Intercept"]) * np.sqrt(gradient @ cov @ gradient)
    expected = np.exp(params @ gradient + np.array([0, -margin, margin]))
    assert_allclose(fit.predict_interval(x=[0.0], marginal=True).iloc[0], expected, rtol=1e-3)
    slope, gradient = fit.slopes("x", {"x": 0}, marginal=True).iloc[0], [1, 1 / params[1], 0.5]
    assert slope["estimate"] == pytest.approx(params[1] * expected[0])
    assert slope["stderr"] / slope["estimate"] == pytest.approx(
        np.sqrt(gradient @ cov @ gradient), rel=1e-3
    )


@pytest.mark.parametrize("random_terms", ["(1 | g)", "(1 | g) + (1 | g:half)"])
def test_conditional_limits_match_the_mixed_model_equations(table, random_terms):
    rng = np.random.default_rng(1)
    table = table.assign(half=table["visit"] // 2)
    table["count"] = rng.poisson((1 + table["count"]) * np.exp(rng.normal(size=32).repeat(2) / 2))
    fit = jr.Mixed(f"count ~ x + {random_terms}", "poisson").fit(table)
    blocks = [np.eye(count).repeat(64 // count, axis=0) for count in (32, 16)[-len(fit.re_cov) :]]
    columns = np.hstack([b * v**0.5 for b, v in zip(blocks, fit.auxiliary, strict=True)])
    design, y = np.column_stack([np.ones(64), table["x"]]), table["count"].to_numpy()

    def compute_mean(effects):
        return np.exp(design @ fit.params.to_numpy() + columns @ effects)

    root = optimize.root(lambda u: columns.T @ (y - compute_mean(u)) - u, 0 * columns[0]).x
    weighted = columns.T * compute_mean(root)
    smoother = columns @ np.linalg.inv(weighted @ columns + np.eye(len(root)))
    gradients = design - smoother @ weighted @ design
    variance = np.sum(gradients @ fit.cov.to_numpy() * gradients, axis=1)
    variance += np.sum(smoother * columns, axis=1)
    df = fit.delta(lambda p: p["Intercept"] + p["x"] * design[:, 1])["df"].to_numpy()
    expected = np.log(compute_mean(root)) + stats.t.isf(0.025, df) * variance**0.5
    assert_allclose(np.log(fit.predict_interval(table)["upper"]), expected, atol=1e-4)


def test_prediction_limits_cover_simulated_responses(table):
    fit = jr.Mixed("size ~ x + (1 | g)", "gamma", "log").fit(table)
    limits = fit.predict_interval(x=table["x"], kind="prediction")
    responses = fit.simulate_responses(500, seed=1)
    assert_allclose(responses.mean(), fit.predict(marginal=True).mean(), rtol=0.03)
    assert 0.01 < np.mean(responses < limits["lower"].to_numpy()) < 0.025
    assert 0.01 < np.mean(responses > limits["upper"].to_numpy()) < 0.025


def test_inverse_limit_beyond_the_data_lies_on_the_band(poisson_fit):
    lower = poisson_fit.predict_inverse(2.2, kind="confidence")["lower"].item()
    assert poisson_fit.predict_interval(x=[lower])["upper"].item() == pytest.approx(2.2)


def test_batch_members_match_single_fits(table):
    model, new = jr.Mixed("size ~ x + (1 | g)", "gamma", "log"), {"x": [0.5, 1], "g": [0, 5]}
    tables = [table, table[table["g"] > 0]]
    fits = model.fit_many(
        pd.concat(tables, keys=[0, 1], names=["key"]).reset_index("key"), by="key"
    )
    fit = pickle.loads(pickle.dumps(model.fit(tables[1])))
    members = [
        *(lambda f, name=name: getattr(f, name) for name in ("df_test", "aic", "dispersion", "r2")),
        lambda f: f.residuals("standardized"),
        lambda f: f.predict(new, marginal=True),
        lambda f: f.predict_interval(new),
        lambda f: f.predict_interval(new, "prediction"),
        lambda f: f.estimate_variance_components(scale="sd"),
        lambda f: f.with_cov("CR1").t_test(),
    ]
    for get_member in members:
        assert_allclose(get_member(fits).loc[1], get_member(fit), rtol=1e-3, atol=1e-5)
    assert fit.with_cov("CR1").df_test == 14


def test_frequencies_and_offsets_match_expanded_rows(table):
    fit = jr.Mixed("count ~ x + offset(2 * x) + (1 | g)", "poisson", frequencies="repeats").fit(
        table
    )
    expanded = table.loc[table.index.repeat(table["repeats"])]
    expected = jr.Mixed("count ~ x + (1 | g)", "poisson").fit(expanded)
    assert_allclose(fit.params + np.array([0, 2]), expected.params, atol=1e-4)
    assert_allclose([fit.loglik, *fit.df_test], [expected.loglik, *expected.df_test], rtol=1e-3)
    assert fit.simulate_responses(2, seed=1).shape == (2, len(expanded))
    bootstrap = fit.bootstrap(40, "parametric", seed=1)
    assert_allclose(bootstrap.stderr, fit.stderr, rtol=0.35)
    assert bootstrap.acceleration.abs().max() < 0.3


def test_bootstrap_interval_of_a_variance_is_near_the_profile(poisson_fit):
    profile = poisson_fit.estimate_variance_components(0.8, "profile", "sd")
    bootstrap = poisson_fit.estimate_variance_components(0.8, "bootstrap", "sd", reps=200, seed=1)
    assert_allclose(bootstrap, profile, rtol=0.25)


def test_zero_variance_gives_the_glm_and_a_profile_from_zero(table):
    table = table.assign(count=np.tile([2, 9, 4, 6], 16))
    with pytest.warns(jr.FitWarning, match="variance of zero"):
        fit = jr.Mixed("count ~ visit + (1 | g)", "poisson").fit(table)
    expected = jr.GLM("count ~ visit", "poisson").fit(table)
    assert_allclose([fit.loglik, *fit.stderr], [expected.loglik, *expected.stderr], rtol=1e-4)
    estimate, stderr, lower, upper = fit.estimate_variance_components(method="profile").iloc[0]
    assert estimate == lower == 0 < upper < 0.02
    assert np.isnan(stderr)


def test_aliased_column_changes_no_prediction(table, poisson_fit):
    with pytest.warns(jr.FitWarning, match="aliased"):
        fit = jr.Mixed("count ~ x + I(2 * x) + (1 | g)", "poisson").fit(table)
    assert_allclose(fit.predict_interval(table), poisson_fit.predict_interval(table), rtol=1e-3)


def test_cells_of_different_sizes_share_a_builder(table):
    model = jr.Mixed("count ~ x + (1 | g)", "poisson")
    tables = table[table["g"] < 6], table[table["visit"] < 2]
    first, second = (model.fit(rows)._solution.spec.builder for rows in tables)
    assert first.merge_capacity(second).layout == ((16, 4),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "quasipoisson"}, "need a likelihood"),
        ({"family": "poisson", "reml": True}, "reml=True requires"),
        ({"family": "poisson", "cov": "CR2"}, "leverages"),
        ({"family": "poisson", "theta": 2}, "theta belongs"),
        *(({"quadrature_nodes": count}, "from 1 to") for count in (0, 2.5, True, 10**6)),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.Mixed("count ~ x + (1 | g)", **options)


@pytest.mark.parametrize(
    ("formula", "family", "node_count", "message"),
    [
        ("count ~ x + (1 | g) + (1 | visit)", "poisson", 5, "one grouping factor"),
        ("count ~ x + (x + visit | g)", "poisson", 99, "The limit is 100,000"),
        ("count ~ x + (1 | constant)", "poisson", None, "has one group"),
        ("count ~ x + (log(visit) | g)", "poisson", None, "not finite"),
        ("arm ~ x + (1 | g:visit)", "binomial", None, "one binary response"),
    ],
)
def test_invalid_designs_are_refused(table, formula, family, node_count, message):
    with pytest.raises(jr.InputError, match=message):
        jr.Mixed(formula, family, None, node_count).fit(table.assign(constant=1))


def test_large_crossed_design_is_refused():
    first, second = np.random.default_rng(0).integers(0, 3000, (2, 20_000))
    with pytest.raises(jr.InputError, match="The limit is"):
        jr.Mixed("y ~ (1 | a) + (1 | b)", "poisson").fit(y=first % 3, a=first, b=second)


def test_unsupported_members_are_refused(table, poisson_fit):
    calls = {
        "no weighted design": poisson_fit.vif,
        "kind='confidence'": lambda: poisson_fit.predict_interval(kind="prediction", marginal=True),
        "True or False": lambda: poisson_fit.predict(marginal="yes"),
        "cov='model'": poisson_fit.with_cov("CR0").estimate_variance_components,
        "estimate": lambda: poisson_fit.model.estimate(table),
    }
    for message, call in calls.items():
        with pytest.raises(jr.InputError, match=message):
            call()


def test_plots_show_the_fit(table, poisson_fit):
    pyplot, fit = pytest.importorskip("matplotlib.pyplot"), poisson_fit
    effects = fit.random_effects["Intercept"].sort_values(ascending=False)
    assert_allclose(fit.plot.random_effects().lines[0].get_xdata(), effects)

    panel = fit.plot.groups(labels=[3, 5])[1]
    (grid, own), (_, population) = (line.get_data() for line in panel.lines)
    assert panel.get_title() == "5"
    assert_allclose(np.log(own / population), effects[5], rtol=1e-8)
    assert_allclose(population, np.exp(fit.params["Intercept"] + fit.params["x"] * grid))

    means = fit.plot.predictive_check(reps=20)[1].lines[0].get_ydata()
    assert_allclose(means, np.sort(table.groupby("g")["count"].mean()))
    assert len(fit.plot.predictive_check("x", reps=20).lines) == 3
    with pytest.raises(jr.InputError, match="no group 99"):
        fit.plot.groups(labels=[99])
    pyplot.close("all")
