import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize

import jaxreg as jr

TOBIN = {  # R's survival::tobin
    "y": [0, 0.7, 0, 0, 0, 0, 0, 3.7, 0, 3, 10.4, 0, 0, 0, 1.5, 0, 0, 3.5, 6.1, 0],
    "age": np.array(
        "57.7 50.9 48.5 41.7 47.7 59.8 44.3 45.1 51.7 50 46.8 58 58.9 40 34.1 39.9 33.4 48.1 46.6 "
        "53.1".split(),
        float,
    ),
    "quant": np.array(
        "236 283 207 220 238 216 284 221 275 269 207 249 246 277 231 219 240 266 214 251".split(),
        float,
    ),
}
TRUTH = {"a": 0.5, "b": 1.0, "sd": 2.0}


def compute_tobit_density(y, age, quant, a, b, c, sd):
    mean = a + b * age + c * quant
    return jnp.where(y > 0, norm.logpdf(y, mean, sd), norm.logcdf(0, mean, sd))


def compute_normal_density(y, x, a, b, sd):
    return norm.logpdf(y, a + b * x, sd)


def draw_response(key, x, a, b, sd):
    return a + b * x + sd * jax.random.normal(key, x.shape)


LINEAR_MODEL = jr.MLE(
    compute_normal_density, start=TRUTH, mean=lambda x, a, b: a + b * x, sample=draw_response
)


@pytest.fixture(scope="module")
def tobit_fit():
    model = jr.MLE(compute_tobit_density, x=["age", "quant"], start=[0, 0, 0, 12], frequencies="f")
    return model.fit(TOBIN, f=np.full(20, 100))


@pytest.fixture(scope="module")
def linear_data():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(500)
    return x, 0.5 + x + 2 * rng.standard_normal((2000, 500))


def fit_least_squares(x, y):
    design = np.column_stack([np.ones(len(x)), x])
    beta, squares = np.linalg.lstsq(design, y)[:2]
    sd, inverse = np.sqrt(squares[0] / len(x)), np.linalg.inv(design.T @ design)
    return [*beta, sd], sd * np.sqrt([*inverse.diagonal(), 0.5 / len(x)])


def test_tobit_matches_survreg_and_keeps_its_scale_positive(tobit_fit):
    # survreg(Surv(durable, durable > 0, type = "left") ~ age + quant, tobin, dist = "gaussian"),
    # then sandwich() and vcovCL(cluster = rep(1:5, 4), type = "HC0"). R's scale is a logarithm.
    scales = np.array([1, 1, 1, 5.572539766])
    assert_allclose(tobit_fit.params, [15.144866332, -0.129059284, -0.045541663, scales[3]], 1e-7)
    stderr = 10 * tobit_fit.stderr / scales  # each row counts a hundred times
    assert_allclose(stderr, [16.0794532, 0.2185836, 0.05825412, 0.3103227], 1e-6)
    assert tobit_fit.aic == pytest.approx(200 * 28.9401332 + 8)
    assert np.isinf(tobit_fit.df_test)
    robust = 10 * tobit_fit.with_cov("HC0").stderr / scales
    assert_allclose(robust, [16.6118215, 0.15344709, 0.06422494, 0.239023], 1e-6)
    clustered = tobit_fit.with_cov("CR1", cluster=np.arange(20) % 5).stderr / scales
    assert_allclose(clustered, [12.0778054, 0.16093234, 0.05319456, 0.29585473], 1e-6)


def test_zero_inflated_poisson_matches_statsmodels():
    from statsmodels.discrete.count_model import ZeroInflatedPoisson

    def compute_log_density(y, x, odds, a, b):
        count = poisson.logpmf(y, jnp.exp(a + b * x))
        return jnp.where(y == 0, jnp.logaddexp(odds, count), count) - jax.nn.softplus(odds)

    rng = np.random.default_rng(1)
    x = rng.standard_normal(200)
    y = rng.poisson(np.exp(1 + 0.4 * x)) * (rng.random(200) > 0.3)
    fit = jr.MLE(compute_log_density, start=[0, 0, 0]).fit(x=x, y=y)
    reference_model = ZeroInflatedPoisson(y, np.column_stack([np.ones(200), x]))
    expected = reference_model.fit(method="bfgs", gtol=1e-9, maxiter=500, disp=0, skip_hessian=True)
    assert_allclose(fit.params, expected.params, 1e-6)
    assert fit.loglik == pytest.approx(expected.llf, rel=1e-10)


@pytest.mark.slow
def test_modelled_variance_matches_gnls():
    # gnls(rate ~ Vm * conc / (K + conc), Puromycin[1:12, ], weights = varPower(form = ~conc))
    def compute_log_density(y, conc, top, half, sd, power):
        return norm.logpdf(y, top * conc / (half + conc), sd * conc**power)

    conc = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    rate = [76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200]
    fit = jr.MLE(compute_log_density, start=[150, 0.2, 30, 0]).fit(conc=conc, y=rate)
    assert_allclose(fit.params.drop("sd"), [217.5798, 0.0730593, -0.359324], 1e-3)
    assert fit.loglik == pytest.approx(-42.172719, abs=1e-5)


@pytest.mark.slow
def test_prediction_and_parametric_bootstrap(linear_data):
    x, y = linear_data[0], linear_data[1][0]
    fit, (params, stderr) = LINEAR_MODEL.fit(x=x, y=y), fit_least_squares(x, y)
    assert_allclose(fit.residuals(), y - params[0] - params[1] * x, atol=1e-9)
    band = fit.predict_interval(x=[0.0]).iloc[0]
    assert_allclose(band, params[0] + np.array([0, -1, 1]) * 1.959964 * stderr[0], 1e-6)
    boot = fit.bootstrap(1000, "parametric", seed=1)
    assert_allclose(boot.stderr, stderr, 0.08)
    assert (abs(boot.bias) < 0.2 * stderr).all()


def test_initial_value_search_handles_a_large_response(linear_data):
    model = jr.MLE(compute_normal_density, mean=lambda x, a, b: a + b * x, sample=draw_response)
    x, y = linear_data[0], 1e6 * linear_data[1][0]
    assert_allclose(model.fit(x=x, y=y).params, fit_least_squares(x, y)[0], 1e-6)


def test_exact_fit_is_unbounded(linear_data):
    with pytest.warns(jr.FitWarning, match="no maximum.*: sd"):
        assert LINEAR_MODEL.fit(x=linear_data[0], y=1 + 2 * linear_data[0]).status == "unbounded"


def test_batch_matches_least_squares_with_nominal_coverage(linear_data):
    x, y = linear_data
    fits = LINEAR_MODEL.fit_many(x=x, y=y)
    assert_allclose([fits.params.iloc[7], fits.stderr.iloc[7]], fit_least_squares(x, y[7]), 1e-5)
    covered = (abs(fits.params - list(TRUTH.values())) < 1.959964 * fits.stderr).mean()
    assert covered.between(0.93, 0.97).all()


@pytest.mark.optimized
def test_study_has_nominal_coverage(linear_data):
    def generate(key):
        return {"x": linear_data[0], "y": draw_response(key, linear_data[0], **TRUTH)}

    summary = jr.Study(generate, {"mle": LINEAR_MODEL}, truth=TRUTH).run(2000, seed=1).summary()
    assert summary["coverage"].between(0.93, 0.97).all()
    assert not summary["failed"].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.fitted, "mean="),
        (lambda fit: fit.predict(TOBIN), "mean="),
        (lambda fit: fit.bootstrap(10, "parametric"), "sample="),
        (lambda fit: fit.bootstrap(10, "wild"), "adds residuals"),
        (lambda fit: fit.with_cov("HC3"), "leverages"),
        (lambda fit: fit.influence(), "leverage"),
        (lambda fit: fit.r2, "null model"),
        (lambda fit: fit.test({"sd": -1}, "lr"), "outside the bounds"),
        (lambda fit: jr.MLE(lambda y, mu, sd: norm.logpdf(y, mu, sd)).fit(TOBIN), r"x=\[\]"),
        (lambda fit: jr.MLE(lambda y, age, a: jnp.sum(a * y)).fit(TOBIN), "Do not sum"),
        (lambda fit: jr.MLE(compute_normal_density, mean=lambda x, slope: slope * x), "no 'slope'"),
    ],
)
def test_unsupported_use_raises(tobit_fit, call, message):
    with pytest.raises(jr.InputError, match=message):
        call(tobit_fit)


@pytest.mark.parametrize("start", [None, [0, 1, -1, -1]])
@pytest.mark.slow
def test_censored_model_keeps_a_linear_scale_positive(start):
    def compute_log_density(y, x, a, b, s0, s1, norm=norm, xp=jnp):
        mean, sd = a + b * x, s0 + s1 * x
        return xp.where(y > 0, norm.logpdf(y, mean, sd), norm.logcdf(0, mean, sd))

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, 300)
    y = np.maximum(rng.normal(0.2 * x, 1 + 0.5 * x), 0)
    expected = minimize(
        lambda params: -compute_log_density(y, x, *params, stats.norm, np).sum(),
        [0, 0.2, 1, 0.5],
        method="Nelder-Mead",
        options={"xatol": 1e-6},
    ).x
    model = jr.MLE(lambda y, x, a, b, s0, s1: compute_log_density(y, x, a, b, s0, s1), start=start)
    assert_allclose(model.fit(x=x, y=y).params, expected, atol=1e-4)
