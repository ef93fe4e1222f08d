"""Wrapped models and functions as methods, untraced generators, and performance measures."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import jaxreg as jr
from jaxreg.study import records

matplotlib.use("Agg")
LINE = jr.OLS("y ~ x")


def generate_line(key, n, slope=0.0, sd=1.0):
    x = jnp.linspace(-1, 1, n)
    return {"x": x, "y": 1 + slope * x + sd * jax.random.normal(key, (n,))}


def get_slopes(result, method, column="estimate"):
    return result.replicates(method).query("param == 'x'")[column].to_numpy()


def estimate_from_endpoints(x, y):
    return {"x": ((y[-1] - y[0]) / (x[-1] - x[0]), 0.5**0.5)}


def fit_with_statsmodels(data):
    if data["y"][0] > 2:
        raise np.linalg.LinAlgError
    return sm.OLS(data["y"], data[["x"]].assign(Intercept=1.0)).fit()


@pytest.fixture(scope="module")
def result():
    methods = {"ols": LINE, "outer": estimate_from_endpoints, "lr": jr.LikelihoodRatio(LINE)}
    grid = pd.DataFrame({"n": [8, 8], "slope": [0.0, 1.5]})
    return jr.Study(generate_line, methods, grid, lambda slope: {"x": slope}, level=0.9).run(
        4000, seed=1
    )


def test_the_likelihood_ratio_of_least_squares_is_the_t_test(result):
    summary = result.summary().query("param == 'x'").set_index("method")
    for measure in ("coverage", "rejection"):
        assert summary.loc["lr", measure].tolist() == summary.loc["ols", measure].tolist()
    statistics = get_slopes(result, "ols") / get_slopes(result, "ols", "stderr")
    np.testing.assert_allclose(
        get_slopes(result, "lr", "pvalue"), 2 * stats.t.sf(abs(statistics), 6), rtol=1e-6
    )
    np.testing.assert_allclose(summary["coverage"], 0.9, atol=3.5 * 0.0048)


def test_measures_and_contrasts_follow_their_formulas(result, monkeypatch):
    monkeypatch.setattr(records, "_MAX_BLOCK_VALUES", 700)  # so that many blocks are merged
    a, b = (get_slopes(result, method)[4000:] for method in ("ols", "outer"))
    errors, n = get_slopes(result, "ols", "stderr")[4000:], 4000
    row = result.summary().query("param == 'x' and slope > 0 and method == 'ols'").iloc[0]
    model_se, spread = np.mean(errors**2) ** 0.5, a.std(ddof=1)
    relative = np.var(errors**2, ddof=1) / (4 * n * model_se**4) + 1 / (2 * (n - 1))
    expected = {
        "empirical_se": spread,
        "mse": np.mean((a - 1.5) ** 2),
        "mse_mcse": stats.sem((a - 1.5) ** 2),
        "model_se_error": 100 * (model_se / spread - 1),
        "model_se_error_mcse": 100 * model_se / spread * relative**0.5,
        "bias_eliminated_coverage": np.mean(abs(a - a.mean()) <= stats.t.ppf(0.95, 6) * errors),
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected)
    row = result.contrast().query("slope > 0 and method == 'outer'").iloc[0]
    ratio = a.var() / b.var()
    expected = {
        "bias": np.mean(b - a),
        "bias_mcse": stats.sem(b - a),
        "precision_gain": 100 * (ratio - 1),
        "precision_gain_mcse": 200 * ratio * ((1 - np.corrcoef(a, b)[0, 1] ** 2) / (n - 1)) ** 0.5,
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected)


def test_a_replicate_is_replayed_as_a_fit(result):
    assert result.fit(17, "lr", slope=1.5).params["x"] == pytest.approx(
        get_slopes(result, "ols")[4017]
    )
    y = result.data(17, slope=0.0)["y"]
    assert get_slopes(result, "outer")[17] == pytest.approx((y[-1] - y[0]) / 2)


def test_plots_show_the_numbers(result):
    line = result.plot.power().containers[0][0]
    powers = result.summary().query("param == 'x' and method == 'ols'")["rejection_all"]
    np.testing.assert_array_equal(line.get_ydata(), powers)
    covering, missing = result.plot.zip(slope=1.5).collections[:2]
    assert len(missing.get_segments()) == pytest.approx(100, abs=17)
    assert all(low <= 1.5 <= high for (low, _), (high, _) in covering.get_segments())
    ax = result.plot.distribution(studentized=True, slope=1.5)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), stats.t.pdf(ax.lines[0].get_xdata(), 6))
    matplotlib.pyplot.close("all")


def test_statsmodels_is_a_method_whose_exceptions_are_counted():
    study = jr.Study(
        generate_line, {"jaxreg": LINE, "statsmodels": fit_with_statsmodels}, {"n": [8]}, {"x": 0}
    )
    with pytest.warns(jr.FitWarning, match="error"):
        result = study.run(100, seed=1)
    raised = np.array([result.data(rep)["y"][0] > 2 for rep in range(100)])
    for column in ("estimate", "stderr"):
        expected = np.where(raised, np.nan, get_slopes(result, "jaxreg", column))
        np.testing.assert_allclose(get_slopes(result, "statsmodels", column), expected)
    assert result.failures().query("param == 'x'")[["status", "failed"]].to_numpy().tolist() == [
        ["error", raised.sum()]
    ]
    row = result.summary().query("param == 'x' and method == 'statsmodels'").iloc[0]
    assert row["coverage_all"] == pytest.approx(row["coverage"] * (1 - raised.mean()))
    assert result.contrast().set_index("param").loc["x", "coverage"] == 0


def generate_with_numpy(rng):
    n = rng.integers(20, 30)
    return pd.DataFrame({"x": rng.choice(["a", "b"], n), "y": rng.normal(size=n)})


def generate_with_global_state(key):
    return {"x": jax.random.normal(key, (8,)), "y": np.random.normal(size=8)}


def generate_with_labels(key):
    codes, noise = jax.random.split(key)
    x = jr.Factor(jax.random.permutation(codes, jnp.arange(8) % 2), ["placebo", "drug"])
    return {"x": x, "y": jax.random.normal(noise, (8,))}


@pytest.mark.parametrize(
    "generate", [generate_with_numpy, generate_with_global_state, generate_with_labels]
)
def test_other_generators_repeat_and_match_single_fits(generate):
    state = np.random.get_state()[1].copy()
    result = jr.Study(generate, LINE).run(40, seed=1)
    replicates = result.replicates().set_index(["rep", "param"])["estimate"]
    for rep in (0, 39):
        assert replicates[rep].to_dict() == pytest.approx(result.fit(rep).params.to_dict())
    assert len({tuple(result.data(rep)["y"]) for rep in range(5)}) == 5
    np.testing.assert_array_equal(np.random.get_state()[1], state)


@pytest.mark.optimized
@pytest.mark.slow
def test_a_nested_bootstrap_t_is_exact_under_normal_errors():
    method = jr.Bootstrapped(LINE, 39, "parametric", "studentized")
    result = jr.Study(generate_line, method, {"n": [8]}, {"x": 0}).run(4000, seed=1)
    rows = result.replicates().query("param == 'x'")
    assert ((rows["lower"] * rows["upper"] < 0) == (rows["pvalue_truth"] > 0.051)).all()
    assert result.summary()["coverage"][1] == pytest.approx(0.95, abs=3.5 * 0.0035)


def test_predictions_match_single_fits_or_are_rejected():
    def compute_log_density(y, x, a, b):
        return -((y - a - b * x) ** 2)

    def run_study(model):
        method = jr.Predictions(model, {"x": [0.0, 0.5]})
        return jr.Study(generate_line, method, {"n": [12]}).run(2, seed=1)

    for model in (LINE, jr.MLE(compute_log_density, start=[0, 0], mean=lambda x, a, b: a + b * x)):
        result = run_study(model)
        expected = LINE.fit(result.data(1)).predict(x=[0.0, 0.5])
        np.testing.assert_allclose(result.replicates().query("rep == 1")["estimate"], expected)
    for model in (jr.Loess("y ~ x"), jr.MLE(compute_log_density, start=[0, 0])):
        with pytest.raises(jr.InputError, match="one mean per row"):
            run_study(model)


def test_the_studentized_slope_follows_t():
    x, truth = np.linspace(0, 3, 6) ** 2, {"Intercept": 1, "x": -2}
    actual = jr.sampling_distribution(LINE, {"x": x}, truth, 20_000, seed=1, sd=3)
    assert stats.kstest(actual.statistics["x"], stats.t(4).cdf).pvalue > 0.001
    assert stats.kstest(actual.statistics["x"], stats.t(6).cdf).pvalue < 0.001
    assert actual.approximate_se["x"] == pytest.approx(3 / (6 * x.var()) ** 0.5)
    assert actual.summary().loc["x", "critical"] == pytest.approx(stats.t.ppf(0.975, 4))
    with pytest.raises(jr.InputError, match="sd or dispersion"):
        jr.sampling_distribution(LINE, {"x": x}, truth)


def test_the_sample_size_of_a_z_test():
    def generate(key, n):
        return {"mean": 0.2 + jax.random.normal(key, (1,)) / jnp.sqrt(n), "n": jnp.full(1, n)}

    actual = jr.sample_size(generate, lambda mean, n: {"mu": (mean[0], n[0] ** -0.5)}, "mu", seed=1)
    exact = optimize.brentq(lambda n: stats.norm.cdf(0.2 * n**0.5 - 1.959964) - 0.8, 1, 1000)
    assert actual.lower <= np.ceil(exact) <= actual.upper < actual.lower + 12
    with pytest.raises(jr.InputError, match=r"no argument 'subjects'.* size=: 'n'"):
        jr.sample_size(generate, LINE, "x", size="subjects")


def test_tracing_does_not_change_the_result_of_a_function():
    methods = {
        "table": lambda data: {"a": data["y"].var() / len(data)},
        "labels": lambda x, y: {"a": jnp.sum(jnp.where(x == "drug", y, 0))},
    }
    result = jr.Study(generate_with_labels, methods).run(5, seed=1)
    table = pd.DataFrame(result.data(4))
    expected = [table["y"].var() / 8, table.query("x == 'drug'")["y"].sum()]
    np.testing.assert_allclose(result.replicates().query("rep == 4")["estimate"], expected)


def test_a_rare_numpy_draw_is_not_frozen_by_tracing():
    def generate(key):
        return {"y": jax.random.normal(key, (8,)) + 100 * (np.random.rand() < 0.1)}

    shifted = jr.Study(generate, lambda y: y[0] > 50).run(200, seed=1).replicates()["estimate"]
    assert 0.04 < shifted.mean() < 0.17
