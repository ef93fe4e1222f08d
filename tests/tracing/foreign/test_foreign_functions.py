"""Functions on NumPy, SciPy and `math`, against SciPy's fit with an analytic Jacobian."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import integrate, interpolate, special, stats

import jaxreg as jr

pytestmark = pytest.mark.slow  # each function would compile its own program

X = np.linspace(0.1, 4, 40)
YS = 2.5 * np.exp(-1.3 * X) + 0.5 + np.random.default_rng(0).normal(0, 0.03, (30, 40))
Y, START = YS[0], {"a": 2.0, "k": 1.0, "c": 0.0}
TABULATED_DECAY = interpolate.interp1d(GRID := np.linspace(0, 12, 800), np.exp(-GRID), "cubic")


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def jax_decay(x, a, k, c):
    return a * jnp.exp(-k * x) + c


def branching_decay(x, a, k, c):
    if k <= 0:
        raise ValueError("k must be positive")
    return a * np.exp(-k * x) + c


def converting_decay(x, a, k, c):
    return a * np.exp(-float(k) * x) + c


def aliasing_decay(x, a, k, c):
    exponent = alias = -k * x / 2
    alias += exponent
    return a * math.e**exponent + c


def type_testing_decay(x, a, k, c):
    return a * math.e ** (-k * x) + c if isinstance(x, np.ndarray) else a + k * x + c


def catching_decay(x, a, k, c):
    try:
        return converting_decay(x, a, k, c)
    except Exception:
        return a + k * x + c


def overwriting_decay(x, a, k, c):
    x[:] = a * np.exp(-k * x)
    return x + c


def ode_decay(x, a, k, c):
    return integrate.odeint(lambda y, t: -k * y, a, np.append(0, x))[1:, 0] + c


class CachingDecay:
    k = x = shape = None

    def __call__(self, x, a, k, c):
        previous, self.k = self.k, k
        if previous is None or previous != k or not np.array_equal(x, self.x):
            self.x, self.shape = x, np.exp(-k * x)
        return a * self.shape + c


def fit_exactly(y, x=X):
    def compute_jacobian(x, a, k, c):
        return np.column_stack([np.exp(-k * x), -a * x * np.exp(-k * x), np.ones_like(x)])

    options = {"jac": compute_jacobian, "ftol": 1e-15, "xtol": 1e-15}
    params, cov = scipy.optimize.curve_fit(decay, x, y, [2, 1, 0], **options)
    return params, np.sqrt(np.diag(cov))


def assert_matches(fit, expected, tolerance=1e-6):
    params, stderr = expected
    assert_allclose((np.asarray(fit.params) - params) / stderr, 0, atol=tolerance)
    assert_allclose(fit.stderr, stderr, rtol=tolerance)


@pytest.mark.parametrize(
    ("mean", "method", "tolerance"),
    [
        (decay, "automatic", 1e-6),
        (lambda x, a, k, c: a * special.gammaincc(1, k * x) + c, "automatic", 1e-6),
        (lambda x, a, k, c: np.polyval([a, c], np.exp(-k * x)), "automatic", 1e-6),
        (lambda x, a, k, c: np.abs(a) * jnp.exp(-k * x) + c, "automatic", 1e-6),
        (aliasing_decay, "automatic", 1e-6),
        (type_testing_decay, "automatic", 1e-6),
        (branching_decay, "numerical", 1e-6),
        (catching_decay, "numerical", 1e-6),
        (overwriting_decay, "numerical", 1e-6),
        (CachingDecay(), "numerical", 1e-6),
        (lambda x, a, k, c: a * math.exp(-k * x) + c, "numerical", 1e-6),
        (lambda x, a, k, c: [a * math.exp(-k * t) + c for t in x], "numerical", 1e-6),
        (lambda x, a, k, c: a * TABULATED_DECAY(k * x) + c, "numerical", 1e-5),
        (ode_decay, "numerical", 1e-4),
        (lambda x, a, k, c: converting_decay(x, a, k, c).astype(np.float32), "numerical", 1e-3),
    ],
)
def test_estimates_and_errors(mean, method, tolerance):
    x = X.copy()
    fit = jr.NLS(mean, start=START).fit(x=x, y=Y)
    assert fit.derivative_method == method
    assert ("numerical derivatives" in str(fit.summary())) == (method == "numerical")
    assert_matches(fit, fit_exactly(Y), tolerance)
    assert_allclose(x, X, rtol=0)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, k: special.voigt_profile(x, 0.5, k),
        lambda x, k: special.wofz(x + 1j * k).real,
        lambda x, k: special.erfc(k * x) + special.expit(-k * x) + special.ndtr(-k * x),
        lambda x, k: np.where(x > k, np.sinc(x), np.clip(np.tanh(k / x), 0, 0.9) ** k),
        lambda x, k: np.interp(k * x, GRID, np.exp(-GRID)),
        lambda x, k: np.cumsum(np.exp(-k * x)) / np.sum(x) - x.mean() * k,
    ],
)
def test_dispatched_functions(shape):
    def mean(x, a, k):
        return a * shape(x, k)

    y = mean(X, 2, 1.25) + 0.01 * (Y - YS[1])
    params, cov = scipy.optimize.curve_fit(mean, X, y, [2.1, 1.25], ftol=1e-14, xtol=1e-14)
    fit = jr.NLS(mean, start=[2.1, 1.25]).fit(x=X, y=y)
    assert fit.derivative_method == "automatic"
    assert_matches(fit, (params, np.sqrt(np.diag(cov))), 1e-3)


def test_start_search_rejects_points_that_raise():
    assert_matches(jr.NLS(branching_decay).fit(x=X, y=Y), fit_exactly(Y))


def test_batch_in_each_tier(each_tier):
    fits = jr.NLS(converting_decay, start=START).fit_many(x=X, y=YS[:3])
    assert_matches(fits, np.stack([fit_exactly(y) for y in YS[:3]], axis=1), 1e-4)


def test_batch_whose_data_sets_take_different_branches():
    def signed_decay(x, a, k, c):
        return a * np.exp(-k * x) + c if a > 0 else a * np.exp(-2 * k * x) + c

    signs = np.resize([1.0, -1.0], 30)
    fits = jr.NLS(signed_decay).fit_many(x=X, y=YS * signs[:, None], start=START | {"a": signs})
    scales = np.column_stack([signs, np.where(signs > 0, 1, 0.5), signs])
    params, stderr = np.stack([fit_exactly(y) for y in YS], axis=1)
    assert_matches(fits, (params * scales, stderr * np.abs(scales)), 1e-4)


def test_data_set_outside_the_domain_fails_alone():
    model = jr.NLS(lambda x, a, k, c: a * TABULATED_DECAY(k * x) + c, start=START)
    with pytest.warns(jr.FitWarning):
        fits = model.fit_many(x=np.stack([X, X - 2]), y=YS[:2])
    assert list(fits.status) == ["converged", "non_finite"]
    assert_allclose(fits.params.iloc[0], fit_exactly(Y)[0], rtol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x - x.min(),
        lambda x: np.cumsum(x) / 10,
        lambda x: x / 1000 if x.max() > 100 else x,
        lambda x: x if len(x) == 40 else 2 * x,
    ],
)
def test_coupled_rows_are_never_padded_or_split(transform):
    model = jr.NLS(lambda x, a, k, c: converting_decay(transform(x), a, k, c), start=START)
    fit = model.fit(x=X, y=Y)
    assert_matches(fit, fit_exactly(Y, transform(X)))
    new = np.array([1.0, 2.0, 300.0])
    assert_allclose(fit.predict(x=new), decay(transform(new), *fit.params))


def test_inference_matches_that_of_a_jax_function():
    actual, expected = (jr.NLS(f, start=START).fit(x=X, y=Y) for f in (branching_decay, jax_decay))
    actual = pickle.loads(pickle.dumps(actual))
    for compute in (
        lambda fit: fit.confint(method="profile"),
        lambda fit: fit.bootstrap(40, seed=1).confint(),
        lambda fit: fit.predict(x=np.array([0.5, 7.0])),
    ):
        assert_allclose(compute(actual), compute(expected), rtol=1e-5)


def test_separate_parameters():
    table = {"x": np.tile(X, 3), "y": YS[:3].ravel(), "group": np.repeat([0, 1, 2], 40)}
    actual, expected = (
        jr.NLS(mean, start=START, separate={"k": "group"}).fit(table)
        for mean in (converting_decay, jax_decay)
    )
    assert_matches(actual, (expected.params.to_numpy(), expected.stderr.to_numpy()))


def test_study():
    def generate(key):
        return {"x": X, "y": decay(X, 2.5, 1.3, 0.5) + 0.03 * jax.random.normal(key, X.shape)}

    functions = {"host": branching_decay, "jax": jax_decay}
    methods = {name: jr.NLS(mean, start=START) for name, mean in functions.items()}
    study = jr.Study(generate, methods, truth={"k": 1.3})
    replicates = study.run(20, seed=1).replicates().set_index("method")
    assert_allclose(*(replicates.loc[name, "estimate"] for name in functions), rtol=1e-5)


@pytest.mark.parametrize("exp", [np.exp, np.vectorize(math.exp)])
def test_poisson_regression_as_glm_and_as_likelihood(exp):
    counts = np.random.default_rng(2).poisson(np.exp(2 - 0.5 * X))
    peer = sm.GLM(counts, sm.add_constant(X), sm.families.Poisson()).fit(tol=1e-13)

    def mean(x, a, b):
        return exp(a + b * x)

    def log_density(y, x, a, b):
        return special.xlogy(y, mean(x, a, b)) - mean(x, a, b) - special.gammaln(y + 1)

    start = {"a": 1, "b": 0}
    glm = jr.GLM(mean, "poisson", link="identity", start=start).fit(x=X, y=counts)
    mle = jr.MLE(log_density, mean=mean, start=start).fit(x=X, y=counts)
    for fit in (glm, mle):
        assert_matches(fit, (peer.params, peer.bse), 1e-5)
        assert_allclose(fit.fitted, peer.fittedvalues, rtol=1e-6)


def test_likelihood_from_scipy_stats():
    model = jr.MLE(lambda y, mean, sd: stats.norm.logpdf(y, mean, sd), x=[], start=[1, 1])
    sd = Y.std()
    assert_matches(model.fit(y=Y), ([Y.mean(), sd], sd / np.sqrt([40, 80])), 1e-5)


@pytest.mark.parametrize("log", [np.log, math.log])
def test_functions_of_parameters_and_links(log):
    fit = jr.NLS(decay, start=START).fit(x=X, y=Y)
    result = fit.delta(lambda k: log(k)).iloc[0]
    expected = np.log(fit.params["k"]), fit.stderr["k"] / fit.params["k"]
    assert_allclose(result[["estimate", "stderr"]].astype(float), expected, rtol=1e-7)

    tied = jr.NLS(decay, start={"a": 2, "k": 1}, tied={"c": lambda k: 2 * log(k)}).fit(x=X, y=Y)
    peer = scipy.optimize.curve_fit(lambda x, a, k: decay(x, a, k, 2 * np.log(k)), X, Y, [2, 1])
    assert_allclose(tied.params, peer[0], rtol=1e-6)

    link = jr.Link("logarithm", lambda mean: log(mean), lambda eta: np.exp(eta))
    fits = [jr.GLM("y ~ x", "gamma", link=choice).fit(x=X, y=Y) for choice in (link, "log")]
    assert_allclose(fits[0].params, fits[1].params, rtol=1e-6)


def test_changed_variables_give_no_stale_results():
    unit, offsets = 1.0, np.zeros(1)

    def mean(x, a, k, c):
        return converting_decay(x * unit, a, k, c) + offsets[0]

    model = jr.NLS(mean, start=START)
    first = model.fit(x=X, y=Y)
    unit = 2.0
    assert_allclose(model.fit(x=X, y=Y).params["k"], first.params["k"] / 2, rtol=1e-7)
    assert_allclose(first.predict(x=X), decay(X, *first.params))
    offsets += 1
    with pytest.raises(jr.InputError, match="no longer returns"):
        first.predict(x=X)
    assert_allclose(model.fit(x=X, y=Y).params["c"], first.params["c"] - 1, rtol=1e-7)


def test_differences_stay_within_bounds():
    rates = []

    def mean(x, a, k, c):
        rates.append(float(k))
        return decay(x, a, k, c)

    popt = jr.curve_fit(mean, X, Y, [2, 1, 0], bounds=([-9, 0.5, -9], [9, 1.1, 9]))[0]
    assert popt[1] == max(rates) == 1.1


def test_repeated_curve_fit_traces_nothing(monkeypatch):
    expected = jr.curve_fit(decay, X, Y, [2, 1, 0])[0]
    monkeypatch.setattr("jaxreg.binding.means.trace_mean", None)
    assert_allclose(jr.curve_fit(decay, X, Y, [2, 1, 0])[0], expected)


@pytest.mark.parametrize("options", [{}, {"p0": [2, 1, 0], "sigma": np.eye(40)}])
def test_curve_fit_of_components(options):
    curve = jr.curves.sum_components(
        signal=lambda x, a, k: converting_decay(x, a, k, 0), baseline=lambda x, c: c + 0 * x
    )
    assert_allclose(jr.curve_fit(curve, X, Y, **options)[0], fit_exactly(Y)[0], rtol=1e-6)


def test_curve_fit_passes_a_table_that_the_function_needs():
    def mean(table, a, k, c):
        return decay(table.time.to_numpy(), a, k, c)

    popt = jr.curve_fit(mean, pd.DataFrame({"time": X}), Y, [2, 1, 0])[0]
    assert_allclose(popt, fit_exactly(Y)[0], rtol=1e-7)


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda x, a: np.exp(a * x) + math.sqrt(-1), "failed with ValueError"),
        (lambda x, a: np.exp(a * x) + np.random.default_rng().normal(), "different values"),
        (lambda x, a: str(float(a)), "must return numbers"),
        (lambda x, a: float(a) * x[1:], r"has shape \(39,\)"),
    ],
)
def test_unusable_functions(mean, message):
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(mean).fit(x=X, y=Y)
