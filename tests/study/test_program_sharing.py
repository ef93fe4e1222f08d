"""Cells of different sizes share solvers and traces, which changes no result."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg as jr
from jaxreg.backends import tiles
from jaxreg.runtime.programs import clear_programs_temporarily
from jaxreg.study import program_sharing

GRID = {"clusters": [12, 40], "size": [4, 7]}
METHODS = {
    "gee": jr.GEE("y ~ arm + x", groups="g", correlation="exchangeable"),
    "robust": jr.OLS("y ~ arm + center(x)", cluster="g"),
    "serial": jr.OLS("y ~ poly(x, 2)", cov="HAC"),
    "mixed": jr.Mixed("y ~ arm + (1 | g)"),
    "ratio": jr.LikelihoodRatio(jr.OLS("y ~ x"), "x"),
    "curve": jr.NLS(lambda x, a, b: a + jnp.exp(b * x), start=[0, 0]),
    "coupled": jr.NLS(lambda x, a, b: a + b * (x - x.mean()), start=[0, 0]),
}


def generate(key, clusters, size):
    cluster_key, row_key = jax.random.split(key)
    g = jnp.arange(clusters * size) // size
    x, noise = jax.random.normal(row_key, (2, len(g)))
    y = jax.random.normal(cluster_key, (clusters,))[g] + 0.3 * x + noise
    return {"g": g, "arm": g % 2, "x": x, "y": y}


def generate_with_missing(key, clusters, size):
    columns = generate(key, clusters, size)
    return columns | {"y": jnp.where(columns["x"] > 1.5, jnp.nan, columns["y"])}


def run_study(generator, methods):
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
        return jr.Study(generator, methods, GRID).run(4, seed=1).replicates()


@pytest.mark.parametrize("name", METHODS)
def test_padding_changes_no_result(name, monkeypatch):
    generator = generate if name == "coupled" else generate_with_missing
    expected = run_study(generator, METHODS[name])
    monkeypatch.setattr(program_sharing, "_MIN_COMPILED_ROWS", 0)
    actual = run_study(generator, METHODS[name])
    assert actual["status"].equals(expected["status"])
    columns = ["pvalue"] if name == "ratio" else ["estimate", "stderr"]
    assert expected[columns].notna().mean().min() > 0.4
    np.testing.assert_allclose(actual[columns], expected[columns], rtol=1e-6)


@pytest.mark.usefixtures("compiled_tier")
def test_a_grid_of_shapes_compiles_one_solver_per_method(monkeypatch):
    solvers, compile_task = [], tiles.compile_task

    def record_task(task, *arguments):
        solvers.append(task)
        return compile_task(task, *arguments)

    methods = {name: METHODS[name] for name in ("gee", "robust")}
    monkeypatch.setattr(tiles, "compile_task", record_task)
    monkeypatch.setattr(program_sharing, "_MIN_COMPILED_ROWS", 0)
    with clear_programs_temporarily():
        assert run_study(generate, methods)["status"].eq("converged").all()
    assert len(solvers) == len(methods)


def test_cells_that_differ_in_a_traced_value_share_the_generators_trace():
    calls = []

    def generate_shifted(key, n, shift):
        calls.append(n)
        return {"y": shift + 1e-6 * jax.random.normal(key, (n,))}

    shifts = np.arange(20.0)
    study = jr.Study(generate_shifted, jr.OLS("y ~ 1"), {"n": [5, 6], "shift": shifts.tolist()})
    estimates = study.run(1, seed=1).replicates()["estimate"]
    np.testing.assert_allclose(estimates, np.tile(shifts, 2), atol=1e-5)
    assert len(calls) < 40  # five for each cell without sharing
