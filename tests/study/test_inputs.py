"""The size limit of a grid, and masked values in generated data."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr

X = np.linspace(0, 1, 12)
IS_MASKED = np.arange(12) == 3


@pytest.mark.parametrize(
    "grid",
    [
        {f"axis{index}": range(10) for index in range(30)},
        {"n": range(10**18)},
        {"n": itertools.count()},
        {"n": np.broadcast_to(1, 10**12)},
        pd.DataFrame({"n": range(100_001)}),
        [{"n": 1}] * 100_001,
    ],
)
def test_a_grid_over_the_limit_is_rejected_before_it_is_expanded(grid):
    with pytest.raises(jr.InputError, match="limit of 100,000 cells"):
        jr.Study(lambda key, **cell: {}, jr.OLS("y ~ x"), grid)


def test_results_too_large_for_memory_are_rejected_before_setup():
    study = jr.Study(pytest.fail, jr.OLS("y ~ x"), {"a": range(1000), "b": range(100)})
    with pytest.raises(jr.InputError, match="give a store"):
        study.run(10**9)


def apply_mask(values, outlier):
    return np.ma.array(np.where(IS_MASKED, outlier, values), mask=IS_MASKED)


def generate_with_jax(key):
    return {"x": apply_mask(X, 99), "y": X + jax.random.normal(key, X.shape)}


def generate_integers(rng):
    return {"x": X, "y": apply_mask(rng.integers(9, size=12), 99)}


def generate_list(rng):
    return {"x": X, "y": list(apply_mask(rng.normal(size=12), 99))}


def generate_factor(rng):
    return {"x": jr.Factor(apply_mask(np.arange(12) % 2, 0), ["a", "b"]), "y": rng.normal(size=12)}


@pytest.mark.parametrize(
    "generate", [generate_with_jax, generate_integers, generate_list, generate_factor]
)
def test_masked_values_are_missing(generate, tmp_path):
    result = jr.Study(generate, jr.OLS("y ~ x")).run(3, 1, tmp_path)
    table = result.data(2)
    x = np.asarray(getattr(table["x"], "codes", table["x"]))
    expected = np.polyfit(x[~IS_MASKED], table["y"][~IS_MASKED], 1)[::-1]
    assert_allclose(result.replicates().query("rep == 2")["estimate"], expected)


def test_a_masked_estimate_is_a_failure():
    study = jr.Study(generate_integers, lambda y: {"mean": np.ma.masked_all(3).mean()})
    with pytest.warns(jr.FitWarning, match="2 non_finite"):
        study.run(2, 1)
