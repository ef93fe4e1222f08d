"""Several responses, against SciPy on the stacked likelihood."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxreg as jr

NAMES = ["parent", "metabolite"]
TRUTH = {"dose": 100, "k": 0.8, "m": 0.2, "scale": 0.5}
DEVIATIONS = np.array([2, 0.01])


def compute_kinetics(t, dose, k, m, scale):
    return dose * np.exp(-k * t), scale * (np.exp(-m * t) - np.exp(-k * t))


def compute_means(t, params):
    return np.column_stack(compute_kinetics(np.asarray(t), *params))


def generate_table(rng, row_count=30):
    t = np.linspace(0.1, 10, row_count)
    y = compute_means(t, TRUTH.values()) + DEVIATIONS * rng.normal(size=(row_count, 2))
    y[3, 0] = y[5, 1] = y[7] = np.nan
    return pd.DataFrame({"t": t, "parent": y[:, 0], "metabolite": y[:, 1]})


def compute_jacobian(t, params):
    """Return the derivatives by row, response and parameter, by the complex step."""
    steps = np.asarray(params) + 1e-30j * np.eye(len(params))
    return np.stack([compute_means(t, step).imag / 1e-30 for step in steps], axis=-1)


TABLE = generate_table(np.random.default_rng(0)).set_axis(range(100, 130))
KEPT = TABLE.drop(107)
MODEL = jr.NLS(compute_kinetics, y=NAMES, start=TRUTH)


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(TABLE)


def test_estimates_maximize_the_joint_likelihood(each_tier):
    def compute_negative_loglik(logs):
        values = np.exp(logs)
        return -np.nansum(
            stats.norm.logpdf(KEPT[NAMES], compute_means(KEPT.t, values[:4]), values[4:])
        )

    start = np.log([*TRUTH.values(), *DEVIATIONS])
    expected = optimize.minimize(compute_negative_loglik, start, jac="3-point", tol=1e-8)
    fit = MODEL.fit(TABLE)
    assert_allclose([*fit.params, *fit.residual_sd[NAMES]], np.exp(expected.x), rtol=1e-6)
    assert fit.loglik == pytest.approx(-expected.fun, abs=1e-8)
    assert fit.aic == pytest.approx(2 * expected.fun + 2 * 6)
    assert (fit.nobs, fit.df_resid, fit.dropped_rows) == (56, 52, [7])


def test_standard_errors_and_prediction_limits_use_each_sd(fit):
    scaled = compute_jacobian(KEPT.t, fit.params) / fit.residual_sd.to_numpy()[:, None]
    scaled = scaled[KEPT[NAMES].notna().to_numpy()]
    cov = np.linalg.inv(scaled.T @ scaled) * 56 / 52
    assert_allclose(fit.cov, cov, rtol=1e-6)
    gradients = compute_jacobian([1.0, 4.0], fit.params)
    variances = np.sum(gradients @ cov * gradients, -1) + fit.residual_sd.to_numpy() ** 2 * 56 / 52
    limits = fit.predict_interval(t=[1.0, 4.0], kind="prediction")
    assert_allclose(limits["upper"] - limits["fit"], stats.t.ppf(0.975, 52) * variances**0.5, 1e-6)


def test_results_have_a_column_for_each_response(fit):
    means = pd.DataFrame(compute_means(KEPT.t, fit.params), KEPT.index, NAMES)
    pd.testing.assert_frame_equal(fit.fitted, means, check_names=False)
    assert_allclose(fit.predict(KEPT)[NAMES], means)
    assert_allclose(fit.residuals(), KEPT[NAMES] - means, atol=1e-12)
    assert_allclose(fit.residuals("pearson"), (KEPT[NAMES] - means) / fit.residual_sd, atol=1e-8)
    assert_allclose(fit.r2, KEPT[NAMES].corrwith(means) ** 2)
    assert "metabolite            28" in str(fit.summary())
    assert_allclose(pickle.loads(pickle.dumps(fit)).fitted, means)


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_search_does_not_depend_on_the_units_of_a_response(fit, factor):
    scaled = jr.NLS(compute_kinetics, y=NAMES).fit(TABLE.assign(parent=TABLE.parent * factor))
    assert_allclose(scaled.params, fit.params * [factor, 1, 1, 1], rtol=1e-6)


def test_known_sd_matches_curve_fit_on_stacked_responses():
    deviations = DEVIATIONS * (1 + KEPT.t.to_numpy()[:, None] / 5)
    table = KEPT.assign(first=deviations[:, 0], second=deviations[:, 1])
    fit = jr.NLS(compute_kinetics, y=NAMES, known_sd=["first", "second"], start=TRUTH).fit(table)
    mask = KEPT[NAMES].notna().to_numpy()
    params, cov = optimize.curve_fit(
        lambda t, *params: compute_means(t, params)[mask],
        *(KEPT.t, KEPT[NAMES].to_numpy()[mask], fit.params * 1.1, deviations[mask], True),
        xtol=1e-13,
        ftol=1e-13,
    )
    assert_allclose([fit.params, fit.stderr], [params, cov.diagonal() ** 0.5], rtol=1e-5)


def test_coupled_function_gets_each_row_once():
    def accumulate(t, a, b):
        return a * jnp.cumsum(t), b * jnp.cumsum(t**2)

    fit = jr.NLS(accumulate, y=NAMES).fit(TABLE)
    for name, power in zip(NAMES, (1, 2), strict=True):
        x, y = (KEPT.t**power).cumsum(), KEPT[name].dropna()
        assert_allclose(fit.fitted[name], x * (x[y.index] @ y) / (x[y.index] @ x[y.index]))


def test_coupled_function_predicts_at_unsorted_times():
    def integrate(t, a, b):
        elapsed = jnp.cumsum(jnp.abs(jnp.diff(t, prepend=0)))  # equals t only if it is sorted
        return a * elapsed, b * elapsed

    fit = jr.NLS(integrate, y=NAMES).fit(TABLE)
    assert_allclose(fit.predict(t=[3.0, 1.0, 2.0]), np.outer([3, 1, 2], fit.params))


def test_interpolated_response_has_no_standard_errors():
    sparse = TABLE.assign(metabolite=TABLE.metabolite.iloc[[2, 12]])
    with pytest.warns(jr.FitWarning, match="SD of 'metabolite' cannot be estimated"):
        fit = MODEL.fit(sparse)
    assert fit.stderr.isna().all()


@pytest.mark.parametrize("scheme", ["pairs", "residual", "wild", "parametric"])
def test_replicate_matches_a_fit_of_its_data(fit, scheme):
    bootstrap = fit.bootstrap(4, scheme, seed=1)
    rows, y = bootstrap.resample(2)
    if scheme == "pairs":
        assert len(rows) == len(KEPT) > len(set(rows))
        assert_array_equal(y, KEPT[NAMES].iloc[rows])
    expected = MODEL.fit(t=KEPT.t.to_numpy()[rows], parent=y[:, 0], metabolite=y[:, 1])
    assert_allclose(bootstrap.params.loc[2], expected.params, rtol=1e-5)


@pytest.mark.parametrize("scheme", ["pairs", "residual", "wild", "bayesian"])
def test_bootstrap_keeps_the_responses_of_a_row_together(scheme):
    y = TABLE.t + np.random.default_rng(1).normal(size=30)
    fit = jr.NLS(lambda t, a, b: (a * t, b * t), y=NAMES).fit(t=TABLE.t, parent=y, metabolite=3 * y)
    params = fit.bootstrap(10, scheme, seed=1).params
    assert params["a"].std() > 0.005
    assert_allclose(params["b"], 3 * params["a"])


def test_jackknife_leaves_out_whole_rows(fit):
    expected = MODEL.fit(KEPT.iloc[1:]).params
    assert_allclose(fit.jackknife().params.iloc[0], expected, rtol=1e-5)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_batch_matches_single_fits(is_stacked):
    tables = [generate_table(np.random.default_rng(seed)) for seed in (1, 2)]
    if is_stacked:
        fits = MODEL.fit_many(t=tables[0].t, **{n: np.stack([t[n] for t in tables]) for n in NAMES})
    else:
        fits = MODEL.fit_many(
            pd.concat(tables, keys=[0, 1], names=["key"]).reset_index(0), by="key"
        )
    fit, residuals = MODEL.fit(tables[1]), fits.residuals("pearson")
    residuals = np.delete(residuals[1], 7, axis=0) if is_stacked else residuals.loc[1]
    assert_allclose(residuals, fit.residuals("pearson"), atol=1e-5)
    for member in ("params", "stderr", "residual_sd", "r2", "aic"):
        assert_allclose(getattr(fits, member).loc[1], getattr(fit, member), rtol=1e-5)
    for rows in ({}, {"t": [1.0, 2.0]}):
        actual, expected = (f.predict_interval(kind="prediction", **rows) for f in (fits, fit))
        assert_allclose(actual.loc[1], expected, rtol=1e-4, atol=1e-6)
    assert fits.dropped_rows == ([(0, 7), (1, 7)] if is_stacked else [7, 37])


def test_separate_parameters_match_a_formula():
    table = pd.concat([generate_table(np.random.default_rng(s)).assign(g=f"s{s}") for s in (1, 2)])
    fit = jr.NLS(compute_kinetics, y=NAMES, separate={"k": "g"}).fit(table)
    expected = jr.NLS(compute_kinetics, y=NAMES, formulas={"k": "0 + g"}).fit(table)
    for member in ("params", "stderr", "residual_sd", "loglik"):
        assert_allclose(getattr(fit, member), getattr(expected, member), rtol=1e-6)


def test_traced_study_matches_a_fit_of_its_replicate():
    def generate(key):
        t, (noise, uniforms) = np.linspace(0.1, 10, 20), jax.random.normal(key, (2, 20, 2))
        y = jnp.where(uniforms > 1, jnp.nan, compute_means(t, TRUTH.values()) + DEVIATIONS * noise)
        return {"t": t, "parent": y[:, 0], "metabolite": y[:, 1]}

    result = jr.Study(generate, MODEL).run(3, seed=1)
    recorded, fit = result.replicates().query("rep == 2"), MODEL.fit(result.data(2))
    assert_allclose(recorded[["estimate", "stderr"]].T, [fit.params, fit.stderr], rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda t, a: a * t, {}, "'parent', 'metabolite', but the mean function returns one array"),
        (lambda t, a: (a * t,) * 3, {}, "'parent', 'metabolite', but .* tuple of length 3"),
        (lambda t, a: (a * t, a * t[:3]), {}, r"shape \(3,\) for the response 'metabolite'"),
        (lambda t, a: (a * t, 1j * t), {}, "'metabolite' is real, but .* complex"),
        (compute_kinetics, {"y": "parent"}, "list their columns"),
        (compute_kinetics, {"y": ["parent", "parent"]}, "twice"),
        (compute_kinetics, {"y": ["parent", "other"]}, "no column 'other'"),
        (compute_kinetics, {"known_sd": ["t"]}, "one column for each"),
        (compute_kinetics, {"loss": "huber"}, "loss is unsupported"),
        (compute_kinetics, {"variance": "power"}, "unsupported with several responses"),
        (compute_kinetics, {"cov": "HAC"}, "needs one series"),
    ],
)
def test_invalid_responses_raise(function, options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(function, **{"y": NAMES} | options).fit(TABLE)
