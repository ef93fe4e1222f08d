import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxreg as jr
from jaxreg.models.local import neighbours, row_fits

INCOMES = [4000, 7000, 12000]
POINTS = {"education": [8, 11, 14.5], "income": INCOMES}
AT = [0.1, 0.3, 0.5, 0.7, 0.9]
LOESS, KERNEL = jr.Loess("y ~ x", 0.5, at=AT), jr.Kernel("y ~ x", 0.06, degree=0, at=AT)


@pytest.fixture(autouse=True)
def _disable_xla_optimizations():
    """Compilation takes far longer than fitting on these small data sets."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def prestige(reference):
    return pd.read_csv(reference / "r/prestige.csv").eval("w = 1 + (index + 1) % 3")


def generate_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=row_count)
    return x, np.sin(5 * x) + rng.normal(0, 0.3, row_count)


def compute_hat_matrix(model, x, targets):
    """Return the smoother's hat matrix from its definition, for one predictor."""
    rows = []
    for target in targets:
        if isinstance(model, jr.Kernel):
            u = (x - target) / model.bandwidth[0]
            roots = np.exp(-(u**2 - np.min(u**2)) / 4)
        else:
            u = (x - target) / np.sort(np.abs(x - target))[int(model.span * len(x) + 1e-5) - 1]
            roots = np.clip(1 - np.abs(u) ** 3, 0, None) ** 1.5
        rows.append(
            np.linalg.pinv(np.vander(u, model.degree + 1, True) * roots[:, None])[0] * roots
        )
    return np.array(rows)


@pytest.mark.parametrize("name", ["quadratic", "linear", "robust"])
def test_loess_matches_the_reference(name, reference, r_entries):
    entry = r_entries[f"open_loess_{name}"]
    options, expected = entry["options"], entry["expect"]
    model = jr.Loess(entry["formula"], options["span"], options["degree"], name == "robust")
    fit = model.fit(pd.read_csv(reference / "r" / entry["data"]))
    assert_allclose(fit.fitted, expected["fitted"], atol=1e-7)
    if name != "robust":
        assert_allclose(
            [fit.trace_hat, fit.residual_sd], [expected["trace_hat"], expected["s"]], 1e-8
        )
    else:  # R 4.2: s of loess(dist ~ speed, cars, family="symmetric", statistics="exact", ...)
        assert_allclose(fit.residual_sd, 13.2323830468, 1e-8)


# R 4.2: m <- loess(..., surface="direct", statistics="exact"); p <- predict(m, at, se=TRUE).
# The figures are the first fit and se.fit, s, trace.hat, one.delta and p$df.
@pytest.mark.parametrize(
    ("terms", "span", "weights", "expected"),
    [
        ("education + income", 0.6, None, (29.023755046, 1.7243804045, 6.8177931977,
                                           16.710427323, 79.127447916, 80.765866680)),
        ("education + income", 2.5, None, (29.993583668, 1.1124886606, 6.8027419023,
                                           6.3056151405, 91.460829496, 91.826666874)),
        ("log(income)", 1.5, None, (36.586862247, 1.5062636929, 11.345705802,
                                    3.3700492516, 94.444912283, 94.647554775)),
        ("log(income)", 0.5, "w", (34.412716490, 2.7348458188, 16.436068626,
                                   8.3446607257, 90.033514747, 89.121582957)),
    ],
)  # fmt: skip
@pytest.mark.slow
def test_loess_statistics_match_r(terms, span, weights, expected, prestige, monkeypatch):
    monkeypatch.setattr(neighbours, "_PRESAMPLE_THRESHOLD", 64)  # selects the path for large data
    at = {
        name: [*values, values[0] + 1, values[0] + 2]
        for name, values in POINTS.items()
        if name in terms
    }
    fit = jr.Loess(f"prestige ~ {terms}", span, at=at, weights=weights).fit(prestige)
    actual = fit.params.iloc[0], fit.stderr.iloc[0], fit.residual_sd, fit.trace_hat, fit.df_resid
    assert_allclose(actual, expected[:5], 1e-8)
    if len(at) == 1:  # df_test compiles another program
        assert_allclose(fit.df_test, expected[5], 1e-8)


@pytest.mark.parametrize(
    ("terms", "df"), [("education + income", "df_resid"), ("log(income)", "df_test")]
)
def test_frequencies_are_repeated_rows(terms, df, prestige):
    counts, formula = prestige["w"] - 1, f"prestige ~ {terms}"
    counted = jr.Loess(formula, frequencies="f").fit(prestige, f=counts)
    repeated = jr.Loess(formula, at=counted.at).fit(prestige.loc[prestige.index.repeat(counts)])
    for name in ("params", "stderr", "trace_hat", df, "press", "r2", "nobs"):
        assert_allclose(getattr(counted, name), getattr(repeated, name), 1e-8)


def test_inference_follows_from_the_hat_matrix():
    from scipy import stats

    x, y = generate_data(100)
    fit, hat, new = LOESS.fit(x=x, y=y), compute_hat_matrix(LOESS, x, x), [-0.2, 0.45, 1.0]
    rows, at, errors = (
        compute_hat_matrix(LOESS, x, new),
        compute_hat_matrix(LOESS, x, AT),
        y - hat @ y,
    )
    assert_allclose(fit.residuals(), errors, atol=1e-9)
    assert_allclose(fit.leverage, hat.diagonal(), 1e-8)
    assert_allclose(fit.cov, fit.dispersion * at @ at.T, atol=1e-11)
    sandwich = at**2 @ (errors / (1 - hat.diagonal())) ** 2
    assert_allclose(fit.with_cov("HC3").stderr ** 2, sandwich, 1e-8)
    step = fit.delta(lambda p: p["x=0.3"] - p["x=0.1"])["stderr"]
    assert_allclose(step, fit.residual_sd * np.linalg.norm(at[1] - at[0]), 1e-8)
    table = fit.predict_interval(x=[*new, np.nan], kind="prediction")
    margin = stats.t.ppf(0.975, fit.df_test) * fit.residual_sd * np.sqrt(1 + (rows**2).sum(axis=1))
    assert_allclose(table["upper"], [*(rows @ y + margin), np.nan], 1e-8)
    assert "Local quadratics; span 0.5" in fit.summary()

    figure = Figure()
    grid, plotted = fit.plot(ax=figure.subplots()).lines[0].get_data()
    assert_allclose(plotted[::20], compute_hat_matrix(LOESS, x, grid[::20]) @ y, atol=1e-9)


@pytest.mark.parametrize("span", [0.1, 0.5, 0.75])
def test_tied_predictors_give_group_means(span):
    x, y = np.repeat([2001.0, 2002, 2003, 2004], 25), generate_data(100)[1]
    fit = jr.Loess("y ~ x", span, at=[2001, 2002, 2002.5, 2003, 2004]).fit(x=x, y=y)
    means = y.reshape(4, 25).mean(axis=1)
    assert_allclose(fit.fitted, means.repeat(25), atol=1e-10)
    assert_allclose(fit.params["x=2002.5"], means[1:3].mean(), atol=1e-10)
    assert_allclose(fit.residual_sd, np.sqrt(np.sum((y - means.repeat(25)) ** 2) / 96))


@pytest.mark.parametrize("model", [LOESS, KERNEL])
@pytest.mark.slow
def test_many_rows_are_smoothed_exactly(model):
    x, y = generate_data(3000)
    x[:10] = np.geomspace(2, 1000, 10)
    fit, rows = model.fit(x=x, y=y), [*range(30), x.argmin()]
    hat = compute_hat_matrix(model, x, x[rows])
    assert_allclose(fit.fitted[rows], hat @ y, atol=1e-8)
    assert_allclose(fit.leverage[rows], hat[np.arange(len(rows)), rows], 1e-7)
    squares = 23 * np.sum(compute_hat_matrix(model, x, np.sort(x)[11:-10:23]) ** 2) + np.sum(
        hat[:10] ** 2
    )
    assert_allclose(fit.df_resid - 3000 + 2 * fit.trace_hat, squares, 0.01)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_kernel_matches_statsmodels(prestige):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    y, x = prestige["prestige"], prestige["education"]
    fit, expected = jr.Kernel("prestige ~ education").fit(prestige), KernelReg(y, x, "c")
    assert_allclose(fit.bandwidth, expected.bw, 1e-4)
    assert_allclose(fit.fitted, expected.fit()[0], 1e-5)
    assert_allclose(fit.press / len(y), expected.cv_loo(expected.bw, expected.est["ll"]), 1e-8)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_statistics_of_large_data_come_from_a_sample(monkeypatch):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    monkeypatch.setattr(row_fits, "MAX_EXACT_ROWS", 1024)
    monkeypatch.setattr(row_fits, "SAMPLE_SIZE", 800)
    (a, y), b = generate_data(2100), generate_data(2100, 1)[0]
    fit = jr.Kernel("y ~ a + b", 0.1, 0).fit(a=a, b=b, y=y)
    hat = np.exp(-((a - a[:, None]) ** 2 + (b - b[:, None]) ** 2) / 0.02)
    hat /= hat.sum(axis=1, keepdims=True)
    assert_allclose(fit.fitted, hat @ y, atol=1e-10)
    assert_allclose(fit.params, KernelReg(y, [a, b], "cc", "lc", [0.1, 0.1]).fit(fit.at)[0], 1e-10)
    assert_allclose(fit.trace_hat, hat.trace(), 0.02)
    exact = np.linalg.norm(y - hat @ y) / np.linalg.norm(np.eye(2100) - hat)
    assert_allclose(fit.residual_sd, exact, 2 / np.sqrt(2 * 800))
    assert "estimated from" in fit.summary()


def test_fit_many_by_group():
    (x, y), groups = generate_data(132), np.repeat(list("abcd"), [40, 60, 30, 2])
    x[groups == "c"], model = 0.5, jr.Loess("y ~ x", 0.5, 1)
    with pytest.warns(jr.FitWarning, match="1 non_finite, 1 too_few_rows"):
        fits = model.fit_many(x=x, y=y, g=groups, by="g")
    fit = fits["b"]
    assert_allclose(fit.params, compute_hat_matrix(model, x[40:100], fit.at["x"]) @ y[40:100], 1e-8)
    assert_allclose([fits.params.loc["b"], fits.stderr.loc["b"]], [fit.params, fit.stderr], 1e-8)
    assert fits.params.loc[["c", "d"]].isna().all(axis=None)


def test_fit_many_on_a_shared_predictor():
    x, y = generate_data(64)[0], np.random.default_rng(1).normal(size=(5, 64))
    fits, hat, at = (
        KERNEL.fit_many(x=x, y=y),
        compute_hat_matrix(KERNEL, x, x),
        compute_hat_matrix(KERNEL, x, AT),
    )
    assert_allclose(fits.params, y @ at.T, atol=1e-12)
    sd = np.linalg.norm(y - y @ hat.T, axis=1) / np.linalg.norm(np.eye(64) - hat)
    assert_allclose(fits.stderr, np.outer(sd, np.linalg.norm(at, axis=1)), 1e-9)


def test_bootstrap_of_a_kernel():
    x, y = generate_data(3000)
    boot = KERNEL.fit(x=x, y=y).bootstrap(3, seed=1)
    refits = [
        compute_hat_matrix(KERNEL, x[rows], AT) @ y[rows]
        for rows, _ in map(boot.resample, range(3))
    ]
    assert_allclose(boot.params, refits, atol=1e-9)


def test_bootstrap_refits_each_resample():
    x, y = generate_data(100)
    boot, new = LOESS.fit(x=x, y=y).bootstrap(39, seed=1), [0.2, 0.3, 0.4, 0.6, 0.8]
    resamples = [boot.resample(rep)[0] for rep in range(39)]
    refits = np.array(
        [compute_hat_matrix(LOESS, x[rows], AT + new) @ y[rows] for rows in resamples]
    )
    assert_allclose(boot.params, refits[:, :5], atol=1e-9)
    limits = [refits[:, 5:].min(axis=0), refits[:, 5:].max(axis=0)]
    assert_allclose(boot.bands(x=new)[["lower", "upper"]].T, limits, atol=1e-9)


@pytest.mark.optimized
@pytest.mark.parametrize("model", [jr.Loess("y ~ x", 0.3, 1, at=AT), KERNEL])
def test_study_covers_the_expected_fit(model):
    x = generate_data(500)[0]
    expected = compute_hat_matrix(model, x, AT) @ np.sin(5 * x)

    def generate(key):
        return {"x": x, "y": jnp.sin(5 * x) + 0.5 * jax.random.normal(key, (500,))}

    truth = {f"x={point}": value for point, value in zip(AT, expected, strict=True)}
    table = jr.Study(generate, model, truth=truth).run(2000, seed=1).summary()
    assert 0.93 <= table["coverage"].mean() <= 0.97
    assert (table["bias"].abs() < 4 * table["bias_mcse"]).all()


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: jr.Loess("y ~ x", 0.03), "span is too small.*at least 0.05"),
        (lambda: jr.Loess("y ~ x + one"), "one is constant"),
        (lambda: jr.Kernel("y ~ one"), "one is constant"),
        (lambda: jr.Loess("y ~ x + g"), "factor"),
        (lambda: jr.Loess("y ~ x * one"), "every interaction"),
        (lambda: jr.Loess("y ~ 1"), "1 to 4 predictors"),
        (lambda: jr.Loess("y ~ x", 0), "span must be"),
        (lambda: jr.Loess("y ~ x", degree=3), "degree must be"),
        (lambda: jr.Loess("y ~ x", at={"z": [1]}), "exactly 'x'"),
        (lambda: jr.Loess("y ~ log(x)", at=[0, 1]), "not finite"),
        (lambda: jr.Loess("y ~ x", robust=True, cov="HC3"), "no HC3"),
        (lambda: jr.Kernel("y ~ x", -1), "bandwidth must be positive"),
        (lambda: jr.Kernel("y ~ x", [1, 2]), "one each"),
    ],
)
def test_invalid_input_raises(create_model, message):
    x, y = generate_data(100)
    with pytest.raises(jr.InputError, match=message):
        create_model().fit({"x": x, "y": y, "one": 1 + 0 * x, "g": ["a", "b"] * 50})


def test_unsupported_members_raise():
    x, y = generate_data(100)
    fit = LOESS.fit(x=x, y=y)
    for call in (
        lambda: fit.aic,
        fit.anova,
        fit.influence,
        fit.test,
        lambda: fit.test("x"),
        lambda: jr.compare(fit, fit),
        lambda: fit.confint(method="profile"),
    ):
        with pytest.raises(jr.InputError):
            call()


def test_resampled_fits_far_from_all_rows():
    """The kernel underflows, so the Gram–Schmidt fallback returns the nearest response."""
    x, y = generate_data(100)
    boot = jr.Kernel("y ~ x", 1e-3, degree=0, at=[0.5, 50]).fit(x=x, y=y).bootstrap(5, seed=1)
    nearest = [y[rows][x[rows].argmax()] for rows, _ in map(boot.resample, range(5))]
    assert_allclose(boot.params.iloc[:, 1], nearest)


def test_studentized_interval_of_a_function_matches_that_of_the_point():
    rng = np.random.default_rng(5)
    x = np.linspace(-1, 1, 40)
    fit = jr.Loess("y ~ x", at=[0, 0.5]).fit(x=x, y=np.sin(2 * x) + 0.3 * rng.normal(size=40))
    boot = fit.bootstrap(49, seed=1)
    interval = boot.apply(lambda p: p["x=0.5"]).confint(0.8, method="studentized")
    expected = boot.confint(0.8, method="studentized").loc[["x=0.5"]]
    np.testing.assert_allclose(interval, expected, 1e-6)
