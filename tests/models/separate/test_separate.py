import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import jaxreg as jr

PUROMYCIN = pd.DataFrame(  # R's
    {
        "conc": np.tile(np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2), 2)[:23],
        "y": np.array(
            "76 47 97 107 123 139 159 152 191 201 207 200 67 51 84 86 98 115 131 124 144 158 "
            "160".split(),
            float,
        ),
        "state": ["treated"] * 12 + ["untreated"] * 11,
    }
)
HALF_SATURATIONS = np.array([0.05, 0.1, 0.2, 0.4, 0.8])
CONC, GROUP = np.tile(np.geomspace(0.02, 5, 100), 5), np.repeat(np.arange(5), 100)
MEAN = 100 * CONC / (HALF_SATURATIONS[GROUP] + CONC)
TRUTH = {"top": 100} | {f"half[{j}]": half for j, half in enumerate(HALF_SATURATIONS)}


def saturation(conc, top, half):
    return top * conc / (half + conc)


MODEL = jr.NLS(saturation, separate={"half": "g"}, start=[90, 0.2], bounds={"half": (0, None)})


def fit_dense_model(conc, group, y):
    def compute_mean(conc, top, *halves):
        return saturation(conc, top, np.array(halves)[group])

    start = [100, *HALF_SATURATIONS[: group.max() + 1]]
    return curve_fit(compute_mean, conc, y, start, xtol=1e-14, ftol=1e-14)


@pytest.fixture(scope="module")
def responses():
    return MEAN + 5 * np.random.default_rng(0).standard_normal((2000, 500))


@pytest.fixture(scope="module")
def puromycin_fit():
    return jr.NLS(saturation, separate={"top": "state"}, start=[100, 1]).fit(PUROMYCIN)


def test_estimates_match_r_nls(puromycin_fit):
    # nls(rate ~ Vm[state] * conc / (K + conc), Puromycin)
    assert list(puromycin_fit.params.index) == ["top[treated]", "top[untreated]", "half"]
    assert_allclose(puromycin_fit.params, [208.630070, 166.604097, 0.05797183], 1e-6)
    assert_allclose(puromycin_fit.stderr, [5.803993, 5.807430, 0.005910176], 1e-6)
    assert puromycin_fit.aic == pytest.approx(178.5912732)
    predicted = puromycin_fit.predict(conc=[1, 1], state=["untreated", None])
    assert_allclose(predicted, [166.604097 / 1.05797183, np.nan], 1e-6)
    with pytest.raises(jr.InputError, match="'other', which the fit has no parameters for"):
        puromycin_fit.predict(conc=[1], state=["other"])


def test_shared_against_separate_matches_anova(puromycin_fit):
    test = puromycin_fit.test_separate()
    assert_allclose([test.statistic, test.df, test.pvalue], [44.94332, 1, 1.5939e-6], 1e-4)
    table = jr.compare(jr.NLS(saturation, start=[100, 1]).fit(PUROMYCIN), puromycin_fit)
    assert table["statistic"].iloc[1] == pytest.approx(44.94332)


@pytest.mark.slow
def test_failed_groups_are_reported_and_do_not_affect_others(responses):
    conc, y = np.where(GROUP == 3, 0, CONC), responses[0] - MEAN * (GROUP >= 3) - 2 * (GROUP == 4)
    with pytest.warns(
        jr.FitWarning, match=r"unbounded.*: half\[4\]\..*unidentified.*: half\[3\]\."
    ):
        fit = MODEL.fit(conc=conc, g=GROUP, y=y)
    assert list(fit.groups["status"]) == [*["converged"] * 3, "unidentified", "unbounded"]
    params, cov = fit_dense_model(CONC[:300], GROUP[:300], y[:300])
    assert_allclose(fit.params.iloc[:4], params, 1e-6)
    residual_sd = np.std(fit.residuals()[:300]) * np.sqrt(300 / 296)
    assert_allclose(
        fit.stderr.iloc[:4] / fit.residual_sd, cov.diagonal() ** 0.5 / residual_sd, 1e-3
    )
    assert fit.stderr.iloc[4:].isna().all()


@pytest.mark.slow
def test_covariance_and_bootstrap_match_a_dense_fit(responses):
    fit, (_, cov) = (
        MODEL.fit(conc=CONC, g=GROUP, y=responses[0]),
        fit_dense_model(CONC, GROUP, responses[0]),
    )
    assert_allclose(fit.cov, cov, 1e-4)
    boot = fit.bootstrap(250, seed=1)
    assert_allclose(boot.stderr, fit.stderr, 0.25)
    rows, y = boot.resample(2)
    assert_allclose(
        boot.params.loc[2, list(TRUTH)], fit_dense_model(CONC[rows], GROUP[rows], y)[0], 1e-6
    )


@pytest.mark.slow
def test_batch_matches_a_dense_fit_with_nominal_coverage(responses):
    fits = MODEL.fit_many(conc=CONC, g=GROUP, y=responses)
    assert_allclose(fits.params.iloc[9], fit_dense_model(CONC, GROUP, responses[9])[0], 1e-6)
    covered = (abs(fits.params - pd.Series(TRUTH)) < 1.9648 * fits.stderr).mean()
    assert covered.between(0.93, 0.97).all()


@pytest.mark.optimized
@pytest.mark.slow
def test_study_has_nominal_coverage():
    def generate(key):
        return {"conc": CONC, "g": GROUP, "y": MEAN + 5 * jax.random.normal(key, (500,))}

    summary = jr.Study(generate, {"shared": MODEL}, truth=TRUTH).run(2000, seed=1).summary()
    assert len(summary) == 6
    assert summary["coverage"].between(0.93, 0.97).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"separate": "g"}, "must map parameters"),
        ({"separate": {"rate": "g"}}, "not a parameter"),
        ({"separate": {"top": "g", "half": "h"}}, "one column"),
        ({"separate": {"top": "g"}, "fixed": {"top": 1}}, "both separate and fixed"),
        ({"separate": {"top": "g"}, "tied": {"top": "half"}}, "both separate and tied"),
        ({"separate": {"top": "g"}, "formulas": {"top": "z"}}, "both separate and formulas"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(saturation, **options)


def test_likelihood_model_points_to_formulas():
    with pytest.raises(jr.InputError, match=r"MLE does not take separate.*formulas="):
        jr.MLE(lambda y, x, a: -((y - a * x) ** 2), separate={"a": "g"})


@pytest.mark.slow
def test_plot_has_a_curve_for_each_group():
    matplotlib.use("Agg")
    x, g = np.tile([1.0, 2, 4, 8], 9), np.arange(36) // 4
    y = 3 * x / (1 + g + x) + 0.01 * np.random.default_rng(0).normal(size=36)
    model = jr.NLS(lambda x, a, b: a * x / (b + x), start={"a": 2, "b": 1}, separate={"b": "g"})
    fit = model.fit(x=x, y=y, g=g)
    first_values = [line.get_ydata()[0] for line in fit.plot().lines]
    assert_allclose(first_values, fit.fitted[::4])


def test_joint_bootstrap_test_uses_the_robust_covariance_of_each_replicate():
    conc, group = CONC[:200:4], GROUP[:200:4]
    y = MEAN[:200:4] + 0.002 * MEAN[:200:4] ** 2 * np.random.default_rng(0).standard_normal(50)

    def compute_mean(conc, group, top, half):
        return saturation(conc, top, half[group])

    start, null = {"top": 100, "half": HALF_SATURATIONS[:2]}, {"half": HALF_SATURATIONS[:2]}
    models = (
        jr.NLS(saturation, separate={"half": "group"}, start=[100, 0.1], cov="HC1"),
        jr.NLS(compute_mean, x=["conc", "group"], start=start, cov="HC1"),
    )
    fits = (model.fit(conc=conc, group=group, y=y) for model in models)
    actual, expected = (fit.bootstrap_test(null, 199, seed=1) for fit in fits)
    assert_allclose([actual.statistic, actual.pvalue], [expected.statistic, expected.pvalue], 1e-5)


def test_groups_with_distant_midpoints_leave_the_plateau():
    def hill(dose, bottom, top, half, slope):
        return bottom + (top - bottom) * dose**slope / (half**slope + dose**slope)

    rng = np.random.default_rng(42)
    group, dose = np.repeat(np.arange(5), 10), np.tile(np.geomspace(0.01, 30, 10), 5)
    mean = 100 * dose / (np.exp(2.5 * rng.normal(size=5))[group] + dose)
    y = mean + 3 * rng.normal(size=50)
    model = jr.NLS(hill, separate={"half": "g", "slope": "g"}, bounds={"half": (0, None)})
    assert model.fit(dose=dose, g=group, y=y).deviance < np.sum((y - mean) ** 2)
