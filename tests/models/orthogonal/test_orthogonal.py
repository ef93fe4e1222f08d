import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxreg as jr

PEARSON = {  # Pearson's (1901) points, with York's (1966) weights
    "x": np.array([0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4]),
    "y": np.array([5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5]),
    "sx": np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1]) ** -0.5,
    "sy": np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500]) ** -0.5,
}


def line(x, intercept, slope):
    return intercept + slope * x


def decay(x, height, rate):
    return height * jnp.exp(-rate * x)


LINE = jr.NLS(line, known_sd="sy", x_sd="sx")
DECAY = jr.NLS(decay, known_sd="sy", x_sd="sx", start=[4, 1])


def generate_decay(rng, row_count=40):
    x, sx = np.linspace(0, 3, row_count), np.resize([0.05, 0.1, 0, 0.15], row_count)
    y = 5 * np.exp(-1.2 * x) + 0.1 * rng.normal(size=row_count)
    return {"x": x + sx * rng.normal(size=row_count), "y": y, "sx": sx, "sy": 0.1 + 0 * x}


def fit_by_odrpack(function, x, y, sx, sy, start, **options):
    odrpack = pytest.importorskip("odrpack")
    weights = {"weight_x": np.where(sx > 0, sx, 1) ** -2.0, "weight_y": sy**-2.0, "fix_x": sx == 0}
    tolerances = {"sstol": 1e-15, "partol": 1e-15, "maxit": 500, "diff_scheme": "central"}
    return odrpack.odr_fit(
        function, x, y, np.array(start, float), **weights, **tolerances, **options
    )


def compute_line_residuals(params, data):
    """The closed form of a line's signed distances."""
    return (data["y"] - line(data["x"], *params)) / np.hypot(data["sy"], params[1] * data["sx"])


@pytest.fixture(scope="module")
def york_fit():
    return LINE.fit(PEARSON)


def test_line_matches_york(york_fit):
    # York, Evensen, Martínez and Delgado (2004)
    assert_allclose(york_fit.params, [5.4799102, -0.4805334], 1e-7)
    assert_allclose(york_fit.stderr, [0.29497, 0.057985], 1e-4)
    residuals = compute_line_residuals(york_fit.params.to_numpy(), PEARSON)
    assert_allclose(york_fit.residuals("pearson"), residuals, 1e-9)
    assert york_fit.deviance == pytest.approx(11.8663532)
    assert york_fit.overdispersion().pvalue == pytest.approx(stats.chi2.sf(11.8663532, 8))
    x, y = york_fit.true_values.to_numpy().T
    densities = stats.norm.logpdf(
        [PEARSON["x"], PEARSON["y"]], [x, y], [PEARSON["sx"], PEARSON["sy"]]
    )
    assert york_fit.loglik == pytest.approx(densities.sum())


def test_curve_with_exact_rows_matches_odrpack(each_tier):
    data = generate_decay(np.random.default_rng(0))
    expected = fit_by_odrpack(lambda x, b: b[0] * np.exp(-b[1] * x), *data.values(), [4, 1])
    fit = DECAY.fit(data)
    assert_allclose(fit.params, expected.beta, 1e-6)
    assert_allclose(fit.cov, expected.cov_beta, 1e-5)  # its sd_beta is scaled by res_var
    assert fit.deviance == pytest.approx(expected.sum_square)
    assert_allclose(fit.true_values["x"], expected.xplusd, atol=1e-6)


@pytest.mark.parametrize(("x_sd", "scales"), [(["s", "s"], [1, 1]), ({"v": "s"}, [0, 1])])
def test_two_predictors_match_odrpack(x_sd, scales):
    rng = np.random.default_rng(1)
    x, sx, sy = rng.uniform(1, 3, (2, 50)), np.full((2, 50), 0.05), np.full(50, 0.1)
    y, x = 2 * x[0] ** 1.5 / x[1] + sy * rng.normal(size=50), x + sx * rng.normal(size=(2, 50))
    model = jr.NLS(lambda u, v, a, b: a * u**b / v, x=["u", "v"], known_sd="sy", x_sd=x_sd)
    fits = model.fit_many(u=x[0], v=x[1], y=y[None], s=sx[0], sy=sy)
    arguments = (x, y, sx * np.array(scales)[:, None], sy, [1, 1])
    expected = fit_by_odrpack(lambda x, b: b[0] * x[0] ** b[1] / x[1], *arguments)
    assert_allclose(fits.params.iloc[0], expected.beta, 1e-6)
    assert_allclose(fits.stderr.iloc[0], expected.cov_beta.diagonal() ** 0.5, 1e-5)


def test_bound_matches_the_closed_form():
    with pytest.warns(jr.FitWarning, match="bound"):
        fit = jr.NLS(line, known_sd="sy", x_sd="sx", bounds={"slope": (-0.4, 0)}).fit(PEARSON)
    weights = 1 / (PEARSON["sy"] ** 2 + (0.4 * PEARSON["sx"]) ** 2)
    intercept = np.average(PEARSON["y"] + 0.4 * PEARSON["x"], weights=weights)
    assert_allclose(fit.params, [intercept, -0.4])


def test_separate_parameters_match_the_closed_form():
    data = {name: np.tile(values, 2) for name, values in PEARSON.items()}
    data |= {
        "g": np.arange(20) // 10,
        "y": np.append(PEARSON["y"], 0.3 * PEARSON["x"] ** 1.1 + 5.4),
    }
    fit = jr.NLS(line, known_sd="sy", x_sd="sx", separate={"slope": "g"}).fit(data)
    expected = optimize.least_squares(
        lambda p: compute_line_residuals([p[0], p[1:][data["g"]]], data),
        [5, 0, 0],
        "3-point",
        ftol=1e-15,
    )
    assert_allclose(fit.params, expected.x, 1e-6)
    assert_allclose(fit.cov, np.linalg.inv(expected.jac.T @ expected.jac), 1e-5)
    assert_allclose(fit.residuals("pearson"), expected.fun, atol=1e-5)
    pooled = optimize.least_squares(compute_line_residuals, [5, 0], args=(data,))
    assert fit.test_separate().statistic == pytest.approx(2 * (pooled.cost - expected.cost), 1e-5)


@pytest.mark.parametrize(
    ("function", "truth"),
    [
        (lambda x, a, b: a * jnp.tanh(40 * (x - b)), (2, 1)),
        (lambda x, a, b: a * jnp.sin(b * x), (2, 9)),
        (lambda x, a, b: a * jnp.abs(x - b), (6, 1)),
    ],
    ids=["steep", "curved", "kink"],
)
def test_each_row_is_projected_on_its_nearest_point(function, truth):
    rng, x, ones = np.random.default_rng(2), np.linspace(0, 2, 60), np.ones(60)
    y = np.asarray(function(x, *truth)) + 0.05 * rng.normal(size=60)
    x = x + 0.06 * rng.normal(size=60)
    fit = jr.NLS(function, known_sd="sy", x_sd="sx").fit(x=x, y=y, sx=0.06 * ones, sy=0.05 * ones)
    offsets = np.linspace(-5, 5, 20001)[:, None]
    with jax.enable_x64():
        means = np.asarray(function(x + 0.06 * offsets, *fit.params))
    expected = np.min(offsets**2 + ((y - means) / 0.05) ** 2, axis=0)
    assert_allclose(fit.residuals("pearson") ** 2, expected, atol=2e-2)
    assert (np.abs(np.abs(fit.params) - list(truth)) < 4 * fit.stderr).all()


def test_profile_matches_the_closed_form(york_fit):
    def compute_deviance(slope):
        residuals = lambda a: compute_line_residuals([a[0], slope], PEARSON)  # noqa: E731
        return 2 * optimize.least_squares(residuals, [5]).cost

    limits = york_fit.confint(method="profile").loc["slope"]
    increases = [compute_deviance(limit) - york_fit.deviance for limit in limits]
    assert_allclose(increases, stats.chi2.ppf(0.95, 1), 1e-3)


def test_prediction_interval_includes_the_error_of_x(york_fit):
    table = york_fit.predict_interval(kind="prediction", x=[2, None, 5], sy=[0.2] * 3, sx=[0, 1, 1])
    design = np.array([[1, 2], [1, np.nan], [1, 5]])
    variances = np.sum(design @ york_fit.cov.to_numpy() * design, axis=1) + 0.04
    variances[2] += york_fit.params["slope"] ** 2
    assert_allclose(table["upper"] - table["fit"], stats.norm.ppf(0.975) * variances**0.5)
    assert_allclose(
        york_fit.predict_interval(kind="prediction"),
        york_fit.predict_interval(PEARSON, "prediction"),
    )


@pytest.mark.parametrize("separate", [None, {"height": "g"}])
def test_batch_members_match_single_fits(separate):
    tables = [pd.DataFrame(generate_decay(np.random.default_rng(n), n)) for n in (40, 30)]
    tables = [table.assign(g=table.index % 2) for table in tables]
    model = jr.NLS(decay, known_sd="sy", x_sd="sx", start=[4, 1], separate=separate)
    fits = model.fit_many(
        pd.concat(tables, keys=[0, 1], names=["key"]).reset_index("key"), by="key"
    )
    fit = model.fit(tables[1])
    assert_allclose([fits.press[1], fits.loglik[1]], [fit.press, fit.loglik], 1e-5)
    actual, expected = (r.predict_interval(tables[0][:4], "prediction") for r in (fits, fit))
    assert_allclose(actual.loc[1], expected, 1e-5)
    actual, expected = (r.predict_interval(kind="prediction") for r in (fits, fit))
    assert_allclose(actual[-30:], expected, 1e-5)


def test_cross_validation_measures_distances(york_fit):
    table, expected = pd.DataFrame(PEARSON), 0
    for row in range(10):
        others = table.drop(row)
        params = optimize.least_squares(compute_line_residuals, [5, -0.5], args=(others,)).x
        expected += compute_line_residuals(params, table.loc[row]) ** 2
    assert york_fit.cross_validate(None).press == pytest.approx(expected, 1e-3)
    assert york_fit.press == pytest.approx(expected, 0.2)


@pytest.mark.parametrize("scheme", ["parametric", "residual", "wild", "pairs"])
def test_bootstrap_perturbs_both_coordinates(scheme):
    rng, x, ones = np.random.default_rng(3), np.linspace(0, 4, 64), np.ones(64)
    y, x = 2 * x + 0.1 * rng.normal(size=64), x + 0.3 * rng.normal(size=64)
    fit = LINE.fit(x=x, y=y, sx=0.3 * ones, sy=0.1 * ones, start={"intercept": 0, "slope": 2})
    boot = fit.bootstrap(200, scheme, seed=1)
    assert_allclose(boot.stderr, fit.stderr, 0.3)
    # With x held fixed, the slope's bias would be two standard errors.
    assert abs(boot.params["slope"].mean() - fit.params["slope"]) < 0.3 * fit.stderr["slope"]


def test_fits_with_other_errors_cannot_be_compared(york_fit):
    with pytest.raises(jr.InputError, match="x_sd differ"):
        jr.compare(jr.NLS(line, known_sd="sy").fit(PEARSON), york_fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"known_sd": None}, "requires known_sd"),
        ({"x_sd": 0.1}, "name of a column"),
        ({"x_sd": {"t": "sx"}}, "'t', which is not one of the predictors"),
        ({"x_sd": ["sx", "sx"]}, "an entry for each"),
        ({"x_sd": "negative"}, "'negative' is -.* cannot be negative"),
        ({"loss": "huber"}, "unsupported with loss"),
        ({"mean": lambda x, a: a * jnp.cumsum(x)}, "couples its rows"),
    ],
)
def test_invalid_options_raise(options, message):
    options = {"mean": line, "known_sd": "sy", "x_sd": "sx"} | options
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(**options).fit(PEARSON | {"negative": -PEARSON["sx"]})
