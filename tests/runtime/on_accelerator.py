"""Tests that need a real GPU. `python -m benchmarks.accelerator` runs this file.

Its name keeps it out of the default test run. Without a GPU it checks the results on the CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import curve_fit
from scipy.special import expit

import jaxreg as jr
from jaxreg.runtime import devices, hardware
from jaxreg.runtime.out_of_memory_retry import run_with_memory_retry

pytestmark = pytest.mark.usefixtures("compiled_tier")  # the NumPy tier does not use the GPU
RNG = np.random.default_rng(0)
X = np.linspace(0, 4, 48)
each_dtype = pytest.mark.parametrize("dtype", ["float64", "float32"])
needs_gpu = pytest.mark.skipif(not devices.get_accelerators(), reason="there is no accelerator")


def compute_decay(x, top, rate):
    return top * jnp.exp(-rate * x)


def compute_logistic_error(design, y, params):
    """Return the distance of `params` from the optimum, in standard errors."""
    mean = expit(design @ params)
    gradient, information = design.T @ (y - mean), design.T * (mean * (1 - mean)) @ design
    return np.sqrt(gradient @ np.linalg.solve(information, gradient))


@each_dtype
def test_curves(dtype):
    ys = 2 * np.exp(-X) + 0.05 * RNG.normal(size=(5000, 48))
    ys[0, 1:] = np.nan
    with pytest.warns(jr.FitWarning, match="Of 5,000 fits: 1 too_few_rows"):
        fits = jr.NLS(compute_decay, start={"top": 1, "rate": 0.5}, dtype=dtype).fit_many(x=X, y=ys)
    for index in range(1, 5000, 99):
        params, cov = curve_fit(lambda x, a, b: a * np.exp(-b * x), X, ys[index], [1, 0.5])
        errors = np.sqrt(np.diag(cov))
        assert np.abs((fits.params.loc[index] - params) / errors).max() < 1e-3
        np.testing.assert_allclose(fits.stderr.loc[index], errors, rtol=1e-3)


@each_dtype
def test_bootstrap(dtype):
    design = np.column_stack([np.ones(500), RNG.normal(size=(500, 7))])
    y = 1.0 * (RNG.random(500) < expit(design[:, 1]))
    result = jr.GLM("y ~ x", "binomial", dtype=dtype).fit(x=design[:, 1:], y=y).bootstrap(3000)
    for rep in range(0, 3000, 299):
        rows, response = result.resample(rep)
        assert compute_logistic_error(design[rows], response, result.params.loc[rep]) < 1e-3


def test_a_study_draws_the_same_data_as_the_cpu():
    def generate(key):
        x, noise = jax.random.normal(key, (2, 50))
        return {"x": x, "y": x + noise}

    study = jr.Study(generate, jr.OLS("y ~ x", cov="HC3"))
    slopes = study.run(5000, seed=1).replicates().query("param == 'x'")["estimate"]
    with jax.default_device("cpu"):
        result = study.run(10, seed=1)
        tables = [result.data(rep) for rep in range(10)]
    expected = [np.polyfit(table["x"], table["y"], 1)[0] for table in tables]
    np.testing.assert_allclose(slopes[:10], expected, rtol=1e-9)


def test_a_blockwise_fit():
    design = np.column_stack([np.ones(600_000), RNG.normal(size=(600_000, 9))])
    y = 1.0 * (RNG.random(600_000) < expit(design[:, 1]))
    fit = jr.GLM("y ~ x", "binomial").fit(x=design[:, 1:], y=y)
    assert compute_logistic_error(design, y, fit.params) < 1e-3


@needs_gpu
def test_every_gpu_is_used():
    def count_allocations():
        return np.array([gpu.memory_stats()["num_allocs"] for gpu in devices.get_accelerators()])

    before = count_allocations()
    jr.OLS("y ~ x").fit(x=X, y=np.sin(X)).bootstrap(len(before) << 18, progress=False)
    assert (count_allocations() > before).all()


@needs_gpu
def test_a_real_out_of_memory_error_is_retried():
    value_count = devices.get_memory_limit() // 24  # a third: XLA's autotuner needs a copy too

    def run(chunk, layout):
        return int(jnp.ones(value_count // 4 * layout.width).sum() > 0) * len(chunk)

    assert run_with_memory_retry(run, range(16), hardware.BatchLayout(16, 16, 1, 1)) == [4] * 4
