"""The caller's JAX configuration changes no result, and is the same after the call."""

from contextlib import ExitStack, contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.config import config_states
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxreg as jr
from jaxreg.runtime.programs import clear_programs_temporarily

X = np.linspace(0.1, 4, 40)
Y = 2 * X + np.random.default_rng(0).normal(size=40)
SLOPE = X @ Y / (X @ X)
LINE = jr.OLS("y ~ 0 + x")
OPTIONS = {
    "jax_enable_x64": False,
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
    "jax_default_matmul_precision": "bfloat16",
    "jax_disable_jit": True,
    "jax_debug_nans": True,
    "jax_scan3": True,
    "jax_remat3": True,
    "jax_custom_jvp3": True,
    "jax_custom_vjp3": True,
}


@contextmanager
def use_unusual_options():
    with ExitStack() as stack, clear_programs_temporarily():
        for name, value in OPTIONS.items():
            stack.enter_context(config_states[name](value))
        yield
        assert {name: config_states[name].value for name in OPTIONS} == OPTIONS


@jax.custom_vjp
def identity(value):
    return value


identity.defvjp(lambda value: (value, None), lambda _, cotangent: (cotangent,))


def compute_mean(x, b):
    return jax.lax.scan(lambda carry, value: (carry, identity(b) * value), 0, x)[1]


def test_fits_are_exact_and_leave_no_wrong_program():
    def check_fits():
        for model in (LINE, jr.NLS(compute_mean, start=[1])):
            fit = model.fit(x=X, y=Y)
            assert_allclose(fit.params, SLOPE, rtol=1e-11)
            assert_allclose(fit.predict(x=X), SLOPE * X, rtol=1e-11)

    with use_unusual_options():
        check_fits()
    check_fits()


def test_threads_and_batches_compute_in_float64(monkeypatch):
    monkeypatch.setenv("JAXREG_THREADS", "2")
    x, y = np.tile(X, 5000), np.tile(Y, 5000)
    with use_unusual_options():
        assert_allclose(LINE.fit(x=x, y=y).params, SLOPE, rtol=1e-11)
        assert_allclose(LINE.fit_many(x=X, y=[Y] * 300).params, SLOPE, rtol=1e-11)


def test_a_study_draws_the_same_data():
    def generate(key):
        return {"x": X, "y": jr.random.poisson(key, 3 + X) + jnp.arange(40)}

    study = jr.Study(generate, LINE)
    with use_unusual_options():
        result = study.run(5, seed=1)
        table = result.data(4)
    expected = study.run(5, seed=1).replicates()["estimate"]
    assert_allclose(result.replicates()["estimate"], expected, rtol=1e-12)
    assert_allclose(X @ table["y"] / (X @ X), expected[4], rtol=1e-12)


def test_a_likelihood_has_the_same_bootstrap():
    model = jr.MLE(
        lambda y, x, b: norm.logpdf(y, b * x),
        start=[1],
        sample=lambda key, x, b: b * x + jax.random.normal(key, x.shape),
    )
    with use_unusual_options():
        actual = model.fit(x=X, y=Y).bootstrap(5, "parametric", seed=1).params
    assert_allclose(actual, model.fit(x=X, y=Y).bootstrap(5, "parametric", seed=1).params, 1e-11)


@pytest.mark.slow
def test_estimate_and_its_gradient():
    with use_unusual_options():
        slope = np.asarray(LINE.estimate(x=X, y=Y).params["x"])
        gradient = np.asarray(jax.grad(lambda y: LINE.estimate(x=X, y=y).params["x"])(Y))
    assert_allclose(slope, SLOPE, rtol=1e-11)
    assert_allclose(gradient, X / (X @ X), rtol=1e-6)  # the caller's arrays are float32


@pytest.mark.slow
def test_a_bootstrap_keeps_its_random_stream():
    fit = LINE.fit(x=X, y=Y)
    with config_states["jax_random_normal_mode"]("high"):
        bootstrap = fit.bootstrap(5, "parametric", seed=1)
    assert not np.allclose(bootstrap.params, fit.bootstrap(5, "parametric", seed=1).params)
    y = bootstrap.resample(3)[1]
    assert_allclose(X @ y / (X @ X), bootstrap.params["x"][3], rtol=1e-9)
