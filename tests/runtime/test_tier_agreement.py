"""A property test: on random models and data, the tiers differ by rounding only."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr
from jaxreg.runtime import tiers

pytestmark = pytest.mark.selects_tier

SHAPES = [
    lambda x, k: jnp.exp(-k * x),
    lambda x, k: x / (k + x),
    lambda x, k: jnp.tanh(k * x),
    lambda x, k: (x / 4) ** k,
    lambda x, k: jax.scipy.special.ndtr(x - k),
    lambda x, k: jnp.log1p(k * x),
]
TERMS = ["x", "z", "arm", "x:arm", "I(x**2)", "poly(z, 2)", "log(x + 1)", "center(x):z"]
FAMILIES = [
    ("gaussian", None, "y"),
    ("binomial", "logit", "sick"),
    ("binomial", "cloglog", "sick"),
    ("poisson", None, "count"),
    ("negative_binomial", None, "count"),
    ("gamma", "log", "positive"),
]


def choose(rng, options):
    return options[rng.integers(len(options))]


def create_table(rng):
    n = rng.integers(80, 300)
    x, z, group = rng.uniform(0, 4, n), rng.normal(size=n), rng.integers(0, 15, n)
    eta = np.sin(x) + 0.3 * z + 0.6 * rng.normal(size=15)[group]
    table = pd.DataFrame({"x": x, "z": z, "group": group, "arm": rng.choice(list("abc"), n)})
    table = table.assign(
        y=eta + rng.normal(0, 0.5, n),
        sick=rng.logistic(size=n) < eta,
        count=rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, n)),
        positive=np.exp(eta) * rng.gamma(3, 1 / 3, n),
        weight=rng.integers(1, 4, n),
        site=np.arange(n) % 2,
    )
    table.loc[rng.integers(0, n, 3), "z"] = np.nan
    return table


def create_formula(rng, response):
    candidates = [term for term in TERMS if term != choose(rng, TERMS[:2])]
    terms = rng.choice(candidates, 2, replace=False)
    return f"{response} ~ {' + '.join(terms)}"


def create_curve(rng, table):
    shape = choose(rng, SHAPES)
    table["y"] = 1 + 3 * jax.jit(shape)(table["x"].to_numpy(), 1.3) + rng.normal(0, 0.1, len(table))
    options = choose(rng, [{}, {"loss": "huber"}, {"cov": "HC3"}, {"bounds": {"k": (0.1, 1.2)}}])
    return jr.NLS(lambda x, a, b, k: a + b * shape(x, k), start=[1, 2, 1], **options)


def create_glm(rng, table):
    family, link, response = choose(rng, FAMILIES)
    options = choose(rng, [{}, {"cov": "HC1"}, {"cluster": "group"}, {"frequencies": "weight"}])
    return jr.GLM(create_formula(rng, response), family, link, **options)


def create_gee(rng, table):
    family, _, response = choose(rng, [FAMILIES[index] for index in (0, 1, 3)])
    correlation = choose(rng, ["exchangeable", "ar1"])
    formula = create_formula(rng, response)
    return jr.GEE(formula, family=family, groups="group", correlation=correlation)


def create_mixed(rng, table):
    return jr.Mixed(f"{create_formula(rng, 'y')} + (1 | group)", reml=bool(rng.integers(2)))


def create_gam(rng, table):
    return jr.GAM(f"y ~ s(x, k={rng.integers(5, 9)}) + {choose(rng, ['z', 'arm'])}")


def create_smoother(rng, table):
    return jr.Loess("y ~ x", span=rng.uniform(0.4, 0.9), degree=int(rng.integers(1, 3)))


def create_likelihood(rng, table):
    density = choose(rng, [jax.scipy.stats.norm, jax.scipy.stats.logistic])
    return jr.MLE(lambda y, x, a, b, s: density.logpdf(y, a + b * x, s), start=[0, 0, 1])


def run_fit(model, table):
    fit = model.fit(table)
    return fit.status, fit.params, fit.stderr


def run_batch(model, table):
    fits = model.fit_many(table, by="site")
    return fits.status, fits.params, fits.stderr


def run_bootstrap(model, table):
    with tiers.use_tier("numpy"):
        fit = model.fit(table)
    result = fit.bootstrap(20, seed=1)
    return result.status, result.params, np.tile(fit.stderr, (20, 1))


CREATORS = [create_curve, create_glm] * 3
CREATORS += [create_gee, create_mixed, create_gam, create_smoother, create_likelihood]
RUNS = [run_fit, run_batch, run_bootstrap]


def check_agreement(seed, create_model, run, monkeypatch):
    rng = np.random.default_rng(seed)
    table = create_table(rng)
    model = create_model(rng, table)
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
        with tiers.use_tier("numpy"), monkeypatch.context() as patch:
            patch.delattr(tiers.Program, "get_compiled")
            status, params, stderr = map(np.asarray, run(model, table))
        with tiers.use_tier("compiled"):
            expected_status, expected_params, expected_stderr = map(np.asarray, run(model, table))
    np.testing.assert_array_equal(status, expected_status)
    is_finite = np.isfinite(params + stderr)
    assert is_finite.mean() > 0.5
    np.testing.assert_array_equal(is_finite, np.isfinite(expected_params + expected_stderr))
    # Rounding can change the number of steps by one, which moves the estimates by less than this.
    assert (np.abs(params - expected_params) / stderr)[is_finite].max() < 1e-6
    np.testing.assert_allclose(stderr, expected_stderr, rtol=1e-6)


@pytest.mark.parametrize("seed", range(2 * len(CREATORS)))
def test_the_tiers_agree(seed, monkeypatch):
    check_agreement(seed, CREATORS[seed % len(CREATORS)], RUNS[seed % len(RUNS)], monkeypatch)
