"""`predict_inverse` and `estimate_effective_dose`, against closed forms and brute force."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxreg as jr
from jaxreg import curves

DOSES = np.repeat(np.append(0, np.geomspace(1e-9, 1e-4, 11)), 2)
X = np.linspace(0.5, 10, 20)
PEAK = 5 * np.exp(-0.5 * (X - 5) ** 2)


def add_noise(means, sd, seed=0):
    return means + np.random.default_rng(seed).normal(0, sd, np.shape(means))


def compute_fieller_limits(x, y, target, variance_factor, level=0.95):
    """Return the roots of (target − mean(x))² = t²·variance(x) for a line."""
    slope, center, count = np.polyfit(x, y, 1)[0], x.mean(), len(x)
    variance = np.sum((y - np.polyval(np.polyfit(x, y, 1), x)) ** 2) / (count - 2)
    scale, excess = stats.t.ppf((1 + level) / 2, count - 2) ** 2 * variance, target - y.mean()
    quadratic = slope**2 - scale / np.sum((x - center) ** 2)
    constant = excess**2 - scale * (variance_factor + 1 / count)
    return center + np.sort(np.roots([quadratic, -2 * slope * excess, constant]))


@pytest.fixture(scope="module")
def falling_fit():
    return jr.NLS(curves.hill).fit(x=DOSES, y=add_noise(100 - 100 * DOSES / (DOSES + 2e-7), 4))


@pytest.fixture(scope="module")
def bioassay():
    dose, sex = np.repeat(np.geomspace(0.1, 100, 8), 20), np.tile(["f", "m"], 80)
    probabilities = 1 / (1 + (np.where(sex == "f", 3, 8) / dose) ** 1.2)
    died = np.random.default_rng(1).random(160) < probabilities
    return jr.GLM("died ~ log(dose) + sex", "binomial").fit(dose=dose, sex=sex, died=1.0 * died)


@pytest.mark.parametrize("seed", range(6))
def test_line_gives_fieller_interval(seed):
    rng = np.random.default_rng(seed)
    unit, origin = 10.0 ** rng.integers(-6, 7), rng.choice([-30, -5, 0, 2000])
    x, y = unit * (origin + X), add_noise(rng.choice([-2, 3]) * X, 1, seed)
    fit, targets = jr.OLS("y ~ x").fit(x=x, y=y), np.array([y[3], 0, -500])
    for factor, options in [(1, {}), (0, {"kind": "confidence"}), (0.25, {"weights": 4})]:
        table = fit.predict_inverse(targets, 0.9, **options)
        expected = [compute_fieller_limits(x, y, target, factor, 0.9) for target in targets]
        assert_allclose(table[["lower", "upper"]], expected, rtol=1e-8, atol=1e-8 * unit)
    expected = (targets - fit.params["Intercept"]) / fit.params["x"]
    assert_allclose(table["estimate"], expected, rtol=1e-9, atol=1e-9 * unit)


def test_insignificant_slope_gives_unbounded_interval():
    table = jr.OLS("y ~ x").fit(x=X, y=add_noise(0.02 * X, 1)).predict_inverse([0, 9])
    assert np.isfinite(table["estimate"]).all()
    assert table[["lower", "upper"]].to_numpy().tolist() == [[-np.inf, np.inf]] * 2


@pytest.mark.parametrize("kind", ["prediction", "confidence"])
def test_falling_curve_matches_brute_force(falling_fit, kind):
    def find_crossing(column, target):
        def compute_excess(log_dose):
            table = falling_fit.predict_interval(x=[np.exp(log_dose)], kind=kind)
            return table[column].item() - target

        return np.exp(optimize.brentq(compute_excess, -22, -9, xtol=1e-12))

    expected = [
        [find_crossing(column, y) for column in ("fit", "lower", "upper")] for y in (20, 70)
    ]
    table = falling_fit.predict_inverse([20, 70], kind=kind)
    assert list(table) == ["estimate", "lower", "upper"]
    assert_allclose(table, expected, rtol=1e-9)


def test_response_beyond_asymptote_has_one_sided_interval(falling_fit):
    with pytest.warns(jr.FitWarning, match="does not reach y = -2, 103, 150 at any x"):
        table = falling_fit.predict_inverse([103, -2, 150, np.nan, 95])
    assert table["estimate"].isna().tolist() == [True] * 4 + [False]
    assert table["lower"].iloc[[0, 4]].tolist() == [0, 0]
    assert table["upper"].iloc[1] == np.inf
    assert table.iloc[2:4].isna().all(axis=None)
    band = falling_fit.predict_interval(x=[table.iloc[0, 2], table.iloc[1, 1]], kind="prediction")
    assert_allclose([band["upper"].iloc[0], band["lower"].iloc[1]], [103, -2])


def test_solution_beyond_pole_is_excluded():
    fit = jr.NLS(curves.michaelis_menten).fit(x=X, y=add_noise(5 * X / (2 + X), 0.1))
    with pytest.warns(jr.FitWarning, match="does not reach y = 7"):
        table = fit.predict_inverse([7, 4.5])
    vmax, km = fit.params
    assert_allclose(table["estimate"], [np.nan, 4.5 * km / (vmax - 4.5)])


def test_formula_with_transformed_predictor():
    y = add_noise(np.log(X), 0.1)
    expected = np.exp([compute_fieller_limits(np.log(X), y, value, 1) for value in (-30, 1, 50)])
    table = jr.OLS("y ~ log(x)").fit(x=X, y=y).predict_inverse([-30, 1, 50])
    assert_allclose(table[["lower", "upper"]], expected, rtol=1e-8)
    fit = jr.OLS("y ~ sqrt(x - 5)").fit(x=X + 6, y=add_noise(np.sqrt(X + 1), 0.1))
    assert fit.predict_inverse(0.1)["lower"].item() == pytest.approx(5)


def test_peak_needs_branch():
    fit = jr.NLS(curves.gaussian_peak).fit(x=X, y=add_noise(PEAK, 0.1))
    with pytest.raises(jr.InputError, match=r"not monotone.*bounds="):
        fit.predict_inverse(2)
    with pytest.raises(jr.InputError, match=r"no span.*bounds="):
        fit.estimate_effective_dose()
    height, centre, width = fit.params
    sides = [fit.predict_inverse(2, bounds=ends).iloc[0, 0] for ends in [(None, 5), (5, None)]]
    assert_allclose(sides, centre + np.array([-1, 1]) * width * np.sqrt(2 * np.log(height / 2)))


@pytest.mark.parametrize(
    "model", [jr.GAM("y ~ s(x)"), jr.Loess("y ~ x"), jr.Mixed("y ~ x + (1|g)")]
)
def test_limits_lie_on_model_band(model):
    x, groups = np.linspace(1, 10, 80), np.tile(list("abcd"), 20)
    fit = model.fit({"x": x, "y": add_noise(np.sqrt(x) + 0.2 * (groups == "a"), 0.1), "g": groups})
    band = fit.predict_interval(x=fit.predict_inverse(2.3).iloc[0].to_numpy(), kind="prediction")
    assert_allclose(band.to_numpy()[[0, 1, 2], [0, 2, 1]], 2.3)


def test_factor_gives_rows_unless_set(bioassay):
    table = bioassay.predict_inverse([0.5, 0.9], kind="confidence")
    assert table.index.tolist() == [("f", 0.5), ("f", 0.9), ("m", 0.5), ("m", 0.9)]
    paired = bioassay.predict_inverse([0.9, 0.5], kind="confidence", sex=["f", "m"])
    assert_allclose(paired, table.iloc[1:3])
    band = bioassay.predict_interval(dose=table.loc["m", 0.9].to_numpy(), sex=["m"] * 3)
    assert_allclose(band.to_numpy()[[0, 1, 2], [0, 2, 1]], 0.9)


def test_weights_come_from_column_or_argument():
    weights = np.linspace(1, 3, 20)
    fit = jr.OLS("y ~ x", weights="w").fit(x=X, y=add_noise(X, 0.3), w=weights)
    responses = pd.Series([4.0, 4.0], ["single", "averaged"])
    table = fit.predict_inverse(responses, w=[1, 9])
    assert_allclose(table, fit.predict_inverse(responses, weights=[1, 9]))
    band = fit.predict_interval(x=table["lower"], w=[1, 9], kind="prediction")
    assert_allclose(band["upper"], 4)
    assert table.index.equals(responses.index)
    with pytest.warns(jr.FitWarning, match="lack the model's weights"):
        fit.predict_inverse(4)


def test_hill_effective_doses_match_closed_form(falling_fit):
    table = falling_fit.estimate_effective_dose([0.5, 0.9, 0.01], 0.9)
    expected = [falling_fit.params["ec50"], *falling_fit.confint(0.9).loc["ec50"]]
    assert_allclose(table.loc[0.5], expected, rtol=1e-8)
    logits = special.logit(table.index.to_numpy())
    logs = falling_fit.delta(lambda ec50, slope: jnp.log(ec50) + logits / slope, 0.9)
    assert_allclose(table, np.exp(logs[["estimate", "lower", "upper"]]), rtol=1e-7)


@pytest.mark.parametrize(
    ("function", "truth", "name"),
    [
        (curves.logistic4, (6, 1, 5, 2), "mid"),
        (curves.michaelis_menten, (5, 2), "km"),
        (lambda x, top, k, h: top * x**h / (k**h + x**h), (5, 3, 2.5), "k"),
    ],
)
def test_median_effective_dose_is_midpoint_parameter(function, truth, name):
    transforms = {"k": "log"} if name == "k" else None
    y = add_noise(np.asarray(function(X, *truth)), 0.1)
    fit = jr.NLS(function, start=truth, transforms=transforms).fit(x=X, y=y)
    expected = [fit.params[name], *fit.confint().loc[name]]
    assert_allclose(fit.estimate_effective_dose().iloc[0], expected, rtol=1e-7)


def test_lethal_dose_matches_delta_method(bioassay):
    logs = bioassay.delta(lambda p: (np.log(9) - p["Intercept"] - p["sex[T.m]"]) / p["log(dose)"])
    expected = np.exp(logs[["estimate", "lower", "upper"]])
    assert_allclose(bioassay.estimate_effective_dose(0.9, sex="m"), expected, rtol=1e-7)


def test_unbounded_fit_has_no_effective_dose():
    with pytest.warns(jr.FitWarning, match="unbounded"):
        fit = jr.NLS(curves.michaelis_menten).fit(x=X, y=add_noise(X + 0.05 * X**2, 0.1))
    with pytest.warns(jr.FitWarning, match="do not determine"):
        assert fit.estimate_effective_dose().isna().all(axis=None)


def test_bounds_define_span():
    fit = jr.OLS("y ~ x + I(x^2)").fit(x=X, y=add_noise(X + X**2, 1))
    dose = fit.estimate_effective_dose(0.25, bounds=(1, 9))["estimate"].item()
    first, middle, last = fit.predict(x=[1, dose, 9])
    assert (middle - first) / (last - first) == pytest.approx(0.25)


def test_separate_groups_have_their_own_doses():
    x, groups = np.tile(DOSES, 2), np.repeat([3, 7], 24)
    y = add_noise(100 * x / (x + 1e-8 * groups**2), 3)
    fit = jr.NLS(curves.hill, separate={"ec50": "g"}).fit(x=x, y=y, g=groups)
    table = fit.estimate_effective_dose().xs(0.5, level="fraction")
    assert table.index.tolist() == [3, 7]
    assert_allclose(table[["lower", "upper"]], fit.confint(params="ec50"), rtol=1e-7)


def test_mean_that_needs_sorted_times():
    def decay_from_first(x, top, rate):
        return top * jnp.exp(-rate * jnp.cumsum(jnp.abs(jnp.diff(x, prepend=x[0]))))

    y, start = add_noise(5 * np.exp(-0.4 * X), 0.1), {"top": 4, "rate": 0.3}
    expected = jr.NLS(curves.exponential).fit(x=X, y=y).predict_inverse([1, 3, 0.15])
    table = jr.NLS(decay_from_first, start=start).fit(x=X, y=y).predict_inverse([1, 3, 0.15])
    assert_allclose(table, expected, rtol=1e-5)
    fit = jr.NLS(lambda x, a: a * jnp.cumsum(x), start={"a": 1}).fit(x=X, y=y)
    with pytest.raises(jr.InputError, match="no function of x alone"):
        fit.predict_inverse(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict_inverse(1), "exactly one numeric predictor.*'x', 'z'"),
        (lambda fit: fit.predict_inverse(1, x=1, z=1), "Leave one out"),
        (lambda fit: fit.predict_inverse("a", z=1), "y must be a finite number"),
        (lambda fit: fit.predict_inverse([], z=1), "y must be a finite number"),
        (lambda fit: fit.predict_inverse([1, 2], z=[1, 2, 3]), "z must have one value"),
        (lambda fit: fit.predict_inverse(1, z=np.nan), "cannot be missing"),
        (lambda fit: fit.predict_inverse(1, z=1, other=2), "other"),
        (lambda fit: fit.predict_inverse(1, z=1, bounds=(2, 1)), "bounds must be"),
        (lambda fit: fit.predict_inverse(1, z=1, kind="mean"), "kind"),
        (lambda fit: fit.predict_inverse(1, 95, z=1), "level"),
        (lambda fit: fit.predict_inverse(1, kind="confidence", weights=2, z=1), "weights requires"),
        (lambda fit: fit.estimate_effective_dose(50, z=1), "between 0 and 1"),
        (lambda fit: fit.estimate_effective_dose(0.5, z=1), "lacks an asymptote"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    fit = jr.OLS("y ~ x + z").fit(x=X, z=np.sin(X), y=add_noise(X, 0.3))
    with pytest.raises(jr.InputError, match=message):
        call(fit)


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"variance": "proportional"}])
def test_batch_matches_single_fits(options):
    keys, x = np.repeat(["a", "b", "c"], 20), np.outer([1, 1e-6, 50], np.geomspace(0.01, 100, 20))
    y = add_noise(20 + 80 * x / (x + x[:, 9:10]), 2)
    y[1, 3] = np.nan
    fits = jr.NLS(curves.hill, **options).fit_many(
        {"x": x.ravel(), "y": y.ravel(), "k": keys}, by="k"
    )
    doses, inverses = fits.estimate_effective_dose([0.5, 0.9]), fits.predict_inverse([40, 40, 96])
    assert doses.index.names == ["k", "fraction"]
    for key in fits:
        assert_allclose(doses.loc[key], fits[key].estimate_effective_dose([0.5, 0.9]), rtol=1e-5)
        assert_allclose(inverses.loc[key], fits[key].predict_inverse([40, 40, 96]), rtol=1e-5)


def test_batch_names_data_set_without_solution():
    y = add_noise(np.array([[5], [2], [np.nan]]) * X / (2 + X), 0.05)
    with pytest.warns(jr.FitWarning):
        fits = jr.NLS(curves.michaelis_menten).fit_many(x=X, y=y)
    with pytest.warns(jr.FitWarning, match=r"NaN in 1 of 3 data sets.*does not reach y = 3.*set 1"):
        table = fits.predict_inverse(3)
    assert table["estimate"].isna().tolist() == [False, True, True]


def test_batch_gives_rows_for_factor_levels():
    groups = np.tile(["u", "v"], 10)
    y = add_noise(np.outer([1, -2], X) + (groups == "v"), 0.2)
    fits = jr.OLS("y ~ poly(x, 2) + g").fit_many(x=X + 0 * y, g=groups, y=y + np.array([[0], [15]]))
    table = fits.predict_inverse([4, 6], weights=[1, 3])
    for key in fits:
        expected = fits[key].predict_inverse([4, 6], weights=[1, 3])
        assert table.loc[key].index.equals(expected.index)
        assert_allclose(table.loc[key], expected, rtol=1e-8)


def test_a_jump_at_zero_has_no_effective_dose():
    def jump(x, low, high):
        return np.where(x > 0, high, low)

    dose = np.repeat([0, 1, 10, 100], 3)
    fit = jr.NLS(jump).fit(x=dose, y=add_noise(5.0 * (dose > 0), 0.1, 0))
    with pytest.warns(jr.FitWarning, match="do not determine"):
        assert fit.estimate_effective_dose(0.5, bounds=(0, 100)).isna().all(axis=None)
